"""Caches results for as long as their inputs stay the same."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class VersionedCache(Generic[K, T]):
    """Holds one result for each `key`, which says what was computed. `cache_key` identifies the result's inputs."""

    def __init__(self) -> None:
        self._entries: dict[K, tuple[Hashable, T]] = {}

    def get(self, key: K, cache_key: Hashable, compute: Callable[[], T]) -> T:
        """Returns the cached result, or replaces it with `compute()` if it was made under another `cache_key`."""
        if not self._has(key, cache_key):
            self._entries[key] = cache_key, compute()
        return self._entries[key][1]

    def get_all(self, cache_keys: Mapping[K, Hashable], compute: Callable[[list[K]], Iterable[T]]) -> list[T]:
        """Returns a result for each key. One call of `compute` gives, in order, the results that are not cached."""
        if missing := [key for key, cache_key in cache_keys.items() if not self._has(key, cache_key)]:
            for key, result in zip(missing, compute(missing), strict=True):
                self._entries[key] = cache_keys[key], result
        return [self._entries[key][1] for key in cache_keys]

    def keep(self, is_wanted: Callable[[K], bool]) -> None:
        """Drops the results of all keys for which `is_wanted` is false."""
        self._entries = {key: entry for key, entry in self._entries.items() if is_wanted(key)}

    def _has(self, key: K, cache_key: Hashable) -> bool:
        return key in self._entries and self._entries[key][0] == cache_key
