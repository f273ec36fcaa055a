"""What predictions and their facts add to the buckets.

It depends on nothing but the records, so an event applies contribution(after) - contribution(before), and early,
corrected and retracted outcomes need no cases of their own.
"""

from dataclasses import dataclass

import numpy as np

from monitor.arrays import Array, Bools, Floats, Ints, expand, largest, lasts, totals
from monitor.config.model import ModelSettings
from monitor.events.batch import ITEM_SLOTS, LABEL, RETRACT, value_slot
from monitor.join.codebook import Codebook, Epoch
from monitor.metrics import classifiers, delays, ranking, regression, values
from monitor.metrics.cells import ASSUMED, Stat
from monitor.metrics.changes import Changes, Tally
from monitor.times import DAWN, HOUR

BACKFILL_AFTER = HOUR
"""A prediction that arrives this long after its time is history being sent."""


@dataclass(frozen=True)
class Entries:
    """Records, each with the entry of its id."""

    entry: Ints
    records: Array

    def where(self, chosen: Bools) -> "Entries":
        return self if chosen.all() else Entries(self.entry[chosen], self.records.compress(chosen))


@dataclass(frozen=True)
class _Standing:
    """The facts that count for each of some predictions, in order of (prediction, time, reading)."""

    predictions: Array
    where: Tally
    owner: Ints
    facts: Array

    def having(self, chosen: Bools) -> Bools:
        return np.bincount(self.owner[chosen], minlength=len(self.predictions)) > 0

    def newest(self, chosen: Bools) -> Ints:
        """The position of each prediction's newest chosen fact."""
        at = np.flatnonzero(chosen)
        return at[lasts(self.owner[at])]


class Contribution:
    def __init__(self, settings: ModelSettings, codebook: Codebook) -> None:
        self._task = settings.task
        self._negative_if_absent = settings.labels.absent == "negative"
        self._assumes = self._negative_if_absent or any(value.zero_if_absent for value in codebook.values)
        self._bucket = settings.timing.bucket
        self._codebook = codebook

    def of_predictions(self, predictions: Array, rows: list[Changes]) -> None:
        """The part that no outcome changes."""
        where = self._tally(predictions, rows, 1)
        where.add(Stat.PREDICTIONS, 0)
        where.add_by_bin(Stat.FEATURE, 0)
        if self._task in ("binary", "multiclass"):
            classifiers.tally_outputs(where, predictions["output"], predictions["served"].astype(np.int64))

    def of_outcomes(self, predictions: Entries, facts: Entries, rows: list[Changes], sign: int) -> None:
        if not len(predictions.entry) or not (len(facts.entry) or self._assumes):
            return
        order = np.lexsort((facts.records["seq"], facts.records["ts"], facts.entry))
        facts = Entries(facts.entry[order], facts.records.take(order))
        for code in np.unique(predictions.records["epoch"]).tolist():
            epoch = self._codebook.epochs[code]
            chosen = predictions.where(predictions.records["epoch"] == code)
            where = self._tally(chosen.records, rows, sign)
            standing = _Standing(chosen.records, where, *_that_count(chosen, facts, epoch.wait))
            if self._task == "ranking":
                self._of_judgements(standing, epoch)
            elif self._task:
                self._of_labels(standing)
            self._of_values(standing, epoch)

    def _tally(self, predictions: Array, rows: list[Changes], sign: int) -> Tally:
        starts = predictions["ts"] // self._bucket * self._bucket
        versions, segments = predictions["version"].astype(np.int64), predictions["segments"].astype(np.int64)
        return Tally(starts, versions, segments, predictions["bins"], rows, sign)

    def _of_labels(self, standing: _Standing) -> None:
        labels = standing.facts["slot"] == LABEL
        at = standing.newest(labels)
        label = standing.facts["value"][at]
        self._of_labelled(standing, standing.owner[at], label)
        self._of_delays(standing, at, 0 if self._task == "regression" else label.astype(np.int64))
        if self._negative_if_absent:
            absent = np.flatnonzero(~standing.having(labels))
            self._of_labelled(standing, absent, np.zeros(len(absent)), ASSUMED)

    def _of_labelled(self, standing: _Standing, which: Ints, label: Floats, flag: int = 0) -> None:
        if not len(which):
            return
        where, output = standing.where.of(which, flag), standing.predictions["output"][which]
        served = standing.predictions["served"][which].astype(np.int64)
        if self._task == "binary":
            classifiers.tally_binary(where, output[:, 0], served, label.astype(np.int64))
        elif self._task == "multiclass":
            classifiers.tally_multiclass(where, output, served, label.astype(np.int64))
        else:
            regression.tally(where, output[:, 0], label)

    def _of_judgements(self, standing: _Standing, epoch: Epoch) -> None:
        slot, served = standing.facts["slot"], standing.predictions["output"]
        is_item = slot >= ITEM_SLOTS
        judging = is_item | (slot == LABEL)
        judged = standing.having(judging)
        at = np.flatnonzero(is_item)
        at = at[np.lexsort((slot[at], standing.owner[at]))]
        at = at[lasts(standing.owner[at], slot[at])]
        owner = (np.cumsum(judged) - 1)[standing.owner[at]]
        groups = [(judged, 0, slice(None))] + [(~judged, ASSUMED, slice(0))] * self._negative_if_absent
        for lists, flag, used in groups:
            where = standing.where.of(lists, flag)
            where.add(Stat.LABELLED, 0)
            grade = standing.facts["value"][at[used]]
            ranking.tally(where, served[lists], owner[used], slot[at[used]], grade, epoch.cutoffs)
        self._of_delays(standing, standing.newest(judging), 0)

    def _of_values(self, standing: _Standing, epoch: Epoch) -> None:
        any_value = np.zeros(len(standing.predictions), bool)
        for code in epoch.values:
            value = self._codebook.values[code]
            mine = standing.facts["slot"] == value_slot(value.name)
            at, given = standing.newest(mine), standing.having(mine)
            amount = standing.facts["value"]
            amount = totals(standing.owner[mine], amount[mine], len(given))[given] if value.summed else amount[at]
            values.tally(standing.where.of(given), code, amount)
            if value.zero_if_absent:
                values.tally(standing.where.of(~given, ASSUMED), code, np.zeros(np.count_nonzero(~given)))
            self._of_delays(standing, at, delays.FIRST_VALUE_STREAM + code)
            any_value |= given
        if not self._task:
            standing.where.of(any_value).add(Stat.LABELLED, 0)

    def _of_delays(self, standing: _Standing, at: Ints, stream: Ints | int) -> None:
        if not len(at):
            return
        which, arrival = standing.owner[at], standing.facts["arrival"][at]
        ts, where = standing.predictions["ts"][which], standing.where.of(which)
        timed = standing.predictions["arrival"][which] - ts <= max(BACKFILL_AFTER, self._bucket)
        delays.tally(where, stream, arrival - ts, timed)
        if self._negative_if_absent:
            delays.tally(where, delays.DELIVERY_STREAM, arrival - standing.facts["ts"][at], timed)


def _that_count(predictions: Entries, facts: Entries, wait: int) -> tuple[Ints, Array]:
    """Pairs each prediction with the facts of its id that are in time and were not retracted. `facts` is sorted."""
    entry = predictions.entry
    owner, at = expand(facts.entry.searchsorted(entry), facts.entry.searchsorted(entry, side="right"))
    in_time = facts.records["ts"][at] <= predictions.records["ts"][owner] + wait
    retracts = in_time & (facts.records["slot"][at] == RETRACT)
    counts = in_time & (at > largest(owner[retracts], at[retracts], len(entry), DAWN)[owner])
    return owner[counts], facts.records.take(at[counts])
