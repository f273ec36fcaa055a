"""Tests `each`, `$message.` paths and `columns`, by which one message gives several events."""

import json
import random

import numpy as np
import pytest
from pydantic import ValidationError

from monitor.config.model import ModelSettings
from monitor.engine.counts import Counts
from monitor.ingest.batch import Records, Share
from monitor.ingest.calls import MAX_ROWS
from monitor.ingest.decoder import Decoder
from monitor.ingest.kafka.connection import SourceCheckpoint
from monitor.runtime.daemon.first_reads import FirstReads
from monitor.store.database import Database
from monitor.store.state import StateStore
from tests.driver import START, records
from tests.unit.ingest.fuzzing import ODD

ROWS = {"each": "rows"}


def model(predictions=ROWS, **more):
    return ModelSettings.model_validate({"task": "binary", "predictions": predictions} | more)


def decode(messages, models=None, kind="prediction", live=True):
    payloads = [json.dumps(message).encode() for message in messages]
    arrivals = np.full(len(payloads), START) if live else None
    models = models if isinstance(models, dict) else {"m": models or model()}
    return Decoder(models).decode(Records(kind, payloads, np.arange(len(payloads)), "message {}".format, arrivals))


def column(batch, name, of="m"):
    return [
        value
        for own, events in batch.events
        if own == of
        for value in (events.predictions or {name: None})[name].to_pylist()
    ]


def causes(batch):
    return [(reject.origin, reject.reason, reject.detail) for reject in batch.rejects]


def test_each_element_has_its_own_status():
    rows = [{"id": "a", "score": 0.1}, {"id": "b", "score": 7}, {"id": "c", "score": 0.3, "test": True}, {"score": 1}]
    settings = model(ROWS | {"where": {"test": ["__missing__"]}})
    batch = decode([{"rows": rows}, {"rows": []}, {"rows": None}, {"row": rows}, {"rows": 5}], settings)
    assert (column(batch, "id"), batch.skipped, batch.count) == (["a"], 3, 8)
    assert [(reject.reason, reject.detail[:8], reject.event) for reject in batch.rejects[:2]] == [
        ("bad_score", "rows[1]:", '{"id": "b", "score": 7}'),
        ("missing_id", "rows[3]:", '{"score": 1}'),
    ]
    assert causes(batch)[2:] == [
        ("message 3", "bad_envelope", "`each` needs a list at rows, which is missing"),
        ("message 4", "bad_envelope", "`each` needs a list at rows, which is 5"),
    ]


@pytest.mark.parametrize(
    ("fields", "ids"),
    [
        ({}, ["c:0", "own", "d"]),
        ({"id": "$message.id"}, ["c:0", "c:1", "d"]),
        ({"id": ["$message.id", "$message.day"]}, ["c\x1f1:0", "c\x1f1:1", "d\x1f2"]),
        ({"id": ["$message.id", "sku"]}, ["c\x1fx", "c\x1fy", "d\x1fx"]),
        ({"id": "sku"}, ["x", "y", "x"]),
    ],
)
def test_only_an_id_of_the_whole_call_is_numbered(fields, ids):
    first = {"id": "c", "day": 1, "rows": [{"sku": "x", "score": 0}, {"id": "own", "sku": "y", "score": 0}]}
    second = {"id": "d", "day": 2, "rows": [{"sku": "x", "score": 0}]}
    assert column(decode([first, second], model(fields=fields)), "id") == ids


def test_an_element_takes_the_time_and_version_that_it_lacks_from_its_message():
    rows = [{"score": 0}, {"score": 0, "ts": 1_700_000_009, "version": "own"}]
    message = {"id": "c", "ts": 1_700_000_000, "version": "v2", "rows": rows}
    batch = decode([message])
    assert (column(batch, "ts"), column(batch, "version")) == ([1_700_000_000e6, 1_700_000_009e6], ["v2", "own"])
    assert column(decode([message], model(fields={"version": None})), "version") == ["default"] * 2


def test_scalars_and_lists_are_read_by_columns_or_as_the_element():
    lists = decode(
        [{"id": "c", "rows": [[0.25, 3], [0.5], [0.75, 4]]}],
        model(ROWS | {"columns": ["score", "age"]}, features={"age": "numeric"}),
    )
    assert (column(lists, "id"), column(lists, "feature_0")) == (["c:0", "c:2"], [3, 4])
    assert causes(lists) == [("message 0", "bad_row", "rows[1]: it has 1 value, and `columns` names 2")]
    for rows, settings in [
        ([0.25, 0.75], model(ROWS | {"columns": "score"})),
        ([0.25, 0.75], model(fields={"score": "$element"})),
        ("[[0.75, 0.25], [0.25, 0.75]]", model(fields={"score": "$element[1]"})),
    ]:
        assert column(decode([{"id": "c", "rows": rows}], settings), "output") == [[0.25], [0.75]]


def test_envelopes_are_unwrapped_first():
    rows = [{"score": 0.1}, {"score": 0.2}]
    event = {"specversion": "1.0", "id": "e", "time": "2025-01-01T00:00:00Z", "type": "t", "data": {"rows": rows}}
    batch = decode([event], model(ROWS | {"format": "cloudevents"}, fields={"version": "$envelope.type"}))
    assert (column(batch, "id"), column(batch, "version")) == (["e:0", "e:1"], ["t", "t"])
    assert column(batch, "ts") == [1_735_689_600e6] * 2
    change = {"op": "c", "after": {"id": 7, "rows": json.dumps(rows)}}
    batch = decode([change, {"op": "t"}], model(ROWS | {"format": "debezium"}))
    assert (column(batch, "id"), batch.skipped) == (["7:0", "7:1"], 1)


def test_models_that_share_a_source_count_an_unwanted_row_once():
    def rows(*kinds):
        return [{"kind": kind, "score": 0.5} for kind in kinds]

    models = {name: model(ROWS | {"where": {"kind": name}}) for name in "ab"} | {"c": model({"each": "others"})}
    messages = [{"id": 1, "rows": rows(*"axbx"), "others": rows("y")}, {"id": 2, "others": rows(*"yy")}]
    batch = decode([*messages, {"id": 3, "rows": rows(*"xx")}], models)
    assert [column(batch, "id", name) for name in "abc"] == [["1:0"], ["1:2"], ["1", "2:0", "2:1"]]
    assert (batch.skipped, batch.rejects) == (4, [])


def test_a_filter_on_the_message_decides_whose_a_bad_message_is():
    models = {name: model(ROWS | {"columns": "score", "where": {"$message.to": name}}) for name in "ab"}
    batch = decode([{"to": "a"}, {"to": "nobody"}, {"to": "a", "id": 1, "rows": [[1, 2], 0.5]}], models)
    assert [(reject.model, reject.reason) for reject in batch.rejects] == [("a", "bad_envelope"), ("a", "bad_row")]
    assert (batch.skipped, batch.count) == (1, 4)


def test_a_list_in_text_that_is_no_valid_json_is_a_bad_envelope():
    batch = decode([{"id": 1, "rows": text} for text in ('[{"id": "\\ud800", "score": 0}]', "[{", "[" * 100_000)])
    assert [reject.reason for reject in batch.rejects] == ["bad_envelope"] * 3


def test_rows_of_a_file_that_have_no_id_stay_apart():
    batch = decode([{"rows": [{"score": 0.5, "label": 1}] * 3}] * 2, live=False)
    assert len(set(column(batch, "id_lo"))) == 6


def test_a_message_past_a_limit_is_one_reject():
    settings = model(ROWS | {"columns": "score"}, segments=["s"], fields={"s": "$message.s"})
    many, wide = {"id": 1, "rows": [0] * (MAX_ROWS + 1)}, {"id": 2, "s": "x" * 20_000, "rows": [0] * 1000}
    long_id, unread = {"id": "x" * 9000, "rows": [0] * 2000}, {"id": 3, "note": "x" * 20_000, "rows": [0] * 1000}
    batch = decode([many, wide, long_id, unread], settings)
    assert [reject.reason for reject in batch.rejects] == ["too_large"] * 3
    assert batch.count == 1003


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"columns": ["a"]}, "needs `each`"),
        (ROWS | {"columns": ["a", "a"]}, "twice"),
        (ROWS | {"columns": ["$key"]}, "cannot start"),
        ({"each": "$message.rows"}, "starts at the message"),
        (ROWS | {"format": "kserve"}, "remove `each`"),
        ({"each": True}, "or false"),
        ({"each": "[*]"}, "is an object"),
    ],
)
def test_settings_that_cannot_work_are_refused(source, words):
    with pytest.raises(ValidationError, match=words):
        model(source)


def test_a_model_that_catches_up_recounts_just_the_rows_that_nobody_had_taken(tmp_path):
    kinds = {"old": ["a"], "new": ["a", "b"], "newer": ["b", "c"]}
    models = {name: model(ROWS | {"where": {"kind": own}}) for name, own in kinds.items()}
    calls = [
        {"id": at, "rows": [{"kind": kind, "score": 0} for kind in own]} for at, own in enumerate(["abbcx", "aac"])
    ]
    topic, recounted = records("prediction", calls, START), []
    with Database(tmp_path) as database:
        reads = FirstReads(database, StateStore(database), SourceCheckpoint(), Counts())
        reads.note_unclaimed("t", first := Decoder({"old": models["old"]}).decode(topic))
        for count, name in [(2, "new"), (3, "newer")]:
            reads.save(START)
            reads = FirstReads(database, StateStore(database), SourceCheckpoint(), Counts())
            again = Decoder(dict([*models.items()][:count])).decode(topic, share=Share({name}, is_reread=True))
            recounted.append((again.count, dict(reads.recount("t", again))))
    assert first.skipped == 5
    assert recounted == [(5, {("new", "skipped"): 2}), (4, {("newer", "skipped"): 2})]


@pytest.mark.parametrize("seed", range(12))
def test_odd_messages_are_each_counted_and_never_raise(seed):
    # Half a surrogate pair makes its whole message invalid JSON.
    rng, values = random.Random(seed), [value for value in ODD if "\\ud800" not in ascii(value)]
    keys = ["id", "ts", "score", "model", "unit", "kind", "s", "$row", "$problem", "$message", "$defaults", "$element"]

    def odd(usual):
        return usual | {rng.choice(keys): rng.choice(values)} if rng.random() < 0.5 else usual

    def element():
        return rng.choice([odd({"score": 0.5, "kind": "a"}), odd({"score": 0.5}), [0.5, "a"], rng.choice(values)])

    calls = [odd({"id": at, "s": "x", "rows": [element() for _ in range(rng.randrange(5))]}) for at in range(150)]
    source = ROWS | rng.choice([{}, {"columns": ["score", "kind"]}]) | rng.choice([{}, {"where": {"kind": "a"}}])
    fields = rng.choice([{}, {"id": "$message.id", "s": "$message.s[0]"}, {"score": "$element[0]"}])
    settings = model(source, fields=fields, segments=["s"])
    batch = Decoder({"m": settings}).decode(Records("prediction", calls, np.arange(150), str, np.full(150, START)))
    assert batch.count == sum(len(call["rows"]) or 1 for call in calls)
    assert "undecodable" not in {reject.reason for reject in batch.rejects}
