"""What is particular to PostgreSQL: connecting, and the lock that allows one writer."""

from importlib.util import find_spec
from typing import Any

import sqlalchemy as sql

from monitor.errors import UserError

_WRITER, _MIGRATION = 0x6D6D_0001, 0x6D6D_0002
"""Each advisory lock is one of these and the schema, so that monitors in different schemas do not meet."""
_SCHEMA = "(SELECT oid::int FROM pg_namespace WHERE nspname = current_schema())"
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


def connect(url: str, exclusive: bool, patience: int | None) -> sql.Connection:
    """A connection that was lost is made again after a rollback, and then takes the lock again or raises InUse.

    The server ends one that has been silent for `patience`, which frees the locks of a frozen process.
    """
    if not find_spec("psycopg"):
        raise UserError("A PostgreSQL `state` needs the extra `postgres`: pip install '.[postgres]' in the project.")
    parts = sql.make_url(url).set(drivername="postgresql+psycopg")
    defaults = {name: value for name, value in _CLIENT.items() if name not in parts.query}
    engine = sql.create_engine(parts, poolclass=sql.NullPool, connect_args=defaults, isolation_level="READ COMMITTED")

    @sql.event.listens_for(engine, "connect")
    def prepare(connection: Any, _: object) -> None:
        for name, value in (_SERVER | (dict.fromkeys(_IDLE, patience // 1000) if patience else {})).items():
            connection.execute(f"SET {name} = {value}")
        if exclusive and connection.execute(f"SELECT pg_try_advisory_lock({_WRITER}, {_SCHEMA})").fetchone() == (
            False,
        ):
            connection.close()
            raise InUse("another daemon is using it")
        connection.commit()

    return engine.connect()


def has_writer(connection: sql.Connection) -> bool:
    here = "database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    mine = f"locktype = 'advisory' AND granted AND classid = {_WRITER} AND objid::int = {_SCHEMA}"
    return bool(connection.exec_driver_sql(f"SELECT count(*) FROM pg_locks WHERE {here} AND {mine}").scalar_one())


def lock_schema(connection: sql.Connection) -> None:
    """Until the transaction ends. Workers that start together would all migrate."""
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION}, {_SCHEMA})")


def bytes_used(connection: sql.Connection, tables: list[str]) -> int:
    query = sql.text("SELECT sum(pg_total_relation_size(name::regclass)) FROM unnest(CAST(:tables AS text[])) name")
    return int(connection.execute(query, {"tables": tables}).scalar_one())
