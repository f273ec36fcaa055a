"""Tests the join's deltas: what they hold, and that they survive the way from a shard to the evaluator."""

from collections import Counter
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from monitor.aggregates.deltas import combine
from monitor.config.model import ModelSettings
from monitor.core.times import HOUR, MAX_TIME, MIN_TIME, MINUTE
from monitor.engine.encoder import Encoder
from monitor.experiments.state import ExperimentSetState
from monitor.ingest.decoder import Decoder
from monitor.join.codebook import Codebook
from monitor.join.delta import OutcomesChanged, merge_deltas
from monitor.join.joiner import Joiner
from monitor.join.queues import DeltaQueue, EventQueue
from monitor.join.records import prediction_dtype
from monitor.runtime.cluster.messages import PackedDelta
from monitor.store.database import Database
from monitor.store.state import StateStore
from tests.driver import START, records

SETTINGS = ModelSettings.model_validate({"task": "binary", "labels": {"wait": "1h", "grace": "6h"}})
PREDICTIONS = [{"id": number, "ts": START, "score": 0.9} for number in (1, 2, 2)]
OUTCOMES = [{"id": 1, "ts": START + MINUTE, "label": 1}, {"id": 2, "ts": START + 2 * HOUR, "label": 1}]


@pytest.fixture
def stage(tmp_path):
    """`stage.join(predictions, outcomes)` returns one delta. The outcomes arrive two hours after the predictions."""
    with Database(tmp_path) as database:
        store, decoder = StateStore(database, "m"), Decoder({"m": SETTINGS})
        codebook = Codebook("m", SETTINGS, store, 0)
        encoder = Encoder("m", codebook, database, ExperimentSetState())
        joiner = Joiner("m", codebook, database, store, MIN_TIME)

        def join(predictions=(), outcomes=()):
            batch = decoder.decode(records("prediction", predictions, START))
            batch.extend(decoder.decode(records("outcome", outcomes, START + 2 * HOUR)))
            encoded = encoder.encode([events for _, events in batch.events], START)
            return merge_deltas(EventQueue(encoded, joiner, MAX_TIME).deltas_before(MAX_TIME))

        yield SimpleNamespace(join=join, joiner=joiner, dtype=prediction_dtype(SETTINGS, codebook))


def cells_of(*deltas):
    summed = combine([cells for delta in deltas for cells in delta.cells])
    return summed.starts.tolist(), summed.keys.tolist(), summed.sums.tolist()


def test_a_delta_counts_each_event_once(stage):
    delta = stage.join(PREDICTIONS, OUTCOMES)
    assert delta.statuses == {"accepted": 3, "duplicate": 1, "late": 1}
    assert (delta.predictions_read, len(delta.predictions), len(delta.outcomes), delta.late_outcomes) == (3, 2, 2, 1)
    assert (delta.start <= START, delta.last_arrival) == (True, START + 2 * HOUR)


def test_a_correction_has_the_rows_before_and_after(stage):
    stage.join(PREDICTIONS, OUTCOMES)
    [change] = stage.join(outcomes=[{"id": 1, "ts": START + 2 * MINUTE, "label": 0}]).row_changes
    assert (type(change), len(change.predictions)) == (OutcomesChanged, 1)
    assert (change.before.records["value"].tolist(), change.after.records["value"].tolist()) == ([1], [1, 0])


def test_duplicates_change_no_cell(stage):
    stage.join(PREDICTIONS, OUTCOMES)
    delta = stage.join(PREDICTIONS, OUTCOMES)
    assert (+Counter(delta.statuses), cells_of(delta)[1]) == ({"duplicate": 5}, [])


def test_the_evaluator_gets_a_shards_delta_whole_and_in_order_of_arrival(stage):
    sent = stage.join(PREDICTIONS, OUTCOMES)
    body = msgspec.msgpack.encode(PackedDelta.pack(sent, stage.joiner.stats))
    queue = DeltaQueue(msgspec.msgpack.decode(body, type=PackedDelta).unpack(stage.dtype), SETTINGS)
    early, late = (merge_deltas(queue.deltas_before(end)) for end in (START + HOUR, MAX_TIME))

    assert [(len(part.predictions), len(part.outcomes)) for part in (early, late)] == [(2, 0), (0, 2)]
    received = merge_deltas([early, late])
    assert (received.statuses, received.late_outcomes) == (sent.statuses, sent.late_outcomes)
    assert cells_of(received) == cells_of(sent)
    for ours, theirs in zip(received.row_changes, sent.row_changes, strict=True):
        assert type(ours) is type(theirs)
        for part, original in zip(ours, theirs, strict=True):
            assert np.array_equal(part.key_index, original.key_index)
            assert part.records.tobytes() == original.records.tobytes()
