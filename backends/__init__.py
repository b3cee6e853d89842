"""The bus, the ledger, the payload store, and the SQL databases behind `job.db`."""
