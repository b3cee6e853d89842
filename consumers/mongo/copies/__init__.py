"""Copies of each document's very bytes, into BSON files or into MongoDB. Start at `steps`."""
