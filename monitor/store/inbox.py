"""Stores the batches that a model has taken and not yet counted. `engine.inbox` decides what they hold."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sql

from monitor.store.database import Database
from monitor.store.schema import inbox


class InboxEntry(NamedTuple):
    id: int
    joined_until: int
    body: bytes
    details: bytes


def read_inbox(database: Database, model: str) -> list[InboxEntry]:
    """Returns a model's entries, oldest first."""
    query = sql.select(*(inbox.c[name] for name in InboxEntry._fields)).filter_by(model=model).order_by(inbox.c.id)
    return [InboxEntry(*row) for row in database.connection.execute(query)]


def add_to_inbox(database: Database, model: str, joined_until: int, body: bytes, details: bytes) -> int:
    """Stores an entry, and returns its id."""
    row = {"model": model, "joined_until": joined_until, "body": body, "details": details}
    entry_id: int = database.connection.execute(inbox.insert().returning(inbox.c.id), row).scalar_one()
    return entry_id


def set_joined_until(database: Database, ids: Sequence[int], joined_until: int) -> None:
    update = inbox.update().where(inbox.c.id == sql.bindparam("entry")).values(joined_until=joined_until)
    database.connection.execute(update, [{"entry": entry_id} for entry_id in ids])


def remove_from_inbox(database: Database, ids: Sequence[int]) -> None:
    removal = inbox.delete().where(inbox.c.id == sql.bindparam("entry"))
    database.connection.execute(removal, [{"entry": entry_id} for entry_id in ids])


def clear_inbox(database: Database, model: str) -> None:
    database.connection.execute(inbox.delete().filter_by(model=model))


def models_with_inbox(database: Database) -> list[str]:
    return list(database.connection.scalars(sql.select(inbox.c.model).distinct().order_by(inbox.c.model)))
