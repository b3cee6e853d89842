"""The tables of the first release. No ledger is older, so there is nothing to upgrade."""

revision = "0001"
down_revision = None
