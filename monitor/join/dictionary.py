"""Gives codes to a model's versions and segment values, and decides which of them have metrics of their own.

Each segment field, and the version, has a limited number of *places*, such as `max: 50` for a segment. A value with a
place has metrics of its own. A value without a place is pooled as `__other__`. A value's *traffic* is its count of
predictions, with exponential decay. When all places are taken, a new value displaces a value that has stopped
occurring, or that has clearly less traffic. A displaced value leaves in two steps:

1. Once no id and no window refers to it, its total is merged into `__other__`.
2. Once no bucket and no baseline refers to it either, its code is free for another value.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monitor.aggregates.keys import MAX_CODE
from monitor.config.spelling import MISSING, OTHER, canonical_text
from monitor.core.arrays import Ints, run_starts
from monitor.core.times import DAY, HOUR, floor

HALF_LIFE_DAYS = 7
"""The half-life of a value's traffic: a prediction counts half as much after this many days."""
MIN_TRAFFIC = 20
"""A value with less traffic than this cannot be distinguished from junk, such as an id sent as a country."""
MIN_CANDIDATES = 1000
"""Traffic is counted for at least this many of a field's commonest values."""
MAX_CODES = MAX_CODE - 1000
"""The last 1000 codes are reserved, so that each field can always get codes for `__other__` and `__missing__`."""
TURNOVER_CODES = 30_000
"""The fields share this many codes equally, for the values that have lost their place."""
CROWDED_AT = 48_000
"""With this many codes in use, a field gets no more codes than it has places."""


class Status(StrEnum):
    """The stages in the life of a code."""

    PLACED = "placed"
    DISPLACED = "displaced"  # the value has lost its place, but recent data still refers to it
    MERGED = "merged"  # its total is in `__other__`
    FREE = "free"


@dataclass
class DictEntry:
    """The value that has one code. Days count from the Unix epoch."""

    field: str  # the segment field, or "" for a version
    text: str
    day: int  # when it was last seen
    status: Status = Status.PLACED
    traffic: float = 0.0  # as of `day`. Within a day it is updated only when doubled, as each change takes a lock
    hour: int = 0  # for a version, the hour of `day` in which it was last seen
    needed_until: int = 0  # the day by which its ids have expired, and no window has its predictions
    merged: int = 0  # for the version `__other__`, the predictions that were first counted under other versions
    since: int = 0  # when it got its place; 0 unless its earlier predictions may be in `__other__`

    @property
    def is_special(self) -> bool:
        """Whether this is `__other__` or `__missing__`, which take no place."""
        return self.text in (OTHER, MISSING)

    @property
    def is_merged(self) -> bool:
        return self.status is Status.MERGED


@dataclass
class DictState:
    """A dictionary as it is stored. An entry's code is its index plus one."""

    entries: list[DictEntry] = field(default_factory=list)


@dataclass
class TrafficCounts:
    """The traffic of a field's commonest values, with or without a place, as one process has seen it."""

    day: int = 0
    counts: dict[str, float] = field(default_factory=dict)

    def add(self, column: pa.Array | pa.ChunkedArray, places: int, clock: int) -> None:
        """Decays the counts to the day of `clock`, and counts a column. The rarest values may be dropped."""
        if (today := clock // DAY) > self.day:
            fade, self.day = _fade(today - self.day), today
            self.counts = {text: count * fade for text, count in self.counts.items()}
        texts, counts = column.value_counts().flatten()
        for text, count in zip(texts.to_pylist(), counts.to_pylist(), strict=True):
            self.counts[text] = self.count(text) + count
        if len(self.counts) > 2 * (kept := max(2 * places, MIN_CANDIDATES)):
            self.counts = dict(Counter(self.counts).most_common(kept))

    def count(self, text: str) -> float:
        return self.counts.get(text, 0.0)

    def admit(self, column: pa.Array, new: list[str], free: int, reserved: int) -> list[str]:
        """Returns which of a column's `new` values get the `free` places. If places are short, the commonest win.

        The last `reserved` places go only to values with at least MIN_TRAFFIC, so that junk cannot take all the places.
        """
        open_places = max(free - reserved, 0)
        if len(new) <= open_places or free <= 0:
            return new[: max(free, 0)]
        self.add(column, places=free, clock=0)
        ranked = sorted(new, key=self.count, reverse=True)
        proven = [text for text in ranked[open_places:] if self.count(text) >= MIN_TRAFFIC]
        return (ranked[:open_places] + proven)[:free]


def in_known_spellings(column: pa.ChunkedArray, known: Iterable[str], traffic: TrafficCounts) -> pa.ChunkedArray:
    """Returns a column of versions or arms in which all spellings of one name are replaced by a single spelling.

    That is the spelling in `known` or, for a new name, the first in the column. If `2` is known, `2.0` becomes `2`, and
    its traffic is added to that of `2`. If only `1.0` has been seen, it stays `1.0`.
    """
    texts, stored = column.unique().to_pylist(), list(known)
    if not (new := set(texts).difference(stored)):
        return column
    first = {canonical_text(text): text for text in reversed([*stored, *texts])}
    respelt = [first[canonical_text(text)] if text in new else text for text in texts]
    for text, spelling in zip(texts, respelt, strict=True):
        if text != spelling:
            traffic.counts[spelling] = traffic.count(spelling) + traffic.counts.pop(text, 0)
    return pa.array(respelt, pa.string()).take(pc.index_in(column, pa.array(texts, pa.string())))


@dataclass(frozen=True)
class FieldLimits:
    """The rules by which one field's values get and lose their places."""

    places: int
    fields: int  # how many fields share the dictionary
    stopped_after: int  # a value that is unseen for this long has stopped, and a new value may displace it
    needed_for: int  # how long ids and windows refer to a prediction
    kept: str | None = None  # a value that always has metrics of its own, beside the places: a reference group


class Dictionary:
    """The codes of a model's versions, or of the values of all its segment fields. Code 0 is never given out."""

    def __init__(self, state: DictState) -> None:
        self.state = state
        self._entries = state.entries
        self.revision = 0
        """Changes whenever a code gets or loses its text."""
        self.replace_with(state)

    def replace_with(self, state: DictState) -> None:
        """Replaces every entry with those of `state`."""
        self._entries[:] = state.entries
        self._codes = {(entry.field, entry.text): code for code, entry in self.items()}
        self._free = [code for code, entry in enumerate(self._entries, 1) if entry.status is Status.FREE]
        self.revision += 1

    def __getitem__(self, code: int) -> DictEntry:
        return self._entries[code - 1]

    def items(self) -> Iterator[tuple[int, DictEntry]]:
        """Yields each code that is in use, with its entry, in order."""
        return ((code, entry) for code, entry in enumerate(self._entries, 1) if entry.status is not Status.FREE)

    def code(self, field: str, text: str) -> int | None:
        return self._codes.get((field, text))

    def encode(
        self, field: str, column: pa.ChunkedArray, times: Ints, traffic: TrafficCounts, limits: FieldLimits
    ) -> Ints:
        """Returns each row's code, after giving places to new values as far as the limits allow.

        `traffic` must include this column. `times` has the latest of each row's arrival, its `ts` and the model's
        clock.
        """
        encoded = column.combine_chunks().dictionary_encode()
        steps = times // limits.stopped_after
        if steps.min() == steps.max() or not self._overflows(field, encoded.dictionary.to_pylist(), limits.places):
            return self._encode(field, encoded, times, traffic, limits)
        # A backlog spans so much time that a value may stop and be displaced within it. Encode it a step at a time.
        codes, order = np.empty(len(times), np.int64), np.argsort(steps, kind="stable")
        for rows in np.split(order, np.flatnonzero(run_starts(steps[order]))[1:]):
            part = encoded.take(rows).dictionary_decode().dictionary_encode()
            codes[rows] = self._encode(field, part, times[rows], traffic, limits)
        return codes

    def _overflows(self, field: str, texts: list[str], places: int) -> bool:
        """Returns whether these values need more places than the field has left."""
        new = sum(not self._placed_code(field, text) for text in texts)
        if not new:
            return False
        return new + sum(entry.field == field and entry.status is Status.PLACED for entry in self._entries) > places

    def _encode(
        self, field: str, encoded: pa.DictionaryArray, times: Ints, traffic: TrafficCounts, limits: FieldLimits
    ) -> Ints:
        texts, rows, clock = encoded.dictionary.to_pylist(), np.asarray(encoded.indices), int(times.max())
        codes = [self._placed_code(field, text) for text in texts]
        for code in filter(None, codes):
            _mark_seen(self[code], traffic, clock, limits)
        if not all(codes):
            first, last = np.full(len(texts), clock), np.zeros(len(texts), np.int64)
            np.minimum.at(first, rows, times)
            np.maximum.at(last, rows, times)
            other = self.code(field, OTHER)
            has_pooled = bool(other and self[other].day)
            vacancies = _Vacancies([entry for _, entry in self.items() if entry.field == field], traffic, clock, limits)
            uncoded = [at for at, code in enumerate(codes) if not code]
            for at in sorted(uncoded, key=lambda at: -traffic.count(texts[at])):
                text = texts[at]
                is_known = self.code(field, text) is not None
                has_code = is_known or vacancies.has_code(len(self._codes))
                if text not in (OTHER, MISSING, limits.kept) and not (has_code and vacancies.take(text, is_known)):
                    text = OTHER
                codes[at] = self.add(field, text)
                entry = self[codes[at]]
                if not entry.is_special and (has_pooled or entry.status is Status.MERGED):
                    entry.since = int(first[at])
                entry.status = Status.PLACED
                _mark_seen(entry, traffic, int(last[at]), limits)
        return np.take(np.array(codes, np.int64), rows)

    def add(self, field: str, text: str) -> int:
        """Returns the value's code, which is new if it had none."""
        if (field, text) not in self._codes:
            if not self._free:
                self._entries.append(DictEntry("", "", 0))
                self._free.append(len(self._entries))
            code = self._codes[field, text] = self._free.pop()
            self._entries[code - 1] = DictEntry(field, text, 0)
            self.revision += 1
        return self._codes[field, text]

    def release(self, code: int) -> None:
        """Frees a code for another value. No stored data may refer to it any more."""
        del self._codes[self[code].field, self[code].text]
        self._entries[code - 1] = DictEntry("", "", 0, Status.FREE)
        self._free.append(code)
        self.revision += 1

    @property
    def needs_cleaning(self) -> bool:
        """Whether codes are scarce, or some value has lost its place and still has its code."""
        return len(self._codes) >= CROWDED_AT or any(entry.status is not Status.PLACED for _, entry in self.items())

    def make_room(self, stopped_before: int) -> None:
        """If codes are scarce, displaces the values of the largest field that were last seen before the day given."""
        if len(self._codes) >= CROWDED_AT:
            [(largest, _)] = Counter(field for field, _ in self._codes).most_common(1)
            for _, entry in self.items():
                is_stopped = entry.field == largest and entry.day < stopped_before and not entry.is_special
                if is_stopped and entry.status is Status.PLACED:
                    entry.status = Status.DISPLACED

    def _placed_code(self, field: str, text: str) -> int:
        """Returns the value's code if the value has a place, and otherwise 0."""
        code = self._codes.get((field, text), 0)
        return code if code and self[code].status is Status.PLACED else 0


class _Vacancies:
    """Finds places in one field for the new values of one batch, which must come in order of falling traffic."""

    def __init__(self, entries: list[DictEntry], traffic: TrafficCounts, clock: int, limits: FieldLimits) -> None:
        self._traffic, self._limits, self._today = traffic, limits, clock // DAY
        entries = [entry for entry in entries if not entry.is_special and entry.text != limits.kept]
        placed = sorted((entry for entry in entries if entry.status is Status.PLACED), key=self._rank, reverse=True)
        # A segment's values are timed by the day, and versions by the hour.
        step = HOUR if limits.stopped_after < DAY else DAY
        cutoff = floor(clock - limits.stopped_after, step)
        self._stopped = [entry for entry in placed if entry.day * DAY + entry.hour * HOUR < cutoff]
        self._active = [entry for entry in placed if entry.day * DAY + entry.hour * HOUR >= cutoff]
        self._codes, self._placed = len(entries), len(placed)
        self._junk = sum(entry.status is Status.DISPLACED and entry.traffic < MIN_TRAFFIC / 2 for entry in entries)

    def has_code(self, codes_in_use: int) -> bool:
        """Returns whether the field may have one more code, given how many the whole dictionary uses."""
        if self._codes < self._limits.places:
            return codes_in_use < MAX_CODES
        return codes_in_use < CROWDED_AT and self._codes < self._limits.places + TURNOVER_CODES // self._limits.fields

    def take(self, text: str, has_code: bool) -> bool:
        """Returns whether the value gets a place. A value that loses its place to it is marked as displaced.

        A value that is still active is displaced only by twice its traffic plus MIN_TRAFFIC. For example, it takes a
        traffic of 220 to displace a value with 100.
        """
        traffic, places = self._traffic.count(text), self._limits.places
        if self._placed < places:
            self._placed += 1
        elif self._stopped and self._placed - len(self._stopped) < places:
            # An endless stream of values that are each seen once must not use up the field's codes.
            if traffic < MIN_TRAFFIC and self._junk >= places:
                return False
            self._displace(self._stopped.pop())
        elif self._active and traffic >= 2 * self._rank(self._active[-1])[0] + MIN_TRAFFIC:
            self._displace(self._active.pop())
        else:
            return False
        self._codes += not has_code
        return True

    def _displace(self, entry: DictEntry) -> None:
        entry.status = Status.DISPLACED
        self._junk += entry.traffic < MIN_TRAFFIC / 2

    def _rank(self, entry: DictEntry) -> tuple[float, int, int]:
        """Returns a sort key: the value's traffic as of today, and then when it was last seen."""
        return (
            max(entry.traffic * _fade(self._today - entry.day), self._traffic.count(entry.text)),
            entry.day,
            entry.hour,
        )


def _fade(days: int) -> float:
    """Returns the share of a traffic count that is left after that many days."""
    return float(0.5 ** (max(days, 0) / HALF_LIFE_DAYS))


def _mark_seen(entry: DictEntry, traffic: TrafficCounts, clock: int, limits: FieldLimits) -> None:
    """Records that a value was seen at `clock`. Its entry changes seldom, since a cluster locks for each change."""
    today, count = clock // DAY, traffic.count(entry.text)
    if today > entry.day:
        entry.traffic, entry.day, entry.hour = max(entry.traffic * _fade(today - entry.day), count), today, 0
    elif count >= 2 * entry.traffic:
        entry.traffic = count
    if limits.stopped_after < DAY and today == entry.day:
        entry.hour = max(entry.hour, clock % DAY // HOUR)
    # The three days are a margin for the rounding to whole days.
    entry.needed_until = max(entry.needed_until, today + limits.needed_for // DAY + 3)
