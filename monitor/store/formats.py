"""Reads the format of a stored state, and migrates an older one. Alembic loads slowly, so only a migration loads it."""

from functools import cache
from pkgutil import iter_modules

import sqlalchemy as sql

from monitor.core.errors import UserError
from monitor.store.migrations import versions

_VERSION_TABLE = sql.table("alembic_version", sql.column("version_num", sql.Text))


def upgrade(connection: sql.Connection, name: object) -> None:
    """Brings a state to the current format, in the open transaction. Raises UserError for a newer format."""
    if not is_current(connection, name):
        from alembic import command
        from alembic.config import Config

        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "monitor.store:migrations")
        command.upgrade(config, "head")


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
    if not sql.inspect(connection).has_table(_VERSION_TABLE.name):
        return None
    stored: str | None = connection.scalar(sql.select(_VERSION_TABLE.c.version_num))
    return stored


@cache
def _supported_formats() -> list[str]:
    """Lists the formats that have a migration, the newest first. The module `format_2` migrates to format 2."""
    numbers = (module.name.removeprefix("format_") for module in iter_modules(versions.__path__))
    return sorted(numbers, key=int, reverse=True)
