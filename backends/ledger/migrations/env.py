"""Alembic's entry point. The ledger calls it inside its own locked transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
