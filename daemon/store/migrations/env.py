"""Run by Alembic, inside the transaction that `Database` has opened and locked."""

from alembic import context

from phonoprint.daemon.store.tables import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
