"""Tests how one call in KServe's log becomes rows. The pairing of its halves is tested apart."""

import json
import random
import re
import struct
from datetime import UTC, datetime

import numpy as np
import pytest
from pydantic import ValidationError

from monitor.config.model import ModelSettings
from monitor.core.times import from_datetime
from monitor.ingest.batch import Records, Unreadable
from monitor.ingest.calls import MAX_ROWS
from monitor.ingest.decoder import Decoder
from monitor.ingest.kserve.adapter import REQUEST, Half, half_of
from monitor.ingest.kserve.events import as_message
from tests.unit.ingest.kserve_logger import RECORDED, as_bytes, headers, record, recorded, structured, tensor

FEATURES = {"amount": "numeric", "age": "numeric"}
COLUMNS = {"columns": ["amount", "age"]}
MICROSECONDS = from_datetime(datetime(2026, 3, 4, 14, 5, 9, 123456, UTC))
UUID, OTHER_UUID = "0b6c1f52-5d0e-4c55-9a41-7e2d3c8f9a10", "5f5e4ec3-f837-4f46-99fc-21f79d0fbcda"
ONE_SCORE = {"predictions": [0.5]}


def binary_mode(half, body, content_type="application/json", **own):
    return as_message(as_bytes(body)) | {"$headers": headers(half, content_type, "ce_", **own)}


def call(request, response, content_type="application/json", wrap=record, **own):
    joined = {} if request is None else {REQUEST: wrap("request", request, content_type, **own)}
    return wrap("response", response, content_type, **own) | joined


def model(source=None, **more):
    given = {"task": "binary", "features": FEATURES, "predictions": {"format": "kserve"} | (source or {})}
    return ModelSettings.model_validate(given | more)


def decode(messages, models=None, **more):
    models = models if isinstance(models, dict) else {"m": models or model()}
    return Decoder(models).decode(Records("prediction", messages, np.arange(len(messages)), str, **more))


def column(batch, name, of="m"):
    tables = [events.predictions for own, events in batch.events if own == of and events.predictions]
    return [value for table in tables for value in table[name].to_pylist()]


@pytest.mark.parametrize("wrap", [binary_mode, structured, record])
@pytest.mark.parametrize("name", [name for name in RECORDED if not name.startswith("GET")])
def test_a_call_to_kserves_own_server_gives_the_rows_of_plain_events(name, wrap):
    more = {"classes": ["ok", "fraud"]} | ({"fields": {"score": "outputs.risk"}} if "frame" in name else {})
    batch = decode([call(*recorded(name), wrap)], model(COLUMNS, **more))
    plain = [
        {"id": f"order-17:{row}", "ts": MICROSECONDS, "amount": amount, "age": age}
        | ({"prediction": int(amount >= 50)} if "class" in name or "word" in name else {"score": amount / 100})
        for row, (amount, age) in enumerate([(12.5, 3), (80, 41), (50, 7)])
    ]
    expected = decode(plain, model({"format": "plain"}, classes=["ok", "fraud"]))
    assert (batch.rejects, batch.count) == ([], 3)
    for each in set(expected.events[0][1].predictions.column_names) - {"position"}:
        np.testing.assert_equal(column(batch, each), column(expected, each), each)


@pytest.mark.parametrize("wrap", [binary_mode, structured, record])
@pytest.mark.parametrize("content_type", [None, "application/json"])
def test_both_halves_of_a_metadata_call_are_skipped(wrap, content_type):
    bodies = [recorded(name)[1] for name in RECORDED if name.startswith("GET")]
    bodies += [] if content_type else [b"# HELP requests_total"]
    messages = [wrap("request", b"", content_type), *(wrap("response", body, content_type) for body in bodies)]
    assert [*map(half_of, messages)] == [None] * len(messages)
    assert decode(messages).skipped == len(messages)


def test_halves_share_a_key_only_within_one_call_of_one_component():
    request, response = half_of(binary_mode("request", {"instances": [1]})), half_of(record("response", ONE_SCORE))
    assert (request, response) == (Half(response.key, True, MICROSECONDS), Half(request.key, False, MICROSECONDS))
    for name in ("id", "component", "namespace", "inferenceservicename"):
        assert half_of(record("response", ONE_SCORE, **{name: "other"})).key != request.key
    older = {key[0].upper() + key[1:]: value for key, value in record("response", ONE_SCORE).items()}
    assert half_of(older) == response
    assert isinstance(half_of({"id": "a", "score": 1}), Unreadable)


def test_a_body_on_kafka_need_not_be_json():
    payloads = [recorded("binary score")[1], b"", b"\xff"]
    given = [headers(half, prefix="ce_") for half in ("response", "request")] + [{}]
    batch = decode(payloads, topic="predictions", envelope=lambda index: (None, given[index]))
    assert (column(batch, "output"), batch.skipped) == ([[0.125], [0.8], [0.5]], 1)
    assert [reject.reason for reject in batch.rejects] == ["invalid_json"]


@pytest.mark.parametrize(
    ("datatype", "data", "value"),
    [("INT8", b"\n", 10), ("UINT16", b"}}", 0x7D7D), ("BF16", b"\xc0\x3f", 1.5), ("INT32", struct.pack("<i", -7), -7)],
)
def test_binary_data_may_look_like_the_end_of_the_json(datatype, data, value):
    output = {"name": "é}", "shape": [1], "datatype": datatype, "parameters": {"binary_data_size": len(data)}}
    body = json.dumps({"outputs": [output]}, ensure_ascii=False).encode() + data
    assert column(decode([binary_mode("response", body)], model(task="regression")), "output") == [[value]]


THREE = {"task": "multiclass", "classes": ["a", "b", "c"]}


@pytest.mark.parametrize(
    ("settings", "answers", "plain"),
    [
        ({}, [[0.25], [1.0]], [{"score": 0.25}, {"score": 1}]),
        ({}, [0.25, 1, 0], [{"score": 0.25}, {"score": 1}, {"score": 0}]),
        ({}, [True, False], [{"prediction": 1}, {"prediction": 0}]),
        ({}, [{"1": 0.75, "0": 0.25}], [{"score": 0.75}]),
        ({}, [{"label": 0, "probabilities": [0.75, 0.25]}], [{"score": 0.25}]),
        ({}, [{"score": 0.25, "prediction": 1, "id": "no"}], [{"score": 0.25, "prediction": 1}]),
        ({"scores": [0, 1000]}, [700, 1], [{"score": 700}, {"score": 1}]),
        ({"fields": {"score": "output[0]"}}, [[0.75, 0.25]], [{"score": 0.75}]),
        ({"fields": {"score": "outputs.a.b"}}, [{"a.b": 0.75}], [{"score": 0.75}]),
        (THREE, [[0.25, 0.25, 0.5]], [{"probabilities": [0.25, 0.25, 0.5]}]),
        (THREE, [{"c": 0.5, "a": 0.125, "b": 0.375}], [{"probabilities": [0.125, 0.375, 0.5]}]),
        (THREE, ["b", ["c"]], [{"prediction": "b"}, {"prediction": "c"}]),
        ({"task": "regression"}, [3, [4.5], {"eta": 6}], [{"prediction": each} for each in (3, 4.5, 6)]),
        ({"task": "regression", "quantiles": [0.1, 0.5, 0.9]}, [[1, 2, 4]], [{"quantiles": [1, 2, 4]}]),
        ({"task": "ranking"}, [["x", "y"], ["z"]], [{"items": ["x", "y"]}, {"items": ["z"]}]),
        ({"task": None}, [0.5, "some text"], [{"score": 0.5}, {}]),
    ],
)
def test_the_task_says_what_an_answer_is(settings, answers, plain):
    batch = decode([call(None, {"predictions": answers})], model(**settings))
    expected = decode([{"id": "a"} | each for each in plain], model({"format": "plain"}, **settings | {"fields": {}}))
    assert (batch.rejects, expected.rejects, batch.events[0][1].outcome_fields) == ([], [], None)
    for name in ("served", "output"):
        np.testing.assert_equal(column(batch, name), column(expected, name))


@pytest.mark.parametrize(
    ("settings", "response"),
    [
        ({}, recorded("v2 frame")[1]),
        ({}, {"outputs": [tensor("class", [1], [1], "INT64"), tensor("p", [1, 2], [0.25, 0.75])]}),
        ({}, {"predictions": [{"label": "NEGATIVE", "score": 0.99}]}),
        ({"scores": "unbounded"}, {"predictions": [[-1.5, 2.5]]}),
        ({"task": "regression"}, {"predictions": [[1.5, 2.5]]}),
    ],
)
def test_an_unclear_answer_is_rejected_with_entries_of_fields_that_work(settings, response):
    batch = decode([call(None, response)], model(**settings))
    assert {reject.reason for reject in batch.rejects} == {"unclear_output"}
    entries = re.findall(r'`fields: \{(\w+): "(.*?)"\}`', batch.rejects[0].detail)
    assert len(entries) == 2
    for field, path in entries:
        mapped = decode([call(None, response)], model(**settings, fields={field: path}))
        assert {reject.reason for reject in mapped.rejects} <= ({"bad_prediction"} if "label" in path else set())


@pytest.mark.parametrize(
    ("event_id", "body_id", "fields", "expected"),
    [
        ("own", None, {}, ["own:0", "own:1"]),
        ("own", UUID, {}, ["own:0", "own:1"]),
        (UUID, "own", {}, ["own:0", "own:1"]),
        (UUID, OTHER_UUID, {}, [f"{OTHER_UUID}:0", f"{OTHER_UUID}:1"]),
        (UUID, OTHER_UUID, {"id": "$envelope.id"}, [f"{UUID}:0", f"{UUID}:1"]),
        (UUID, None, {"id": "features.order"}, ["a", "b"]),
        (UUID, None, {"id": "$envelope.metadata.X-Order"}, ["h:0", "h:1"]),
        (UUID, None, {"id": "$message.request.parameters.order"}, ["p:0", "p:1"]),
    ],
)
def test_a_row_has_the_id_that_the_caller_knows(event_id, body_id, fields, expected):
    request = {"parameters": {"order": "p"}, "inputs": [tensor("order", [2, 1], ["a", "b"], "BYTES")]}
    response = {"id": body_id, "outputs": [tensor("p", [2], [0.5, 0.5])]}
    message = call(request, response, id=event_id, metadata='{"X-Order": ["h"]}')
    assert column(decode([message], model(fields=fields)), "id") == expected


@pytest.mark.parametrize("wrap", [binary_mode, structured, record])
@pytest.mark.parametrize(
    ("path", "version"),
    [(None, "4"), ("$envelope.annotations.example.com/version", "v7"), ("$envelope.metadata.X-Version", "v8")],
)
def test_the_version_comes_from_the_response_or_a_path(wrap, path, version):
    own = {"annotations": '{"example.com/version": "v7"}', "metadata": '{"X-Version": ["v8"]}'}
    message = call(None, {"model_version": "4", "outputs": [tensor("p", [1], [1])]}, wrap=wrap, **own)
    batch = decode([message], model(fields={"version": path} if path else {}))
    assert (column(batch, "version"), column(batch, "output")) == ([version], [[1]])


@pytest.mark.parametrize("path", ["$message.request.parameters.version", "features.version", "input[0]"])
def test_the_version_cannot_come_from_the_request(path):
    """The few responses without a request would be a version of their own, with all its features missing."""
    for given in ({"fields": {"version": path}}, {"source": {"fields": {"version": path}}}):
        with pytest.raises(ValidationError, match="reads KServe's request"):
            model(**given)
    assert model({"fields": {"version": "$message.version"}}, fields={"version": path})


def test_a_callers_inputs_cannot_pass_for_other_fields():
    request = {"instances": [{"amount": 5, "label": 1, "score": 0.9, "version": "x", "id": "x", "model": "x"}]}
    batch = decode([call(request, ONE_SCORE)])
    found = [column(batch, name) for name in ("id", "version", "output", "feature_0")]
    assert (found, batch.events[0][1].outcome_fields) == ([["order-17"], ["default"], [[0.5]], [5]], None)


def test_each_service_goes_to_its_own_model_and_an_unknown_one_to_none():
    messages = [call(None, ONE_SCORE, id=name, inferenceservicename=name) for name in ("a", "b", "c-prod", "d")]
    batch = decode(messages, {"a": model(), "b": model()})
    assert [column(batch, "id", name) for name in "ab"] == [["a"], ["b"]]
    assert [reject.unknown_model for reject in batch.rejects] == ["c-prod", "d"]
    renamed = model({"where": {"$envelope.inferenceservicename": ["a", "c-prod"]}})
    batch = decode(messages, {"a": model(), "c": renamed})
    assert ([column(batch, "id", name) for name in "ac"], batch.skipped) == ([["a"], ["a", "c-prod"]], 2)


def test_only_one_component_counts():
    messages = [call(None, ONE_SCORE, id=name, component=name) for name in ("transformer", "predictor", "explainer")]
    for source, expected in (({}, "predictor"), ({"where": {"$envelope.component": "transformer"}}, "transformer")):
        batch = decode(messages, model(source))
        assert (column(batch, "id"), batch.skipped) == ([expected], 2)
    with pytest.raises(ValidationError, match="one component"):
        model({"where": {"$envelope.component": ["transformer", "predictor"]}})
    with pytest.raises(ValidationError, match="logs no outcomes"):
        model(outcomes={"format": "kserve"})


@pytest.mark.parametrize(
    ("request_body", "expected"),
    [
        ({"instances": [12.5, 3]}, [[12.5], [3]]),
        ({"inputs": [tensor("x", [2], [12.5, 3])]}, [[12.5], [3]]),
        ({"inputs": {"amount": [1, 2], "age": [3, 4]}}, [[1, 2], [3, 4]]),
        ({"inputs": [tensor("a", [2, 1], [[1], [2]]), tensor("b", [1], [9])]}, [[1, 2], [9, 9]]),
        ({"specversion": "1.0", "type": "own", "data": {"instances": [[1, 2]]}}, [[1], [2]]),
    ],
)
def test_other_layouts_of_inputs(request_body, expected):
    message = call(request_body, {"predictions": [0.5] * len(expected[0])}, wrap=binary_mode)
    batch = decode([message], model(COLUMNS))
    assert [column(batch, f"feature_{index}") for index in (0, 1)] == expected


BINARY = recorded("binary score")[1]


@pytest.mark.parametrize(
    ("request_body", "response", "cause"),
    [
        ({"instances": [[1, 2]]}, {"predictions": [0.2, 0.8]}, "1 in the request and 2 in the response"),
        ({"inputs": [tensor("x", [3, 2], [0] * 6)]}, ONE_SCORE, "3 in the request and 1 in the response"),
        ({"instances": [[1, 2, 3]]}, ONE_SCORE, "3 values, and `columns` names 2"),
        (b"\x89PNG", ONE_SCORE, "in KServe's request, the body is not a JSON object"),
        (None, {"status": "ok", "result": [0.5]}, "neither `predictions` (V1) nor `outputs` (V2)"),
        (None, {"outputs": [tensor("a", [1], [0.5]), tensor("b", [2], [0, 1])]}, "different numbers of rows"),
        (None, {"outputs": [tensor("a", [2, 2], [0.5] * 3)]}, "'a' has 3 values, but its shape is [2, 2]"),
        (None, {"outputs": [tensor("a", [2, 2], [[1], [2, 3, 4]])]}, "lists of different lengths"),
        (None, {"outputs": [tensor("a", [-1], [0.5])]}, "has the shape [-1]"),
        (None, {"outputs": [tensor("a", [10**12, 0], [])]}, "rows, and the limit is"),
        (None, {"outputs": [tensor("a", [1, 10**7], [])]}, "values, and the limit is"),
        (None, {"outputs": [tensor(str(at), [1], [1]) for at in range(1001)]}, "1,001 tensors"),
        (None, {"predictions": [0] * (MAX_ROWS + 1)}, "rows, and the limit is"),
        (None, BINARY[:-1], "should take 24 bytes, but 23 follow"),
        (None, BINARY + b"x", "should take 24 bytes, but 25 follow"),
        (None, BINARY[:40], "the body is not JSON"),
        (None, b'{"predictions": [0.5]}{}', "something other than binary tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_is_rejected_alone_with_its_cause(request_body, response, cause):
    batch = decode([call(request_body, response), call(None, ONE_SCORE, id="good")], model(COLUMNS))
    (reject,) = batch.rejects
    assert cause in reject.detail
    assert column(batch, "id") == ["good"]


ODD = [None, True, -1, 0, 2, 10**30, 1.5, float("nan"), "", "x", "BYTES", [], [[]], [1, [2]], {}, {"a": []}, [{}]]


def mutated(value, draw):
    if isinstance(value, bytes):
        at = draw.randrange(len(value) + 1)
        if b"binary_data_size" not in value and value and draw.random() < 0.8:
            return as_bytes(mutated(json.loads(value), draw))
        return value[:at] + draw.randbytes(draw.randrange(3)) + value[at + draw.choice([0, 1, 999]) :]
    if not isinstance(value, list | dict) or not value or draw.random() < 0.15:
        return draw.choice(ODD)
    copy, key = value.copy(), draw.choice([*value] if isinstance(value, dict) else range(len(value)))
    copy[key] = mutated(copy[key], draw)
    return copy


def test_no_damaged_call_raises_or_harms_its_neighbour():
    draw, messages = random.Random(0), []
    for _ in range(3000):
        *bodies, content_type = recorded(draw.choice([*RECORDED]))
        at = draw.randrange(3)
        bodies = [mutated(body, draw) if index == at else body for index, body in enumerate(bodies)]
        message = call(*bodies, content_type, draw.choice([binary_mode, structured, record]))
        if at == 2:
            key = draw.choice([*message])
            message[key] = mutated(message[key], draw)
        half_of(message)
        messages += [message, call(None, ONE_SCORE, id="good")]
    for settings in ({}, THREE, {"task": "ranking"}, {"task": "regression", "quantiles": [0.1, 0.5]}):
        batch = decode(messages if not settings else messages[:1000], model(COLUMNS, **settings))
        assert [reject for reject in batch.rejects if reject.reason == "undecodable"] == []
        assert settings or column(batch, "id").count("good") == 3000
