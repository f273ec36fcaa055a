"""Stores small pieces of state as named JSON documents.

Each stage loads its own documents, owns the objects that it gets, and returns them by name to the commit. The store
keeps no reference to those objects, so only what is passed to `save` is ever written.
"""

from collections.abc import Collection, Mapping
from typing import TypeVar

import msgspec
import sqlalchemy as sql

from monitor.store import schema
from monitor.store.database import Database

T = TypeVar("T")
Documents = Mapping[str, object]
"""Dataclasses or msgspec Structs, by the names under which they are stored."""

_TABLE = schema.documents
_UPDATE = _TABLE.update().filter_by(
    shard=sql.bindparam("of_shard"), model=sql.bindparam("of_model"), name=sql.bindparam("of_name")
)


def stored_models(database: Database) -> list[str]:
    """Returns the names of the models that have state in the database, whether or not they are still configured."""
    names = sql.select(_TABLE.c.model).distinct().filter_by(shard=database.shard).where(_TABLE.c.model != "")
    return list(database.connection.scalars(names))


def delete_documents(database: Database, model: str, kept: Collection[str] = ()) -> None:
    """Deletes a model's documents, except for those named in `kept`. A `StateStore` of the model is then outdated."""
    removal = _TABLE.delete().filter_by(shard=database.shard, model=model)
    database.connection.execute(removal.where(_TABLE.c.name.not_in(list(kept))))


class StateStore:
    """The documents of one model or, without a model's name, those of the daemon. All are read on creation."""

    def __init__(self, database: Database, model: str = "") -> None:
        self._database = database
        self._owner = {"shard": database.shard, "model": model}
        rows = self._database.connection.execute(sql.select(_TABLE.c.name, _TABLE.c.body).filter_by(**self._owner))
        self._stored: dict[str, bytes] = {row.name: row.body for row in rows}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def load(self, name: str, default: T) -> T:
        """Returns a new copy of the stored document, of the same type as `default`, or `default` if there is none."""
        return msgspec.json.decode(self._stored[name], type=type(default)) if name in self._stored else default

    def reload(self, name: str, kind: type[T]) -> T:
        """Reads a document again, since another process may have saved it.

        The caller must bring its own copy up to date, or its next `save` would undo the other process's change.
        """
        query = sql.select(_TABLE.c.body).filter_by(**self._owner, name=name)
        document = msgspec.json.decode(self._database.connection.execute(query).scalar_one(), type=kind)
        # Keep this process's encoding. The stored bytes may differ for equal content, such as 1 for 1.0, and `save`
        # would take that for a change.
        self._stored[name] = msgspec.json.encode(document)
        return document

    def has_changed(self, documents: Documents) -> bool:
        """Returns whether `save` would write anything."""
        return any(msgspec.json.encode(document) != self._stored.get(name) for name, document in documents.items())

    def save(self, documents: Documents) -> None:
        """Writes the documents that differ from the stored ones. They become durable with the database's commit."""
        for name, document in documents.items():
            body = msgspec.json.encode(document)
            if name not in self._stored:
                self._database.connection.execute(_TABLE.insert(), self._owner | {"name": name, "body": body})
            elif body != self._stored[name]:
                key = {"of_shard": self._owner["shard"], "of_model": self._owner["model"], "of_name": name}
                self._database.connection.execute(_UPDATE, key | {"body": body})
            self._stored[name] = body
