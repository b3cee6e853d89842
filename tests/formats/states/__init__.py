"""A release's second archive: work in every state, on the embedded stores and on real servers.

It has two folders with the same project and the same work. `embedded` has the SQLite files as they were.
`servers` has dumps of the PostgreSQL ledger, the PostgreSQL database of `job.db` and the Kafka topics.
"""
