"""Small pieces of state, each a dataclass stored as JSON."""

from collections.abc import Iterable
from typing import TypeVar

import msgspec
import sqlalchemy as sql

from monitor.store.database import SHARD, Database
from monitor.store.schema import documents

T = TypeVar("T")


def stored_models(database: Database) -> list[str]:
    names = sql.select(documents.c.model).distinct().filter_by(shard=SHARD).where(documents.c.model != "")
    return list(database.connection.scalars(names))


class Documents:
    """Those of one model, or with no name, of the daemon. Change what `open` returned in place, then `save`."""

    def __init__(self, database: Database, model: str = "") -> None:
        self._connection = database.connection
        self._owner = {"shard": SHARD, "model": model}
        rows = self._connection.execute(sql.select(documents.c.name, documents.c.body).filter_by(**self._owner))
        self._stored: dict[str, bytes] = {row.name: row.body for row in rows}
        self._open: dict[str, object] = {}

    def open(self, name: str, new: T) -> T:
        """The stored document, or `new` if there is none."""
        document = msgspec.json.decode(self._stored[name], type=type(new)) if name in self._stored else new
        self._open[name] = document
        return document

    def save(self, only: Iterable[str] = ()) -> None:
        for name in only or self._open:
            body = msgspec.json.encode(self._open[name])
            if name not in self._stored:
                self._connection.execute(documents.insert().values(**self._owner, name=name, body=body))
            elif body != self._stored[name]:
                self._connection.execute(documents.update().filter_by(**self._owner, name=name).values(body=body))
            self._stored[name] = body
