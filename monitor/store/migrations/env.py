"""The entry point that Alembic runs. `Database` provides the connection, and commits all migrations at once."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
