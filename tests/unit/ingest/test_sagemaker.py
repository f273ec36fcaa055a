"""SageMaker's captures and ground truth decode into the same tables as the plain events that they stand for."""

import json
import random

import pytest

from monitor.config.model import ModelSettings
from monitor.core.times import HOUR, SECOND
from monitor.ingest.calls import MAX_ROWS
from monitor.ingest.decoder import Decoder
from monitor.ingest.sagemaker.payloads import MAX_VALUES
from tests.driver import START, Driver, column, records
from tests.unit.ingest.captures import capture, ground_truth, half

BINARY, REGRESSION, RANKING = {"task": "binary"}, {"task": "regression"}, {"task": "ranking", "k": [2]}
WORDS, CLASSES = BINARY | {"classes": ["no", "yes"]}, {"task": "multiclass", "classes": ["0", "1", "2"]}
FEATURES = BINARY | {"features": {"amount": "numeric", "country": "categorical"}}
COLUMNS = {"columns": ["amount", "country"]}
ONE, TWO, THREE = "1,BR", "1,BR\n2,DE\n", "1,BR\n2,DE\n3,FR"


def settings_of(model, **source):
    return model | {kind: {"format": "sagemaker"} | source for kind in ("predictions", "outcomes")}


def decode(models, messages, kind="prediction"):
    models = {name: ModelSettings.model_validate(model) for name, model in models.items()}
    return Decoder(models).decode(records(kind, messages, START))


def content(batch):
    assert batch.rejects == []
    ((_, events),) = batch.events
    tables = (events.predictions, events.outcome_fields)
    return events.data_warnings, [table and repr(table.drop(["position"]).to_pylist()) for table in tables]


def assert_same(model, message, rows, kind="prediction", **source):
    ids = ["call"] if len(rows) == 1 else [f"call:{at}" for at in range(len(rows))]
    plain = [{"id": id, "ts": START} | row for id, row in zip(ids, rows, strict=True)]
    own = decode({"m": settings_of(model, **source)}, [message], kind)
    assert content(own) == content(decode({"m": model}, plain, kind))


def scores(*values):
    return [{"score": value} for value in values]


def served(*values):
    return [{"prediction": value} for value in values]


BOTH = [{"score": 0.4, "prediction": 1}, {"score": 0.1, "prediction": 0}]
BUILT_IN = [{"score": 0.4, "predicted_label": 1}, {"score": 0.1, "predicted_label": 0}]
SHARES = [{"probabilities": [0.1, 0.2, 0.7]}, {"probabilities": [0.5, 0.3, 0.2]}]


@pytest.mark.parametrize(
    ("model", "given", "output", "rows"),
    [
        (BINARY, ONE, "0.08\n", scores(0.08)),
        (BINARY, ONE, "1e-05", scores(1e-5)),
        (BINARY, TWO, "0.3\r\n1.0\r\n", scores(0.3, 1)),
        (BINARY, TWO, "0.3,0.7", scores(0.3, 0.7)),
        (BINARY, ONE, "0.3,0.7", scores(0.7)),
        (BINARY, ONE, "1.0,3e-05", scores(3e-5)),
        (BINARY, TWO, "0.3,0.7\n0.0,1.0", scores(0.7, 1)),
        (BINARY, THREE, "1,0,1", served(1, 0, 1)),
        (BINARY, TWO, [0.3, 0.7], scores(0.3, 0.7)),
        (BINARY, ONE, {"predictions": [[0.3]]}, scores(0.3)),
        (BINARY, ONE, {"predictions": [0.3, 0.7]}, scores(0.7)),
        (BINARY, TWO, {"predictions": BUILT_IN}, BOTH),
        (BINARY, TWO, half("\n".join(map(json.dumps, BUILT_IN)).encode(), "application/jsonlines"), BOTH),
        (BINARY, TWO, {"score": [0.4, 0.1], "prediction": [1, 0], "model": "x"}, BOTH),
        (BINARY, ONE, {"score": [0.4], "prediction": [1]}, BOTH[:1]),
        (BINARY, TWO, "1,0.4\n0,0.1\n", BOTH),
        (WORDS, TWO, "yes,0.4\nno,0.1\n", BOTH),
        (WORDS, ONE, {"predicted_label": "yes", "probability": 0.4}, BOTH[:1]),
        (WORDS, ONE, {"predicted_label": "yes", "labels": ["yes", "no"], "probabilities": [0.4, 0.6]}, BOTH[:1]),
        (WORDS, ONE, [{"label": "no", "score": 0.99}], served(0)),
        (BINARY | {"scores": [0, 1000]}, TWO, "1\n700", scores(1, 700)),
        (BINARY, None, "0.3\n0.7", scores(0.3, 0.7)),
        (BINARY, None, "0.3,0.7", scores(0.7)),
        (BINARY, half(b"\x89PNG", "image/png"), half(b"0.3", "text/csv; charset=utf-8"), scores(0.3)),
        (BINARY, half(b'one "text"x,\nin two lines', "text/plain"), "0.3", scores(0.3)),
        (CLASSES, THREE, "2.0,0.0,1.0", served(2, 0, 1)),
        (CLASSES, THREE, "0.1,0.2,0.7\n0.5,0.3,0.2\n0.1,0.2,0.7", [*SHARES, SHARES[0]]),
        (CLASSES, ONE, "0.1,0.2,0.7", SHARES[:1]),
        (CLASSES, TWO, "[0.1, 0.2, 0.7],[0.5, 0.3, 0.2]", SHARES),
        (CLASSES, TWO, "2,0.7\n0,0.5", served(2, 0)),
        (CLASSES, ONE, {"predictions": [{"score": [0.1, 0.2, 0.7], "predicted_label": 1}]}, [SHARES[0] | served(1)[0]]),
        (REGRESSION, TWO, "12,-3.5", served(12, -3.5)),
        (REGRESSION, ONE, {"predictions": [{"score": 12.5}]}, served(12.5)),
        (REGRESSION | {"quantiles": [0.1, 0.5, 0.9]}, ONE, "3,5,8", [{"quantiles": [3, 5, 8]}]),
        (RANKING, ONE, "007,b", [{"items": ["007", "b"]}]),
        (RANKING, ONE, {"items": ["a"]}, [{"items": ["a"]}]),
        ({}, TWO, None, [{}, {}]),
    ],
)
def test_the_usual_outputs_need_no_fields(model, given, output, rows):
    assert_same(model, capture(given, output), rows)


@pytest.mark.parametrize(
    ("model", "given", "output", "advice", "fields", "rows"),
    [
        (BINARY, None, "0.3,0.4", "{score: output}", {"score": "output"}, scores(0.3, 0.4)),
        (BINARY, None, "1,0.4", '{score: "output[1]"}', {"score": "output[1]"}, scores(0.4)),
        (CLASSES, None, "0,1,0", "{prediction: output}", {"prediction": "output"}, served(0, 1, 0)),
        (BINARY, ONE, "0.3,0.4", '{score: "output[1]"}', {"score": "output[1]"}, scores(0.4)),
        (BINARY, ONE, "0,0.99", '{prediction: "output[0]"}', {"prediction": "output[0]"}, served(0)),
        (BINARY, ONE, {"risk": 0.3, "cut": 0.5}, '{score: "outputs.risk"}', {"score": "outputs.risk"}, scores(0.3)),
        (BINARY, ONE, '1,"[0.6, 0.4]"', "fields", {"score": "output[1][1]", "prediction": "output[0]"}, BOTH[:1]),
    ],
)
def test_an_unclear_output_says_what_to_write(model, given, output, advice, fields, rows):
    batch = decode({"m": settings_of(model)}, [capture(given, output)])
    assert not column(batch, "ts")
    assert [advice in reject.detail for reject in batch.rejects] == [True]
    assert_same(model, capture(given, output), rows, fields=fields)


NAMED = [{"amount": 1, "country": "BR"}, {"amount": 2, "country": "DE"}]


@pytest.mark.parametrize(
    "given",
    [
        TWO,
        '\ufeff1, "BR"\r\n2,DE',
        half(TWO.encode(), "text/csv"),
        [[1, "BR"], [2, "DE"]],
        NAMED,
        {"instances": NAMED, "configuration": {}},
        {"inputs": NAMED, "parameters": {}},
        {"records": NAMED},
        {"amount": [1, 2], "country": ["BR", "DE"]},
        {"instances": [{"features": [1, "BR"]}, {"data": {"features": {"values": [2, "DE"]}}}]},
        half(b'{"features": [1, "BR"]}\n{"features": [2, "DE"]}\n', "application/jsonlines"),
    ],
)
def test_inputs_become_features(given):
    rows = [row | {"score": score} for row, score in zip(NAMED, (0.3, 0.7), strict=True)]
    assert_same(FEATURES, capture(given, "0.3,0.7"), rows, **COLUMNS)


def test_a_sparse_row_has_zeros():
    given = {"instances": [{"data": {"features": {"keys": [1], "shape": [2], "values": [7]}}}]}
    assert_same(FEATURES, capture(given, "0.3"), [{"score": 0.3, "amount": 0, "country": 7}], **COLUMNS)


def test_an_input_is_never_taken_for_a_field_of_the_event():
    given = {"id": "x", "label": 1, "version": "v9", "score": 0.9, "model": "other", "$output": 0.9}
    assert_same(BINARY, capture(given, "0.3"), scores(0.3))


def test_the_id_is_the_inference_id_or_the_event_id_or_a_field():
    def ids(message, **source):
        return column(decode({"m": settings_of(BINARY, **source)}, [message]), "id")

    assert ids(capture(TWO, "0.3,0.7", inferenceId="order")) == ["order:0", "order:1"]
    assert ids(capture(ONE, "0.3", inferenceId=None)) == ["call"]
    assert ids(capture("007\n8", "0.3,0.7"), columns=["order"], fields={"id": "features.order"}) == ["007", "8"]
    for text in ("order=a1; test=no", '{"order": "a1"}'):
        message = capture(TWO, "0.3,0.7", customAttributes=[text])
        assert ids(message, fields={"id": "$envelope.attributes.order"}) == ["a1:0", "a1:1"]
        assert ids(message, where={"$envelope.customAttributes": text}) == ["call:0", "call:1"]


def test_the_path_gives_the_version_and_the_model():
    paths = [f"s3://logs/{folder}/2026/01/01/00/a.jsonl" for folder in ("a/blue", "b-prod/green", "c/blue")]
    models = {"a": settings_of(BINARY), "b": settings_of(BINARY, where={"$envelope.endpoint": "b-prod"})}
    messages = [capture(ONE, "0.3") | {"$path": path} for path in paths]
    batch = decode(models, messages)
    versions = {name: events.predictions["version"].to_pylist() for name, events in batch.events}
    assert (versions, batch.skipped) == ({"a": ["blue"], "b": ["green"]}, 1)
    assert [reject.unknown_model for reject in decode({"a": models["a"]}, messages).rejects] == ["b-prod", "c"]


@pytest.mark.parametrize("path", ["/data/capture.jsonl", "/a/b/2026/13/01/00/x", "2026/01/01/00/x", 7])
def test_another_path_gives_no_version(path):
    assert_same(BINARY, capture(ONE, "0.3") | {"$path": path}, scores(0.3))


@pytest.mark.parametrize(
    ("data", "encoding", "labels"),
    [
        ("1", "CSV", [1]),
        ("1\n0\n", "CSV", [1, 0]),
        ("1,0,1", "CSV", [1, 0, 1]),
        ("1\n\n0", "CSV", [1, None, 0]),
        ("[1, 0]", "JSON", [1, 0]),
        ('{"label": 0}', "JSON", [0]),
        ("MQ==", "BASE64", [1]),
    ],
)
def test_ground_truth_has_the_end_of_its_hour(data, encoding, labels):
    message = ground_truth("call", data, encoding) | {"$path": "/truth/2026/01/01/00/a.jsonl"}
    assert_same(BINARY, message, [{"label": label, "ts": START + HOUR - SECOND} for label in labels], "outcome")


def test_ground_truth_may_have_columns_and_a_folder_for_each_model():
    model = BINARY | {"values": ["tip"]}
    assert_same(model, ground_truth("call", "1,2.5"), [{"label": 1, "tip": 2.5}], "outcome", columns=["label", "tip"])
    messages = [ground_truth("call", "1") | {"$path": f"/{name}/2026/01/01/00/a"} for name in ("a", "a", "truth")]
    plain, sharing = settings_of(BINARY), settings_of(BINARY, where={"$envelope.folder": "truth"})
    for models, taken, rejected in (
        ({"b": plain}, {"b": 3}, []),
        ({"a": plain, "b": plain}, {"a": 2}, ["truth"]),
        ({"a": plain, "b": sharing, "c": sharing}, {"a": 2, "b": 1, "c": 1}, []),
    ):
        batch = decode(models, messages, "outcome")
        assert {name: len(events.outcome_fields) for name, events in batch.events} == taken
        assert [reject.unknown_model for reject in batch.rejects] == rejected


@pytest.mark.parametrize(
    ("message", "reason", "detail"),
    [
        ({"id": 1, "score": 0.5}, "bad_envelope", "not a SageMaker record"),
        (ground_truth("call", "1"), "bad_envelope", "give it as outcomes"),
        ({"output": 0, "SageMakerInferenceId": "a"}, "bad_envelope", "batch transform"),
        (capture(THREE, "0.3,0.7"), "bad_payload", "the input has 3 rows and the output has 2 rows"),
        (capture(ONE, "0.3\n0.7"), "bad_payload", "the input has 1 row and the output has 2 rows"),
        (capture(ONE, {"encoding": "BASE64", "data": "0.3"}), "bad_payload", "endpointOutput: its data is not Base64"),
        (capture(ONE, {"encoding": "JSON", "data": "{"}), "bad_payload", "endpointOutput: not JSON"),
        (capture(ONE, {"encoding": "XML", "data": ""}), "bad_payload", "'XML'"),
        (capture('1,"BR', "0.3"), "bad_payload", "endpointInput: it is not CSV"),
        (capture(half(b"\x93NUMPY", "application/x-npy"), "0.3"), "bad_payload", "only CSV and JSON are read"),
        (capture("1,BR,x", "0.3"), "bad_row", "`columns` names 2"),
        (capture(ONE, None), "missing_output", "no score"),
        (capture(None, "0.5\n" * (MAX_ROWS + 1)), "too_large", "20,000 rows"),
        (capture(ONE, "," * (MAX_VALUES + 1)), "too_large", "2,000,000 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_rejected_alone(message, reason, detail):
    batch = decode({"m": settings_of(FEATURES, **COLUMNS)}, [capture(ONE, "0.3"), message, capture(ONE, "0.7")])
    assert [(reject.reason, detail in reject.detail) for reject in batch.rejects] == [(reason, True)]
    assert column(batch, "output") == [[0.3], [0.7]]


def test_a_bad_row_leaves_the_others_their_ids():
    batch = decode({"m": settings_of(BINARY)}, [capture(THREE, "0.3\n\n0.7")])
    assert (column(batch, "id"), len(batch.rejects)) == (["call:0", "call:2"], 1)


def _mutated(chance, value):
    """Changes one place of a JSON value. A text gets a piece of syntax, and JSON in a text is changed within."""
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        key, changed = chance.choice([*value] if isinstance(value, dict) else range(len(value))), value.copy()
        changed[key] = _mutated(chance, value[key])
        return changed
    if isinstance(value, str) and value.startswith("{") and value.endswith("}") and chance.random() < 0.7:
        try:
            return json.dumps(_mutated(chance, json.loads(value)))
        except ValueError:
            return value
    if isinstance(value, str) and chance.random() < 0.8:
        at = chance.randrange(len(value) + 1)
        piece = chance.choice([*',\n\r"[]{}\0 -.e9=', "nan", "1e999", "[" * 3000, "9" * 5000, "é", ""])
        return value[:at] + piece + value[at + chance.randrange(3) :]
    return chance.choice([None, True, 0, -1, 0.5, 10**400, "", "a", [], {}, [[]], [None], [{}, 1], {"features": {}}])


@pytest.mark.parametrize("model", [FEATURES, CLASSES, REGRESSION, RANKING, {}], ids=lambda model: model.get("task"))
def test_fuzzed_messages_never_break_the_decoder(model, tmp_path):
    chance = random.Random(0)
    sparse = {"instances": [{"data": {"features": {"keys": [1], "values": [7]}}}]}
    givens = [None, ONE, TWO, NAMED, {"inputs": NAMED}, sparse, {"amount": [1, 2], "country": ["BR", "DE"]}]
    outputs = ["0.3", "1,0.4", "0.3\n0.7", {"predictions": BUILT_IN}, half(b"0.3", "text/csv"), {"score": [0.4, 0.1]}]
    outputs += [{"predicted_label": 1, "probability": 0.4}, {"labels": [0, 1], "probabilities": [0.4, 0.6]}]
    path = {"$path": "/m/blue/2026/01/01/00/a"}
    captures = [capture(a, b, customAttributes=["a=b"]) | path for a in givens for b in outputs]
    truths = [ground_truth("call", *data) | path for data in (["1,0"], ["1\n0"], ['{"label": 1}', "JSON"])]
    with Driver(tmp_path, settings_of(model, **COLUMNS if model is FEATURES else {})) as driver:
        for kind, messages, key in (("prediction", captures, "captureData"), ("outcome", truths, "groundTruthData")):
            changed = [_mutated(chance, chance.choice(messages)) for _ in range(300)]
            changed += [each | {key: _mutated(chance, each[key])} for each in chance.choices(messages, k=700)]
            batch = driver.decoder.decode(records(kind, changed, START))
            assert [reject for reject in batch.rejects if reject.reason == "undecodable"] == []
            assert sum(driver.ingest(batch, START).values()) >= len(changed) - changed.count(None) > 900
        assert driver.report()["events"]["accepted"]
