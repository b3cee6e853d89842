"""A topic as the target of an import: one event for each document. Start at `steps`."""
