"""Alembic migrations. `Database` runs them when the schema is out of date."""
