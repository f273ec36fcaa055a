"""Marking each prediction with its arms. One that is left unmarked never counts, whatever the settings become."""

import numpy as np
import pyarrow as pa

from monitor.config.experiment import MAX_ARMS
from monitor.core.arrays import Array
from monitor.core.times import MIN_TIME
from monitor.experiments.state import ExperimentState
from monitor.join.dictionary import in_known_spellings
from monitor.join.records import FieldTraffic

RESERVED_ARMS = 8
ARM_BITS = 8
OUTSIDE = (1 << ARM_BITS) - 1


def assign_arms(state: ExperimentState, table: pa.Table, traffic: FieldTraffic) -> Array:
    settings, times = state.settings, table["ts"].to_numpy()
    start = MIN_TIME if settings.start is None else settings.start
    inside = (times >= start) & (times < state.counts_until)
    arms = table["version" if settings.paired else "arm"].filter(inside)
    column = in_known_spellings(arms, state.arms, traffic[f"arms {state.serial}"]).combine_chunks()
    names = column.dictionary_encode()
    texts = names.dictionary.to_pylist()
    if not settings.named_arms:
        new = [text for text in texts if text not in state.arms]
        state.arms += traffic[f"arms {state.serial}"].admit(column, new, MAX_ARMS - len(state.arms), RESERVED_ARMS)
    found = np.array([state.arms.index(text) if text in state.arms else OUTSIDE for text in texts], np.int64)
    tags = np.zeros(len(table), np.int64)
    tags[inside] = state.serial << ARM_BITS | found[names.indices.to_numpy()]
    return tags
