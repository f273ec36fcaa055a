"""Gives codes to a model's versions and segment values, and decides which of them have metrics of their own.

Each field has a limited number of *places*. A value without a place is pooled as `__other__`. When all places are
taken, a new value takes the place of one that has stopped, or of one that has clearly less traffic. A value that has
lost its place leaves in two steps:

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
from monitor.config.spelling import canonical_text
from monitor.core.arrays import Ints, run_starts
from monitor.core.times import DAY, HOUR, floor
from monitor.ingest.batch import MISSING, OTHER

HALF_LIFE_DAYS = 7
"""Traffic is a count of predictions in which each counts half as much after this many days."""
MIN_TRAFFIC = 20
"""With less traffic, a value cannot be told from junk."""
MIN_CANDIDATES = 1000
ALL_CODES = MAX_CODE - 1000
"""The rest are kept back, so that each field can always get codes for `__other__` and `__missing__`."""
TURNOVER_CODES = 30_000
"""The fields share this many codes equally, for the values that have lost their place."""
CROWDED_AT = 48_000
"""With this many codes in use, a field gets no more codes than it has places."""


class Status(StrEnum):
    PLACED = "placed"
    DISPLACED = "displaced"
    MERGED = "merged"  # its total is in `__other__`
    FREE = "free"


@dataclass
class DictEntry:
    field: str
    text: str
    day: int  # when it was last seen
    status: Status = Status.PLACED
    traffic: float = 0.0  # as of `day`. It is stored only when it has doubled, since a cluster locks for each change
    hour: int = 0  # for a version, the hour of `day` in which it was last seen
    needed_until: int = 0  # the day by which its ids have expired, and no window has its predictions
    merged: int = 0  # for the version `__other__`, the predictions that were first counted under other versions
    since: int = 0  # when it got its place, if its earlier predictions may be pooled

    @property
    def is_special(self) -> bool:
        return self.text in (OTHER, MISSING)


@dataclass
class DictState:
    """A word's code is its position plus one."""

    entries: list[DictEntry] = field(default_factory=list)


@dataclass
class TrafficCounts:
    """The traffic of a field's commonest values, with or without a place, as one process has seen it."""

    day: int = 0
    counts: dict[str, float] = field(default_factory=dict)

    def add(self, column: pa.Array | pa.ChunkedArray, places: int, clock: int) -> None:
        if (today := clock // DAY) > self.day:
            fade, self.day = _fade(today - self.day), today
            self.counts = {text: count * fade for text, count in self.counts.items()}
        texts, counts = column.value_counts().flatten()
        for text, count in zip(texts.to_pylist(), counts.to_pylist(), strict=True):
            self.counts[text] = self.of(text) + count
        if len(self.counts) > 2 * (kept := max(2 * places, MIN_CANDIDATES)):
            self.counts = dict(Counter(self.counts).most_common(kept))

    def of(self, text: str) -> float:
        return self.counts.get(text, 0.0)

    def admit(self, column: pa.Array, new: list[str], free: int, reserved: int) -> list[str]:
        """Chooses among the `new` values of a column, for `free` places.

        The last `reserved` places go only to values with traffic, so that junk cannot take all of them.
        """
        open_places = max(free - reserved, 0)
        if len(new) <= open_places or free <= 0:
            return new[: max(free, 0)]
        self.add(column, free, 0)
        ranked = sorted(new, key=self.of, reverse=True)
        proven = [text for text in ranked[open_places:] if self.of(text) >= MIN_TRAFFIC]
        return (ranked[:open_places] + proven)[:free]


def in_known_spellings(column: pa.ChunkedArray, known: Iterable[str], traffic: TrafficCounts) -> pa.ChunkedArray:
    """Respells versions or arms as they are `known`, or else as they first come: 2.0 joins 2, and 1.0 stays 1.0."""
    texts, stored = column.unique().to_pylist(), list(known)
    if not (new := set(texts).difference(stored)):
        return column
    first = {canonical_text(text): text for text in reversed([*stored, *texts])}
    respelt = [first[canonical_text(text)] if text in new else text for text in texts]
    for text, spelling in zip(texts, respelt, strict=True):
        if text != spelling:
            traffic.counts[spelling] = traffic.of(spelling) + traffic.counts.pop(text, 0)
    return pa.array(respelt, pa.string()).take(pc.index_in(column, pa.array(texts, pa.string())))


@dataclass(frozen=True)
class Limits:
    places: int  # of the field
    fields: int  # that share the dictionary
    stopped_after: int  # the silence after which a value gives way to any other
    needed_for: int  # how long ids and windows refer to a prediction


class Dictionary:
    def __init__(self, words: DictState) -> None:
        self.state = words
        self._words = words.entries
        self.revision = 0
        """Changes whenever a code gets or loses its text."""
        self.become(words)

    def become(self, words: DictState) -> None:
        self._words[:] = words.entries
        self._codes = {(word.field, word.text): code for code, word in self.items()}
        self._free = [code for code, word in enumerate(self._words, 1) if word.status is Status.FREE]
        self.revision += 1

    def __getitem__(self, code: int) -> DictEntry:
        return self._words[code - 1]

    def items(self) -> Iterator[tuple[int, DictEntry]]:
        """The codes that are in use, in order."""
        return ((code, word) for code, word in enumerate(self._words, 1) if word.status is not Status.FREE)

    def code(self, field: str, text: str) -> int | None:
        return self._codes.get((field, text))

    def encode(self, field: str, column: pa.ChunkedArray, times: Ints, traffic: TrafficCounts, limits: Limits) -> Ints:
        """`traffic` must include this column. `times` has each row's arrival, or the model's clock if that is later."""
        encoded = column.combine_chunks().dictionary_encode()
        steps = times // limits.stopped_after
        if steps.min() == steps.max() or not self._overflows(field, encoded.dictionary.to_pylist(), limits.places):
            return self._encode(field, encoded, times, traffic, limits)
        # On a backlog, a value may stop and give way within one batch.
        codes, order = np.empty(len(times), np.int64), np.argsort(steps, kind="stable")
        for rows in np.split(order, np.flatnonzero(run_starts(steps[order]))[1:]):
            part = encoded.take(rows).dictionary_decode().dictionary_encode()
            codes[rows] = self._encode(field, part, times[rows], traffic, limits)
        return codes

    def _overflows(self, field: str, texts: list[str], places: int) -> bool:
        new = sum(not self._placed(field, text) for text in texts)
        return new > 0 and new + sum(w.field == field and w.status is Status.PLACED for w in self._words) > places

    def _encode(
        self, field: str, encoded: pa.DictionaryArray, times: Ints, traffic: TrafficCounts, limits: Limits
    ) -> Ints:
        texts, rows, clock = encoded.dictionary.to_pylist(), np.asarray(encoded.indices), int(times.max())
        codes = [self._placed(field, text) for text in texts]
        for code in filter(None, codes):
            _note_seen(self[code], traffic, clock, limits)
        if not all(codes):
            first, last = np.full(len(texts), clock), np.zeros(len(texts), np.int64)
            np.minimum.at(first, rows, times)
            np.maximum.at(last, rows, times)
            other = self.code(field, OTHER)
            has_pooled = bool(other and self[other].day)
            vacancies = _Vacancies([word for _, word in self.items() if word.field == field], traffic, clock, limits)
            newcomers = [at for at, code in enumerate(codes) if not code]
            for at in sorted(newcomers, key=lambda at: -traffic.of(texts[at])):
                text = texts[at]
                is_known = self.code(field, text) is not None
                has_code = is_known or vacancies.has_code(len(self._codes))
                if text not in (OTHER, MISSING) and not (has_code and vacancies.take(text, is_known)):
                    text = OTHER
                codes[at] = self.add(field, text)
                word = self[codes[at]]
                if not word.is_special and (has_pooled or word.status is Status.MERGED):
                    word.since = int(first[at])
                word.status = Status.PLACED
                _note_seen(word, traffic, int(last[at]), limits)
        return np.take(np.array(codes, np.int64), rows)

    def add(self, field: str, text: str) -> int:
        """Returns the value's code, which is new if it had none."""
        if (field, text) not in self._codes:
            if not self._free:
                self._words.append(DictEntry("", "", 0))
                self._free.append(len(self._words))
            code = self._codes[field, text] = self._free.pop()
            self._words[code - 1] = DictEntry(field, text, 0)
            self.revision += 1
        return self._codes[field, text]

    def release(self, code: int) -> None:
        del self._codes[self[code].field, self[code].text]
        self._words[code - 1] = DictEntry("", "", 0, Status.FREE)
        self._free.append(code)
        self.revision += 1

    @property
    def needs_cleaning(self) -> bool:
        return len(self._codes) >= CROWDED_AT or any(word.status is not Status.PLACED for _, word in self.items())

    def make_room(self, stopped_before: int) -> None:
        """If codes are scarce, displaces the values of the largest field that were last seen before that day."""
        if len(self._codes) >= CROWDED_AT:
            [(largest, _)] = Counter(field for field, _ in self._codes).most_common(1)
            for _, word in self.items():
                is_stopped = word.field == largest and word.day < stopped_before and not word.is_special
                if is_stopped and word.status is Status.PLACED:
                    word.status = Status.DISPLACED

    def _placed(self, field: str, text: str) -> int:
        code = self._codes.get((field, text), 0)
        return code if code and self[code].status is Status.PLACED else 0


class _Vacancies:
    """Finds places in one field for the new values of one batch, which must come in order of falling traffic."""

    def __init__(self, words: list[DictEntry], traffic: TrafficCounts, clock: int, limits: Limits) -> None:
        self._traffic, self._limits, self._today = traffic, limits, clock // DAY
        words = [word for word in words if not word.is_special]
        placed = sorted((word for word in words if word.status is Status.PLACED), key=self._rank, reverse=True)
        # A segment's values are timed by the day, and versions by the hour.
        step = HOUR if limits.stopped_after < DAY else DAY
        cutoff = floor(clock - limits.stopped_after, step)
        self._stopped = [word for word in placed if word.day * DAY + word.hour * HOUR < cutoff]
        self._active = [word for word in placed if word.day * DAY + word.hour * HOUR >= cutoff]
        self._codes, self._placed = len(words), len(placed)
        self._junk = sum(word.status is Status.DISPLACED and word.traffic < MIN_TRAFFIC / 2 for word in words)

    def has_code(self, codes_in_use: int) -> bool:
        if self._codes < self._limits.places:
            return codes_in_use < ALL_CODES
        return codes_in_use < CROWDED_AT and self._codes < self._limits.places + TURNOVER_CODES // self._limits.fields

    def take(self, text: str, has_code: bool) -> bool:
        """Returns whether the value gets a place. The value that gives way is marked as displaced."""
        traffic, places = self._traffic.of(text), self._limits.places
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

    def _displace(self, word: DictEntry) -> None:
        word.status = Status.DISPLACED
        self._junk += word.traffic < MIN_TRAFFIC / 2

    def _rank(self, word: DictEntry) -> tuple[float, int, int]:
        return max(word.traffic * _fade(self._today - word.day), self._traffic.of(word.text)), word.day, word.hour


def _fade(days: int) -> float:
    return float(0.5 ** (max(days, 0) / HALF_LIFE_DAYS))


def _note_seen(word: DictEntry, traffic: TrafficCounts, clock: int, limits: Limits) -> None:
    today, count = clock // DAY, traffic.of(word.text)
    if today > word.day:
        word.traffic, word.day, word.hour = max(word.traffic * _fade(today - word.day), count), today, 0
    elif count >= 2 * word.traffic:
        word.traffic = count
    if limits.stopped_after < DAY and today == word.day:
        word.hour = max(word.hour, clock % DAY // HOUR)
    word.needed_until = max(word.needed_until, today + limits.needed_for // DAY + 3)
