"""What is particular to PostgreSQL: connecting, and the lock that allows one writer."""

from datetime import datetime
from importlib.util import find_spec
from typing import Any

import sqlalchemy as sql

from monitor.core.errors import UserError

_WRITER, _MIGRATION = 0x6D6D_0001, 0x6D6D_0002
"""Each advisory lock is one of these and the schema, so that monitors in different schemas do not meet."""
_SCHEMA = "(SELECT oid::int FROM pg_namespace WHERE nspname = current_schema())"
_ONLY_THAT_SCHEMA = "SELECT set_config('search_path', coalesce(quote_ident(current_schema()), ''), false)"
"""Or the tables of a monitor further down the path would be taken for this one's."""
_CLIENT = {"connect_timeout": 10, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 30_000}
_SERVER = {"tcp_keepalives_idle": 10, "tcp_keepalives_interval": 5, "tcp_user_timeout": 30_000}
"""So that either end notices a machine that is gone, and its locks go too."""
_IDLE = "idle_session_timeout", "idle_in_transaction_session_timeout"


class InUse(Exception):
    """Another connection has the writer's lock."""


def shown(url: str) -> str:
    """Without the login and the parameters, which may hold a password."""
    parts = sql.make_url(url)
    return sql.URL.create("postgresql", host=parts.host, port=parts.port, database=parts.database).render_as_string()


def require_driver() -> None:
    if not find_spec("psycopg"):
        raise UserError("A PostgreSQL `state` needs the extra `postgres`: pip install '.[postgres]' in the project.")


def connect(url: str, exclusive: bool, patience: int | None) -> sql.Connection:
    """A connection that was lost is made again after a rollback, and then takes the lock again or raises InUse.

    The server ends one that has been silent for `patience`, which frees the locks of a frozen process.
    Without that, it must not end one for resting between transactions, since the lock would go with it.
    """
    require_driver()
    parts = sql.make_url(url).set(drivername="postgresql+psycopg")
    defaults = {name: value for name, value in _CLIENT.items() if name not in parts.query}
    idle = dict.fromkeys(_IDLE, patience // 1000) if patience else {"idle_session_timeout": 0}
    engine = sql.create_engine(
        parts, poolclass=sql.NullPool, connect_args=defaults, isolation_level="READ COMMITTED", client_encoding="utf8"
    )

    @sql.event.listens_for(engine, "connect")
    def prepare(connection: Any, _: object) -> None:
        for name, value in (_SERVER | idle).items():
            connection.execute(f"SET {name} = {value}")
        connection.execute(_ONLY_THAT_SCHEMA)
        lock = f"SELECT pg_try_advisory_lock({_WRITER}, {_SCHEMA})"
        if exclusive and connection.execute(lock).fetchone()[0] is False:
            connection.close()
            raise InUse("another daemon is using it")
        connection.commit()

    return engine.connect()


def has_writer(connection: sql.Connection) -> bool:
    here = "database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    mine = f"locktype = 'advisory' AND granted AND classid = {_WRITER} AND objid::int = {_SCHEMA}"
    return bool(connection.exec_driver_sql(f"SELECT count(*) FROM pg_locks WHERE {here} AND {mine}").scalar_one())


def has_written(connection: sql.Connection) -> bool:
    """In the open transaction. To lock a row is to write it."""
    return bool(connection.exec_driver_sql("SELECT pg_current_xact_id_if_assigned() IS NOT NULL").scalar_one())


def current_time(connection: sql.Connection) -> datetime:
    moment: datetime = connection.exec_driver_sql("SELECT clock_timestamp()").scalar_one()
    return moment


def lock_schema(connection: sql.Connection) -> None:
    """Until the transaction ends. Workers that start together would all migrate."""
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION}, {_SCHEMA})")


def bytes_used(connection: sql.Connection, tables: list[str]) -> int:
    query = sql.text("SELECT sum(pg_total_relation_size(name::regclass)) FROM unnest(CAST(:tables AS text[])) name")
    return int(connection.execute(query, {"tables": tables}).scalar_one())
