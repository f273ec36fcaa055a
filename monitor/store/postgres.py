"""Holds what is particular to PostgreSQL: connecting, and the advisory lock that allows only one writer."""

from collections.abc import Sequence
from datetime import datetime
from importlib.util import find_spec
from typing import Any

import sqlalchemy as sql

from monitor.core.errors import UserError

_WRITER_LOCK, _MIGRATION_LOCK = 0x6D6D_0001, 0x6D6D_0002
"""An advisory lock's key is one of these numbers and the schema's id, so monitors in other schemas are not blocked."""
_SCHEMA_ID = "(SELECT oid::int FROM pg_namespace WHERE nspname = current_schema())"
_RESTRICT_SEARCH_PATH = "SELECT set_config('search_path', coalesce(quote_ident(current_schema()), ''), false)"
"""Without this, the tables of another monitor further down the search path would be taken for this monitor's."""
_CLIENT_KEEPALIVE = {"connect_timeout": 10, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 30_000}
_SERVER_KEEPALIVE = {"tcp_keepalives_idle": 10, "tcp_keepalives_interval": 5, "tcp_user_timeout": 30_000}
"""With these settings each end notices a machine that is gone, and the server releases that machine's locks."""
_IDLE_SETTINGS = "idle_session_timeout", "idle_in_transaction_session_timeout"


class InUse(Exception):
    """Another connection has the writer's lock."""


def url_without_secrets(url: str) -> str:
    """Returns the URL without its login and its parameters, either of which may hold a password."""
    parts = sql.make_url(url)
    return sql.URL.create("postgresql", host=parts.host, port=parts.port, database=parts.database).render_as_string()


def require_driver() -> None:
    if not find_spec("psycopg"):
        raise UserError("A PostgreSQL `state` needs the extra `postgres`: pip install '.[postgres]' in the project.")


def connect(url: str, exclusive: bool, idle_timeout: int | None) -> sql.Connection:
    """Connects, and with `exclusive` takes the writer's lock or raises `InUse`.

    After a rollback, a lost connection reconnects, and then takes the lock again or raises `InUse`.

    The server ends a connection that has been silent for `idle_timeout`, which frees the locks of a frozen process.
    Without `idle_timeout`, the server's limit on idle sessions is turned off, since the writer's lock would be lost
    with the connection.
    """
    require_driver()
    parts = sql.make_url(url).set(drivername="postgresql+psycopg")
    defaults = {name: value for name, value in _CLIENT_KEEPALIVE.items() if name not in parts.query}
    idle = dict.fromkeys(_IDLE_SETTINGS, idle_timeout // 1000) if idle_timeout else {"idle_session_timeout": 0}
    engine = sql.create_engine(
        parts, poolclass=sql.NullPool, connect_args=defaults, isolation_level="READ COMMITTED", client_encoding="utf8"
    )

    @sql.event.listens_for(engine, "connect")
    def prepare(connection: Any, _: object) -> None:
        for name, value in (_SERVER_KEEPALIVE | idle).items():
            connection.execute(f"SET {name} = {value}")
        connection.execute(_RESTRICT_SEARCH_PATH)
        lock = f"SELECT pg_try_advisory_lock({_WRITER_LOCK}, {_SCHEMA_ID})"
        if exclusive and connection.execute(lock).fetchone()[0] is False:
            connection.close()
            raise InUse("another daemon is using it")
        connection.commit()

    if idle_timeout:
        sql.event.listen(engine, "do_executemany", _execute_one_by_one)
    return engine.connect()


def _execute_one_by_one(cursor: Any, statement: str, rows: Sequence[Any], _: object) -> bool:
    """Replaces the driver's pipeline. Within a pipeline the session is never idle, so it would never time out."""
    for row in rows:
        cursor.execute(statement, row)
    return True


def identity(connection: sql.Connection) -> str:
    """Returns a text that differs between monitors, and stays the same when the login or a parameter changes."""
    url, query = connection.engine.url, "SELECT current_database(), current_schema()"
    return repr((url.host, url.port, *connection.exec_driver_sql(query).one()))


def has_writer(connection: sql.Connection) -> bool:
    """Whether any connection holds the writer's lock of this schema."""
    in_database = "database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    is_writer_lock = f"locktype = 'advisory' AND granted AND classid = {_WRITER_LOCK} AND objid::int = {_SCHEMA_ID}"
    query = f"SELECT count(*) FROM pg_locks WHERE {in_database} AND {is_writer_lock}"
    return bool(connection.exec_driver_sql(query).scalar_one())


def has_written(connection: sql.Connection) -> bool:
    """Whether the open transaction has written anything. Locking a row counts as writing."""
    return bool(connection.exec_driver_sql("SELECT pg_current_xact_id_if_assigned() IS NOT NULL").scalar_one())


def current_time(connection: sql.Connection) -> datetime:
    moment: datetime = connection.exec_driver_sql("SELECT clock_timestamp()").scalar_one()
    return moment


def lock_schema(connection: sql.Connection) -> None:
    """Takes a lock until the transaction ends. Without it, workers that start together would all migrate."""
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK}, {_SCHEMA_ID})")


def bytes_used(connection: sql.Connection, tables: list[str]) -> int:
    query = sql.text("SELECT sum(pg_total_relation_size(name::regclass)) FROM unnest(CAST(:tables AS text[])) name")
    return int(connection.execute(query, {"tables": tables}).scalar_one())
