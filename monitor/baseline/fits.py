"""Keeps what the checks have fitted to a model's past, so that a start need not measure that past again.

A stored fit is used only if computing it again would give the same result. Two things ensure that:

- Its *key* is a digest of everything it depends on besides the buckets: the source code, the model's settings, the
  adjustments, the reference, the baseline's period and its exclusions.
- Its *extent* is the range of buckets that it read. A change to any of them deletes the fit, in the commit that stores
  the change. So does their expiry, which also comes before any code of a version or a segment value is used again.

Computing never writes to the database. `Fits.save` does, and a replay keeps no fits at all. Times are event times.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import scipy
from xxhash import xxh3_128

from monitor.aggregates.deltas import CellDeltas
from monitor.aggregates.statistics import Stat
from monitor.core.arrays import Bools
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.store.fits import FitHeader, FitStore, pack_fit, unpack_fit
from monitor.windows.buckets import Buckets

log = logging.getLogger(__name__)

T = TypeVar("T")


class Extent(NamedTuple):
    """The buckets that a fit reads. `FitHeader` explains the fields."""

    start: int
    end: int
    step: int
    reads_outcomes: bool


def is_changed_by(extent: Extent, deltas: CellDeltas) -> bool:
    """Says whether some deltas change the cells that are read in an extent."""
    if not len(deltas) or deltas.first >= extent.end or deltas.last < extent.start:
        return False
    return bool(_are_read(deltas.between(extent.start, extent.end), extent.reads_outcomes).any())


def _are_read(deltas: CellDeltas, reads_outcomes: bool) -> Bools:
    """Marks the cells whose change shows that a fit's inputs have changed."""
    is_feature = deltas.holds(Stat.FEATURE)
    # A prediction's other cells come with its count, apart from those of a feature that was waiting for its bins.
    return ~is_feature if reads_outcomes else is_feature | deltas.holds(Stat.PREDICTIONS)


def digest(*parts: object) -> bytes:
    """Returns a hash of some values that is the same in every process. An array must be a part of its own."""
    hashed = xxh3_128()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        content = np.asarray(part).tobytes() if is_array else repr(part).encode(errors="backslashreplace")
        hashed.update(len(content).to_bytes(8) + content)
    return hashed.digest()


@cache
def code_version() -> bytes:
    """Returns a digest of the package's source and its libraries' versions. A version number would miss any edit."""
    sources = sorted(Path(str(files("monitor"))).rglob("*.py"))
    return digest(np.__version__, scipy.__version__, *(np.fromfile(path, np.uint8) for path in sources))


class Fits:
    """One model's stored fits. It watches the buckets, and must exist before any delta is added to them."""

    def __init__(self, store: FitStore, buckets: Buckets) -> None:
        self._store = store
        self._buckets = buckets
        self._code_version = code_version()
        stored = store.read_headers()
        self._headers = {name: header for name, header in stored.items() if header}
        self._removed = stored.keys() - self._headers.keys()
        self._added: dict[str, bytes] = {}
        self._has_dropped_expired = False
        # By `reads_outcomes`: the oldest bucket that has changed since the last `settle`, and before it.
        self._changed_from = dict.fromkeys((False, True), MAX_TIME)
        self._settled_before = dict.fromkeys((False, True), MIN_TIME)
        buckets.watchers.append(self._drop_changed)

    def of_check(self, check: str, *context: object) -> "CheckFits":
        """Returns one check's fits. `context` has whatever they all rest on, and goes into each one's key."""
        return CheckFits(self, check, digest(self._code_version, *context))

    def load(self, name: str, header: FitHeader, kind: type[T]) -> T | None:
        """Returns the fit that is kept under a name, if it has this header and is whole."""
        if not self.has(name, header):
            return None
        fit = unpack_fit(header, self._added.get(name) or self._store.read_body(name), kind)
        if fit is None:
            log.warning(
                "The stored fit '%s' of the model %s is damaged, and is computed again", name, self._store.model
            )
        return fit

    def has(self, name: str, header: FitHeader) -> bool:
        return self._headers.get(name) == header and self.can_keep(header)

    def can_keep(self, header: FitHeader) -> bool:
        """Says whether all the buckets that a fit reads are still there."""
        resolution = self._buckets.resolution_over(header.start, header.end, finest=0)
        return resolution is not None and header.step % resolution == 0

    def is_settled(self, header: FitHeader) -> bool:
        return header.end <= self._settled_before[header.reads_outcomes]

    def add(self, name: str, header: FitHeader, fit: object) -> None:
        if self.can_keep(header):
            self._drop(name)
            self._headers[name], self._added[name] = header, pack_fit(header, fit)

    def settle(self) -> None:
        """Takes the time before every change since the last call to be *settled*: a fit of it is likely to last."""
        self._settled_before, self._changed_from = self._changed_from, dict.fromkeys((False, True), MAX_TIME)
        self._has_dropped_expired = False

    def drop(self, is_dropped: Callable[[str, FitHeader], bool]) -> None:
        for name in [name for name, header in self._headers.items() if is_dropped(name, header)]:
            self._drop(name)

    def clear(self) -> None:
        """Drops every fit. Call it when the buckets change in any other way than by deltas and expiry."""
        self.drop(lambda _name, _header: True)

    @property
    def has_unsaved_changes(self) -> bool:
        return bool(self._removed or self._added)

    def save(self) -> None:
        """Writes what has been added and dropped, which at most commits is nothing."""
        if not self._has_dropped_expired:
            self.drop(lambda _name, header: not self.can_keep(header))
            self._has_dropped_expired = True
        if self.has_unsaved_changes:
            self._store.write(self._removed, {name: (self._headers[name], body) for name, body in self._added.items()})
            self._removed, self._added = set(), {}

    def _drop(self, name: str) -> None:
        self._headers.pop(name, None)
        self._added.pop(name, None)
        self._removed.add(name)

    def _drop_changed(self, deltas: CellDeltas) -> None:
        for reads_outcomes, changed_from in self._changed_from.items():
            own = {name: header for name, header in self._headers.items() if header.reads_outcomes == reads_outcomes}
            # Most blocks are newer than every fit, and are not searched.
            old = deltas.between(MIN_TIME, max([changed_from, *(header.end for header in own.values())]))
            if len(starts := old.starts[_are_read(old, reads_outcomes)]):
                self._changed_from[reads_outcomes] = min(changed_from, int(starts[0]))
                for name, header in own.items():
                    if header.end > starts[0] and starts.searchsorted(header.start) < starts.searchsorted(header.end):
                        self._drop(name)


@dataclass(frozen=True)
class CheckFits:
    """The fits of one check's baseline model. Without `fits`, as in a replay, everything is just computed.

    A fit's `name` says what it is, and a newer fit replaces the one of that name. Its `key` returns whatever else it
    rests on, as parts for `digest`.
    """

    fits: Fits | None = None
    check: str = ""
    context: bytes = b""

    def get(
        self, name: str, extent: Extent, key: Callable[[], tuple[object, ...]], kind: type[T], compute: Callable[[], T]
    ) -> T:
        """Returns the stored fit. If there is none, computes it from the buckets as they are now, and keeps it."""
        if not self.fits:
            return compute()
        name, header = f"{self.check}: {name}", self._header(extent, key)
        if (fit := self.fits.load(name, header, kind)) is None:
            self.fits.add(name, header, fit := compute())
        return fit

    def renew(
        self, name: str, extent: Extent, key: Callable[[], tuple[object, ...]], compute: Callable[[], object]
    ) -> None:
        """Computes and keeps a fit that the next start would miss, once late events have stopped changing it."""
        if self.fits:
            name, header = f"{self.check}: {name}", self._header(extent, key)
            if self.fits.is_settled(header) and self.fits.can_keep(header) and not self.fits.has(name, header):
                self.fits.add(name, header, compute())

    def drop_before(self, prefix: str, instant: int) -> None:
        """Drops the fits whose names start with `prefix`, and whose extents end by `instant`."""
        if self.fits:
            self.fits.drop(lambda name, header: header.end <= instant and name.startswith(f"{self.check}: {prefix}"))

    def _header(self, extent: Extent, key: Callable[[], tuple[object, ...]]) -> FitHeader:
        return FitHeader(digest(self.context, *key()), *extent)


NO_FITS = CheckFits()
