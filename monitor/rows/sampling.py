"""Decides which of a day's rows are kept, once the day has more than its budget.

A hash of the id gives each prediction a *level*. Half of all ids have level 8 or more, a quarter have 16 or more, and
so on. A day counts its predictions by level, and keeps those at or above its *floor*: the lowest level from which they
fit the budget. A floor of 16 thus keeps a quarter of the rows, and each of those stands for four.

The floor depends only on the counts, and never falls. So neither batches nor restarts change the sample, and a late
outcome finds out by its own hash whether its prediction was kept.

A task may put the predictions into *strata*, such as flagged cases and the rest. Each stratum but the first has a part
of the budget reserved, and gets a lower floor of its own if it is rare. A row's *priority* is its stratum and level.
"""

from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa

from monitor.core.arrays import Array, Bools, Floats, Ints
from monitor.core.times import DAY
from monitor.join.records import id_hashes, mix
from monitor.tasks.base import Task

LEVELS_PER_HALVING = 8
LEVELS = 200
"""A floor of this many levels keeps nothing."""
RESERVED_SHARE = 0.15
"""The part of the budget that is reserved for each stratum but the first."""
_SALT = np.uint64(0x726F7773)
"""Makes the levels independent of the other uses of an id's hash."""


class DaySummary(msgspec.Struct):
    """The fields of a day's record that the report needs."""

    kept: int = 0
    trimmed: bool = False  # whether rows were deleted because of `rows_disk`


class DaySample(DaySummary):
    floors: list[int] = []  # by stratum
    counts: list[int] = []  # by priority


def priorities(predictions: Array, task: Task) -> Array:
    """Returns the priority of each of the join's records: its stratum times LEVELS, plus its level."""
    uniform = ((mix(id_hashes(predictions) ^ _SALT) >> np.uint64(11)) + 1.0) / 2**53
    levels = np.minimum(-LEVELS_PER_HALVING * np.log2(uniform), LEVELS - 1).astype(np.uint16)
    strata = task.sampling_strata(predictions["served"], predictions["output"]).astype(np.uint16)
    combined: Array = strata * np.uint16(LEVELS) + levels
    return combined


def by_day(times: Ints) -> Iterator[tuple[int, Ints | slice]]:
    """Yields each day that has any of the times, with their positions in their own order."""
    days = times // DAY
    if len(days) and days.min() == days.max():
        yield int(days[0]), slice(None)
    elif len(days):
        order = np.argsort(days, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(days[order])) + 1):
            yield int(days[positions[0]]), positions


def kept_priorities(day: DaySample) -> Bools:
    """Says for each priority whether the day keeps it."""
    return (np.arange(LEVELS) >= np.array(day.floors)[:, None]).ravel()


def inverse_rates(day: DaySample) -> Floats:
    """Returns, for each priority, the number of predictions that a kept row stands for."""
    return np.repeat(2.0 ** (np.array(day.floors) / LEVELS_PER_HALVING), LEVELS)


class Sampler:
    """The counts and floors of one model's days. `changed` has the days whose records must be saved or deleted."""

    def __init__(self, days: dict[int, DaySample], budget: int, strata: int) -> None:
        self.days = days
        self.changed: set[int] = set()
        self._budget = budget
        self._strata = strata

    def count(self, times: Ints, priority: Array, sign: int = 1) -> None:
        """Counts accepted predictions, and raises the floors as far as needed. A `sign` of -1 takes them back."""
        size = self._strata * LEVELS
        for number, positions in by_day(times):
            day = self.days.get(number) or DaySample(floors=[0] * self._strata, counts=[0] * size)
            counts = np.array(day.counts) + sign * np.bincount(priority[positions], minlength=size)
            day.counts = counts.tolist()
            self._raise_floors(number, day, self._floors(counts.reshape(self._strata, LEVELS)))

    def keeps(self, times: Ints, priority: Array) -> Bools:
        kept = np.zeros(len(times), bool)
        for number, positions in by_day(times):
            if day := self.days.get(number):
                kept[positions] = kept_priorities(day)[priority[positions]]
        return kept

    def keeps_rows(self, table: pa.Table) -> Bools:
        return self.keeps(table["ts"].to_numpy(), table["priority"].to_numpy())

    def trim(self, number: int, levels: int) -> None:
        """Raises a day's floors by some levels, to save disk space."""
        day = self.days[number]
        day.trimmed = True
        self._raise_floors(number, day, np.minimum(np.array(day.floors) + levels, LEVELS))

    def remove(self, number: int) -> None:
        del self.days[number]
        self.changed.add(number)

    def _floors(self, counts: Ints) -> Ints:
        if counts.sum() <= self._budget:
            return np.zeros(self._strata, np.int64)
        at_or_above = counts[:, ::-1].cumsum(axis=1)[:, ::-1]
        reserved = int(RESERVED_SHARE * self._budget)
        common = np.count_nonzero(at_or_above.sum(axis=0) > self._budget - reserved * (self._strata - 1))
        floors: Ints = np.minimum(np.count_nonzero(at_or_above > reserved, axis=1), common)
        floors[0] = common
        return floors

    def _raise_floors(self, number: int, day: DaySample, floors: Ints) -> None:
        day.floors = np.maximum(day.floors, floors).tolist()
        day.kept = sum(sum(day.counts[at * LEVELS + floor : (at + 1) * LEVELS]) for at, floor in enumerate(day.floors))
        self.days[number] = day
        self.changed.add(number)
