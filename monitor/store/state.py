"""Small pieces of state, each a dataclass stored as JSON."""

from collections.abc import Iterable
from typing import TypeVar

import msgspec
import sqlalchemy as sql

from monitor.store.database import Database
from monitor.store.schema import documents

T = TypeVar("T")
_UPDATE = documents.update().filter_by(shard=sql.bindparam("of"), model=sql.bindparam("by"), name=sql.bindparam("key"))


def stored_models(database: Database) -> list[str]:
    names = sql.select(documents.c.model).distinct().filter_by(shard=database.shard).where(documents.c.model != "")
    return list(database.connection.scalars(names))


class StateStore:
    """Those of one model, or with no name, of the daemon. Change what `open` returned in place, then `save`."""

    def __init__(self, database: Database, model: str = "") -> None:
        self._connection = database.connection
        self._owner = {"shard": database.shard, "model": model}
        rows = self._connection.execute(sql.select(documents.c.name, documents.c.body).filter_by(**self._owner))
        self._stored: dict[str, bytes] = {row.name: row.body for row in rows}
        self._open: dict[str, object] = {}

    def open(self, name: str, new: T) -> T:
        """The stored document, or `new` if there is none."""
        self._open[name] = document = self.read(name, new)
        return document

    def read(self, name: str, new: T) -> T:
        """As `open`, for a document that is another's to save."""
        return msgspec.json.decode(self._stored[name], type=type(new)) if name in self._stored else new

    def reread(self, name: str, kind: type[T]) -> T:
        """As another has saved it since. Make the open one the same, or `save` would undo that."""
        query = sql.select(documents.c.body).filter_by(**self._owner, name=name)
        document = msgspec.json.decode(self._connection.execute(query).scalar_one(), type=kind)
        # Other bytes for the same content, such as 1 for 1.0, must not pass for a change that `save` writes back.
        self._stored[name] = msgspec.json.encode(document)
        return document

    @property
    def changed(self) -> bool:
        return any(msgspec.json.encode(document) != self._stored.get(name) for name, document in self._open.items())

    def save(self, only: Iterable[str] = ()) -> None:
        for name in only or self._open:
            body = msgspec.json.encode(self._open[name])
            if name not in self._stored:
                self._connection.execute(documents.insert(), self._owner | {"name": name, "body": body})
            elif body != self._stored[name]:
                self._connection.execute(
                    _UPDATE, {"of": self._owner["shard"], "by": self._owner["model"], "key": name, "body": body}
                )
            self._stored[name] = body
