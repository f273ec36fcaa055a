"""Reads the format of a stored state, and migrates an older one. Import this only when needed: Alembic loads slowly."""

from functools import cache

import sqlalchemy as sql
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from monitor.core.errors import UserError


def upgrade(connection: sql.Connection, name: object) -> None:
    """Brings a state to the current format, in the open transaction. Raises UserError for a newer format."""
    if not is_current(connection, name):
        command.upgrade(_alembic_config(connection), "head")


def is_current(connection: sql.Connection, name: object) -> bool:
    """Whether the state has the current format. Raises UserError for a newer one."""
    stored, supported = stored_format(connection), _supported_formats()
    if stored is not None and stored not in supported:
        raise UserError(
            f"The state in {name} has format {stored}, and this version reads up to format {supported[0]}. "
            "Run the newer version that wrote it."
        )
    return stored == supported[0]


def stored_format(connection: sql.Connection) -> str | None:
    return MigrationContext.configure(connection).get_current_revision()


@cache
def _supported_formats() -> list[str]:
    """Lists the formats that have a migration, the newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_alembic_config(None)).walk_revisions()]


def _alembic_config(connection: sql.Connection | None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "monitor.store:migrations")
    return config
