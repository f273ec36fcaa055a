"""The join rules: what is a duplicate, what is late, what waits, and for how long an id is remembered.

A fact outlives every prediction that it applies to, or a correction could not take it back. Where a prediction would
outlive one, the fact is recorded again with a later expiry.

Counting things that expire, without keeping the things.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from monitor.aggregates.deltas import CellDeltas
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Ints, group_max, run_ends, stack
from monitor.core.times import HOUR, MIN_TIME
from monitor.join.codebook import Codebook
from monitor.join.contribution import Contribution
from monitor.join.forgotten import ForgottenPeriods
from monitor.join.index import KeyedStore, Keys
from monitor.join.outcomes import KeyedRecords
from monitor.join.records import OUTCOME_FIELD, mix, prediction_dtype
from monitor.store.database import Database
from monitor.store.state import StateStore

EXPIRY_STEPS = 500
"""Expiry times are rounded up to this many steps of `wait` + `grace`, which keeps the countdowns small."""
RETRY_WITHIN = HOUR
"""A repeat further than this from the first in time was scored anew, even if its output is the same."""


@dataclass
class ExpiryCounter:
    by_expiry: dict[int, int] = field(default_factory=dict)
    expired: int = 0

    @property
    def count(self) -> int:
        return sum(self.by_expiry.values())

    def add(self, expiries: Ints, sign: int = 1) -> None:
        if not len(expiries):
            return
        times, counts = np.unique(expiries, return_counts=True)
        for time, count in zip(times.tolist(), counts.tolist(), strict=True):
            self.by_expiry[time] = self.by_expiry.get(time, 0) + sign * count
            if not self.by_expiry[time]:
                del self.by_expiry[time]

    def advance(self, clock: int) -> None:
        for time in [time for time in self.by_expiry if time <= clock]:
            self.expired += self.by_expiry.pop(time)


@dataclass
class JoinState:
    facts_read: int = 0
    waiting: ExpiryCounter = field(default_factory=ExpiryCounter)
    irregular: dict[str, int] = field(default_factory=dict)

    def count_irregular(self, kind: str, count: int) -> None:
        if count:
            self.irregular[kind] = self.irregular.get(kind, 0) + count


@dataclass(frozen=True)
class JoinStats:
    waiting: int = 0  # outcomes
    unmatched: int = 0
    remembered: int = 0  # predictions
    irregular: dict[str, int] = field(default_factory=dict)

    def __add__(self, other: "JoinStats") -> "JoinStats":
        counts = self.waiting + other.waiting, self.unmatched + other.unmatched, self.remembered + other.remembered
        return JoinStats(*counts, dict(Counter(self.irregular) + Counter(other.irregular)))


class Follower(Protocol):
    """Keeps sums of its own, from the same entries as the buckets."""

    def add_predictions(self, known: KeyedRecords, new: KeyedRecords, facts: KeyedRecords) -> None: ...

    def change_outcomes(self, predictions: KeyedRecords, before: KeyedRecords, after: KeyedRecords) -> None: ...


class Joining(Protocol):
    """What a model needs of its join. In a cluster the shards have done the work."""

    followers: list[Follower]

    @property
    def census(self) -> JoinStats: ...

    def admit(self, facts: Array, irregular: Mapping[str, int]) -> None: ...

    def add_predictions(self, records: Array, clock: int, rows: list[CellDeltas], statuses: Counter[str]) -> Array: ...

    def add_facts(self, records: Array, clock: int, rows: list[CellDeltas], statuses: Counter[str]) -> int: ...

    def advance(self, clock: int) -> None: ...

    def save(self, clock: int) -> None: ...


class Joiner:
    """The `clock` given to it must never run backwards, also across restarts."""

    def __init__(
        self, model: str, settings: ModelSettings, codebook: Codebook, database: Database, documents: StateStore
    ) -> None:
        self.state = documents.open("join", JoinState())
        self.remembered = ExpiryCounter()
        self.followers: list[Follower] = []
        self._span = settings.labels.wait + settings.labels.grace
        self._waits = codebook.waits
        self._contribution = Contribution(settings, codebook)
        self._predictions = KeyedStore(database, model, "predictions", prediction_dtype(settings, codebook))
        self._facts = KeyedStore(database, model, "facts", OUTCOME_FIELD)
        self._forgotten = ForgottenPeriods(database, model, settings.timing.bucket)

    @property
    def census(self) -> JoinStats:
        waiting = self.state.waiting
        return JoinStats(waiting.count, waiting.expired, self.remembered.count, dict(self.state.irregular))

    def admit(self, facts: Array, irregular: Mapping[str, int]) -> None:
        """Numbers the facts, which are still in the order that they were read in."""
        facts["seq"] = self.state.facts_read + np.arange(len(facts))
        self.state.facts_read += len(facts)
        for kind, count in irregular.items():
            self.state.count_irregular(kind, count)

    def load(self, clock: int) -> None:
        for records in self._predictions.journal.read():
            self._predictions.index.add(records, clock)
            self.remembered.add(records["expires"])
            self._forgotten.remember(records)
        for records in self._facts.journal.read():
            self._facts.index.add(records, clock)
        self.advance(clock)

    def advance(self, clock: int) -> None:
        self.state.waiting.advance(clock)
        self.remembered.advance(clock)
        self._forgotten.advance(clock)
        self._predictions.index.expire(clock)
        self._facts.index.expire(clock)

    def save(self, clock: int) -> None:
        self._predictions.journal.save(clock)
        self._facts.journal.save(clock)
        self._forgotten.save()

    def add_predictions(self, records: Array, clock: int, rows: list[CellDeltas], statuses: Counter[str]) -> Array:
        """Appends what changes to `rows`, and returns the predictions that were accepted."""
        records["expires"] = self._expiry(records, clock)
        keys, entry = Keys.of(records)
        known_entry, known = self._predictions.index.find(keys, clock)
        both = stack([known, records])
        first = _first_like(np.concatenate([known_entry, entry]) << 32 | both["scorer"])[len(known) :]
        is_new = first == len(known) + np.arange(len(records))
        if not is_new.all():
            self.state.count_irregular("conflicting_repeats", _count_unlike(records[~is_new], both[first[~is_new]]))
        new = KeyedRecords(entry, records).where(is_new & ~self._forgotten.covers(records))
        duplicate = len(records) - int(np.count_nonzero(is_new))
        late = len(records) - duplicate - len(new.entry)
        statuses.update(accepted=len(new.entry), duplicate=duplicate, late=late)
        self.state.count_irregular("late_predictions", late)

        facts = self._facts_of(keys, clock)
        self._contribution.of_predictions(new.records, rows)
        self._contribution.of_outcomes(new, facts, rows, +1)
        for follower in self.followers:
            follower.add_predictions(KeyedRecords(known_entry, known), new, facts)
        if len(facts.entry):
            self._hold(facts, group_max(new.entry, new.records["expires"], len(keys.hi), MIN_TIME)[facts.entry], clock)
        self._predictions.add(new.records, clock)
        self.remembered.add(new.records["expires"])
        self._forgotten.remember(new.records)
        return new.records

    def add_facts(self, records: Array, clock: int, rows: list[CellDeltas], statuses: Counter[str]) -> int:
        """The facts of an event must be next to each other. Returns how many outcomes were late."""
        keys, entry = Keys.of(records)
        size = len(keys.hi)
        known = self._facts_of(keys, clock)
        event = np.concatenate([np.zeros(len(known.entry), np.int64), np.cumsum(records["first"])])
        identity = np.concatenate([known.records["identity"], records["identity"]])
        identity ^= mix(np.concatenate([known.entry, entry]).view(np.uint64))
        is_new = (event[_first_like(identity)] == event)[len(known.entry) :]

        predictions = KeyedRecords(*self._predictions.index.find(keys, clock))
        of, found = predictions.entry, predictions.records
        deadline = group_max(of, found["ts"] + self._waits[found["epoch"]], size, MIN_TIME)[entry]
        records["held"] = deadline != MIN_TIME
        records["expires"] = np.maximum(
            self._expiry(records, clock), group_max(of, found["expires"], size, MIN_TIME)[entry]
        )

        counted, late = _are_events(records), is_new & records["held"] & (records["ts"] > deadline)
        for status, chosen in {"duplicate": ~is_new, "late": late, "accepted": is_new & ~late}.items():
            statuses[status] += int(np.count_nonzero(counted & chosen))
        self.state.count_irregular("late_carried_outcomes", int(np.count_nonzero(late & records["first"] & ~counted)))
        self.state.waiting.add(records["expires"][counted & is_new & ~records["held"]])

        new = KeyedRecords(entry, records).where(is_new)
        changed = predictions.where(np.bincount(entry[is_new & ~late], minlength=size)[of] > 0)
        self._contribution.of_outcomes(changed, known, rows, -1)
        after = known + new
        self._contribution.of_outcomes(changed, after, rows, +1)
        for follower in self.followers:
            follower.change_outcomes(changed, known, after)
        # Late facts are kept too: a version that scores the id later may be in time for them.
        self._facts.add(new.records, clock)
        return int(np.count_nonzero(late & records["first"]))

    def _expiry(self, records: Array, clock: int) -> Ints:
        step = max(self._span // EXPIRY_STEPS, 1)
        due: Ints = np.maximum(np.maximum(records["ts"], records["arrival"]), clock) + self._span
        return due // step * step + step

    def _facts_of(self, keys: Keys, clock: int) -> KeyedRecords:
        """Of a fact that was recorded more than once, the last record."""
        entry, facts = self._facts.index.find(keys, clock)
        if not len(entry):
            return KeyedRecords(entry, facts)
        order = np.lexsort((facts["held"], facts["expires"], facts["seq"]))
        order = order[run_ends(facts["seq"][order])]
        return KeyedRecords(entry[order], facts.take(order))

    def _hold(self, facts: KeyedRecords, until: Ints, clock: int) -> None:
        """Keeps each fact until its new predictions expire; `until` is DAWN for one that has none."""
        records = facts.records
        waited = ~records["held"] & (until != MIN_TIME)
        self.state.waiting.add(records["expires"][waited & _are_events(records)], -1)
        again = waited | (until > records["expires"])
        copies = records.compress(again)
        copies["held"], copies["expires"] = True, np.maximum(copies["expires"], until[again])
        self._facts.add(copies, clock)


def _are_events(facts: Array) -> Array:
    """One fact of each outcome event. An outcome that a prediction carries is no event of its own."""
    chosen: Array = facts["first"] & ~facts["carried"]
    return chosen


def _first_like(values: Array) -> Ints:
    """For each value, where it first occurs."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def _count_unlike(repeats: Array, firsts: Array) -> int:
    outputs_differ = (repeats["output"].view(np.uint64) != firsts["output"].view(np.uint64)).any(axis=1)
    far_apart = np.abs(repeats["ts"] - firsts["ts"]) > RETRY_WITHIN
    return int(np.count_nonzero(outputs_differ | far_apart | (repeats["served"] != firsts["served"])))
