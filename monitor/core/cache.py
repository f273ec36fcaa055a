"""Keeping what was worked out, for as long as what it rests on stays the same."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class VersionedCache(Generic[K, T]):
    """One result for each key, with a *stamp* of all that it rests on."""

    def __init__(self) -> None:
        self._known: dict[K, tuple[Hashable, T]] = {}

    def get(self, key: K, stamp: Hashable, make: Callable[[], T]) -> T:
        if key not in self._known or self._known[key][0] != stamp:
            self._known[key] = stamp, make()
        return self._known[key][1]

    def keep(self, wanted: Callable[[K], bool]) -> None:
        self._known = {key: known for key, known in self._known.items() if wanted(key)}
