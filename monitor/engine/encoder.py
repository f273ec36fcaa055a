"""Encodes a model's decoded events as the fixed-size records that the join stores.

This is the stage between decoding and the join. It replaces versions and segment values with their codes, gives each
feature its bin, and marks each prediction with its experiment arms. In a cluster, the forwarders run it.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from monitor.aggregates.deltas import CellDeltas
from monitor.config.sections import BASELINE_STAGES
from monitor.core.arrays import stack
from monitor.experiments.assignment import assign_arms
from monitor.experiments.state import ExperimentSetState
from monitor.ingest.batch import Events
from monitor.join.binning import Binning
from monitor.join.codebook import Codebook
from monitor.join.dictionary import TrafficCounts
from monitor.join.records import (
    OUTCOME_FIELD,
    EncodedEvents,
    FieldTraffic,
    count_traffic,
    encode_outcome_fields,
    encode_predictions,
    prediction_dtype,
)
from monitor.rows.capture import prediction_details
from monitor.store.database import Database
from monitor.store.journal import Journal


class Encoder:
    """Encodes one model's events, and adds the new values that it meets to the model's codebook.

    `traffic` counts the predictions of each version and segment value. The counts decide which values get metrics of
    their own, instead of `__other__`. A caller that replaces its encoder passes the same `traffic` to the new one.
    """

    def __init__(
        self,
        model: str,
        codebook: Codebook,
        database: Database,
        experiments: ExperimentSetState,
        traffic: FieldTraffic | None = None,
    ) -> None:
        self.traffic = FieldTraffic(TrafficCounts) if traffic is None else traffic
        self.codebook = codebook
        self.experiments = experiments
        sampling_period = codebook.settings.timing.baseline // BASELINE_STAGES
        self.binning = Binning(codebook, partial(Journal, database, model), sampling_period)

    def count_traffic(self, events: Sequence[Events]) -> None:
        """Counts a batch's versions and segment values. Call this once for a batch, however often it is encoded."""
        count_traffic(events, self.codebook.settings, self.traffic)

    def encode(self, events: Sequence[Events], clock: int) -> EncodedEvents:
        """Encodes a batch that has been passed to `count_traffic`. `clock` is the model's confirmed clock."""
        codebook, settings, traffic = self.codebook, self.codebook.settings, self.traffic
        predictions = [np.empty(0, prediction_dtype(settings, codebook))]
        outcome_fields = [np.empty(0, OUTCOME_FIELD)]
        sampled_cells, data_warnings, details = list[CellDeltas](), Counter[str](), []
        for part in events:
            if part.predictions:
                records = encode_predictions(part.predictions, settings, codebook, traffic, clock)
                sampled_cells += self.binning.assign_live(part.predictions, records, traffic)
                data_warnings += self.binning.data_warnings(records)
                for experiment in self.experiments.counting:
                    records["arms"][:, experiment.slot] = assign_arms(experiment, part.predictions, traffic)
                predictions.append(records)
                if settings.rows.per_day:
                    details.append(prediction_details(part.predictions, records, codebook))
            if part.outcome_fields:
                outcome_fields.append(encode_outcome_fields(part.outcome_fields))
            data_warnings += part.data_warnings
        all_details = pa.concat_tables(details) if details else None
        return EncodedEvents(stack(predictions), stack(outcome_fields), sampled_cells, data_warnings, all_details)
