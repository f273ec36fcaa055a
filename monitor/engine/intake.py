"""A model's decoded events as records, and the order in which those are joined."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from monitor.aggregates.deltas import CellDeltas
from monitor.baseline.period import STAGES
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, run_starts, stack
from monitor.core.times import floor
from monitor.experiments.assignment import mark
from monitor.experiments.state import ExperimentSetState
from monitor.ingest.batch import Events
from monitor.join.binning import Binning, sample_dtype
from monitor.join.codebook import Codebook
from monitor.join.records import OUTCOME_FIELD, FieldTraffic, encode_facts, encode_predictions, prediction_dtype
from monitor.store.database import Database
from monitor.store.journal import Journal

NUMBER_BATCH_SIZE = 500_000
"""Bounds the memory of one join, whose work grows with events times classes and features."""


@dataclass(frozen=True)
class Encoded:
    """In the order of reading."""

    predictions: Array
    facts: Array
    sampled: list[CellDeltas] = field(
        default_factory=list
    )  # of earlier features, whose bins these events let be fitted
    irregular: Counter[str] = field(default_factory=Counter)


class Encoder:
    def __init__(
        self,
        name: str,
        settings: ModelSettings,
        codebook: Codebook,
        database: Database,
        roster: ExperimentSetState,
    ) -> None:
        self._settings, self._codebook, self._roster = settings, codebook, roster
        sample = Journal(database, name, "sample", sample_dtype(codebook))
        self.binning = Binning(settings, codebook, sample, settings.timing.baseline // STAGES)

    def encode(self, events: Sequence[Events], traffic: FieldTraffic, clock: int) -> Encoded:
        """`traffic` must include these events."""
        predictions, facts = (
            [np.empty(0, prediction_dtype(self._settings, self._codebook))],
            [np.empty(0, OUTCOME_FIELD)],
        )
        sampled, irregular = list[CellDeltas](), Counter[str]()
        for part in events:
            if part.predictions:
                predictions.append(encode_predictions(part.predictions, self._settings, self._codebook, traffic, clock))
                self.binning.assign(part.predictions, predictions[-1], traffic, sampled)
                mark(self._roster, part.predictions, predictions[-1], traffic)
            if part.facts:
                facts.append(encode_facts(part.facts))
            irregular += part.irregular
        return Encoded(stack(predictions), stack(facts), sampled, irregular)


class Queue:
    """In order of arrival, and taken from the front."""

    def __init__(self, records: Array) -> None:
        self._records = records.take(np.argsort(records["arrival"], kind="stable"))
        self.arrivals = self._records["arrival"].copy()

    def take_before(self, instant: int) -> Array:
        count = self.arrivals.searchsorted(instant)
        taken, self._records, self.arrivals = self._records[:count], self._records[count:], self.arrivals[count:]
        return taken


def time_slices(
    predictions: Queue, facts: Queue, end: int, settings: ModelSettings
) -> Iterator[tuple[int, Array, Array]]:
    """Each with its start. The clock moves between them, so that what has expired does not depend on a batch's size."""
    length = max(settings.timing.bucket, (settings.labels.wait + settings.labels.grace) // 8)
    while (first := min([end, *predictions.arrivals[:1].tolist(), *facts.arrivals[:1].tolist()])) < end:
        stop = min(end, floor(first, length) + length)
        yield floor(first, length), predictions.take_before(stop), facts.take_before(stop)


def portion_size(dtype: np.dtype) -> int:
    return NUMBER_BATCH_SIZE // int(dtype["output"].shape[0] + dtype["bins"].shape[0])


def chunks(predictions: Array, facts: Array, size: int) -> Iterator[tuple[bool, Array]]:
    """Each with whether it is of predictions. An event's facts stay together."""
    yield from ((True, predictions[at : at + size]) for at in range(0, len(predictions), size))
    if len(facts):
        starts = np.flatnonzero(facts["first"])
        yield from ((False, part) for part in np.split(facts, starts[run_starts(starts // size)][1:]))
