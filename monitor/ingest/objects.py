"""Defines `Objects`, a batch of parsed JSON objects that is read a key at a time, and implements it for dicts.

The router and `columns.Columns` see events only through this interface. `structs.Structs` is the other implementation.
Both give exactly the values that were sent, so the rules for a value do not depend on how its message was parsed.
"""

from collections.abc import Iterator, Sequence, Set
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import msgspec

from monitor.core.arrays import Ints
from monitor.ingest.batch import Document

ABSENT = msgspec.UNSET
"""Stands for the value of a key that an object lacks. A null is None."""


class Objects(Protocol):
    """Each list that a method returns is new, and has an entry for each object."""

    def __len__(self) -> int: ...

    @property
    def keys(self) -> Set[str]:
        """A key that is not among these is in no object."""

    def values(self, key: str, absent: object = ABSENT) -> list[Any]:
        """Return the values of a key, with `absent` for an object that lacks it."""

    def values_of_all(self, key: str) -> list[Any] | None:
        """Return the values of a key that every object has. None means that the caller must use `values`."""

    def interleaved(self, keys: Sequence[str]) -> Iterator[Any]:
        """Iterate over the values of two or more keys, object by object, which is faster than key by key.

        A KeyError, which may come midway, means that the caller must use `values`.
        """

    def nested(self, key: str) -> "Objects":
        """Return the objects under a key. Any other value there counts as an empty object."""

    def take(self, rows: Ints) -> "Objects":
        """Return the objects at some ascending rows."""


class Dicts:
    """Objects that are held as dicts."""

    def __init__(self, documents: list[Document]) -> None:
        self.documents = documents

    def __len__(self) -> int:
        return len(self.documents)

    @cached_property
    def keys(self) -> Set[str]:
        # An object may be a Parquet map, whose keys need not be text.
        return {key for key in set[object]().union(*self.documents) if isinstance(key, str)}

    def values(self, key: str, absent: object = ABSENT) -> list[Any]:
        return self.values_of_all(key) or [document.get(key, absent) for document in self.documents]

    def values_of_all(self, key: str) -> list[Any] | None:
        try:
            return list(map(itemgetter(key), self.documents))
        except KeyError:
            return None

    def interleaved(self, keys: Sequence[str]) -> Iterator[Any]:
        return chain.from_iterable(map(itemgetter(*keys), self.documents))

    def nested(self, key: str) -> "Dicts":
        return as_dicts(self.values(key))

    def take(self, rows: Ints) -> "Dicts":
        return Dicts(list(map(self.documents.__getitem__, rows.tolist())))


def as_dicts(values: list[Any]) -> Dicts:
    """Return values as objects. A value that is no object counts as an empty one."""
    if set(map(type, values)) <= {dict}:
        return Dicts(values)
    return Dicts([value if isinstance(value, dict) else {} for value in values])


class Parsed(NamedTuple):
    """Some records of a batch, as objects."""

    indexes: Ints
    """Each record's index in the batch, in ascending order. It is repeated for each row of a call."""
    objects: Objects

    def take(self, rows: Ints) -> "Parsed":
        """Return the records at some distinct, ascending rows."""
        return self if len(rows) == len(self.indexes) else Parsed(self.indexes[rows], self.objects.take(rows))
