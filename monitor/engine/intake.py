"""A model's decoded events as records, waiting in order of arrival."""

from collections.abc import Sequence

import numpy as np

from monitor.arrays import Array, stack
from monitor.config.model import ModelSettings
from monitor.events.batch import Events
from monitor.experiments.roster import Roster
from monitor.join.binning import Binning
from monitor.join.codebook import Codebook
from monitor.join.join import JoinState
from monitor.join.records import FACT, encode_facts, encode_predictions, prediction_dtype
from monitor.metrics.changes import Changes


class Queue:
    """Taken from the front."""

    def __init__(self, parts: list[Array], dtype: np.dtype) -> None:
        records = stack(parts) if parts else np.empty(0, dtype)
        self._records = records.take(np.argsort(records["arrival"], kind="stable"))
        self.arrivals = self._records["arrival"].copy()

    def take_before(self, instant: int) -> Array:
        count = self.arrivals.searchsorted(instant)
        taken, self._records, self.arrivals = self._records[:count], self._records[count:], self.arrivals[count:]
        return taken


def encode(
    events: Sequence[Events],
    settings: ModelSettings,
    codebook: Codebook,
    binning: Binning,
    roster: Roster,
    join: JoinState,
    clock: int,
) -> tuple[Queue, Queue, list[Changes]]:
    """The predictions, the facts, and the counts of earlier features whose bins these events let be fitted."""
    predictions, facts = [], []
    sampled: list[Changes] = []
    for part in events:
        if part.predictions:
            predictions.append(encode_predictions(part.predictions, settings, codebook, clock))
            binning.assign(part.predictions, predictions[-1], sampled)
            roster.assign(part.predictions, predictions[-1])
        if part.facts:
            facts.append(encode_facts(part.facts, join.facts_read))
            join.facts_read += len(part.facts)
        for kind, count in part.irregular.items():
            join.count_irregular(kind, count)
    return Queue(predictions, prediction_dtype(settings, codebook)), Queue(facts, FACT), sampled
