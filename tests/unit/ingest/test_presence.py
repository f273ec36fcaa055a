"""A plain proto3 field that may not have been set decodes as the plain JSON event that it most safely means."""

import json

import pytest
from google.protobuf import descriptor_pool, message_factory

from monitor.config.kafka import SchemaRegistry
from monitor.config.model import ModelSettings
from monitor.ingest.kafka.registry import Registry
from monitor.onboarding.diagnosis import Diagnosis
from monitor.onboarding.mistakes import find_mistakes
from tests.driver import START, column, records
from tests.unit.ingest.protos import entry, file, message
from tests.unit.ingest.registry import StandIn, framed
from tests.unit.ingest.test_protobuf import decoded, fetched

SCHEMA = file(
    "shared.proto",
    message(
        *("Event", "int64 id", "int64 ts", "int64 unit", "int64 event_id", "int32 part", "double score", "int32 label"),
        *("optional int32 maybe", "string text", "Verdict verdict", "double amount", "Values values", "bool retract"),
        *("repeated string items", "repeated string relevance", "repeated Event rows"),
    ),
    message("Values", "double revenue"),
    enums={"Verdict": ["UNKNOWN", "no", "yes"]},
)
_pool = descriptor_pool.DescriptorPool()
_pool.Add(SCHEMA)
Event = message_factory.GetMessageClass(_pool.FindMessageTypeByName("shop.Event"))
A, B, LATER = {"id": 1, "score": 0.5}, {"id": 2, "score": 0.5}, START + 5
ZERO, ONE = {"label": 0}, {"label": 1}
REVENUE, NO_REVENUE = {"values": {"revenue": 3}}, {"values": {}}
LIST = {"id": 1, "items": ["a"]}
CASES = {
    # The model, the kind, the Protobuf messages, the same as JSON, and the data warnings.
    "a prediction's label": ({}, "prediction", [A, B | ONE], [A, B], {"unread_inline_outcomes": 1}),
    "a label that is named": ({"predictions": {"fields": {"label": "label"}}}, "prediction", [A], [A | ZERO], {}),
    "a label where none is negative": (
        *({"labels": {"absent": "negative", "wait": "1d"}}, "prediction", [A, B | ONE], [A, B | ONE], {}),
    ),
    "an optional label": ({"fields": {"label": "maybe"}}, "prediction", *[[A, B | {"maybe": 0}]] * 2, {}),
    "a label as text": ({"fields": {"label": "text"}}, "prediction", *[[A, B | {"text": "0"}]] * 2, {}),
    "an enum's zero": ({"classes": ["no", "yes"], "fields": {"label": "verdict"}}, "prediction", [A], [A], {}),
    "an empty relevance": ({"task": "ranking"}, "prediction", [LIST], [LIST], {}),
    "a prediction's value": (
        *({"values": ["revenue"]}, "prediction", [A | NO_REVENUE, B | REVENUE], [A, B], {"unread_inline_outcomes": 1}),
    ),
    "a summed value": (
        *({"values": {"revenue": {"combine": "sum"}}}, "prediction", [A | NO_REVENUE, B | REVENUE], [A, B | REVENUE]),
        {},
    ),
    "a feature that is also a value": (
        *({"values": ["amount"], "features": {"amount": "numeric"}}, "prediction", [A]),
        *([A | {"features": {"amount": 0}}], {}),
    ),
    "a prediction's weight": ({"weight": "amount"}, "prediction", *[[A, B | {"amount": 4}]] * 2, {"unset_weights": 1}),
    "an outcome's label and weight": ({"weight": "amount"}, "outcome", [{"id": 1}], [{"id": 1} | ZERO], {}),
    "an outcome's value": ({"values": ["amount"]}, "outcome", [{"id": 1}], [{"id": 1, "amount": 0} | ZERO], {}),
    "a retraction": (
        {"values": ["amount"]},
        "outcome",
        *[[A | {"retract": True}, B | {"retract": True} | ONE | {"amount": 2}]] * 2,
        {},
    ),
    "no id": ({}, "prediction", *[[{"score": 0.5}, A]] * 2, {}),
    "a part of an id": ({"fields": {"id": ["id", "part"]}}, "prediction", [A, {}], [A | {"part": 0}, {}], {}),
    "rows": (
        *({"predictions": {"each": "rows"}}, "prediction"),
        *[[{"id": 7, "ts": LATER, "unit": 3, "rows": [{"score": 0.5}, B]}, {"rows": [{"score": 0.5}]}]] * 2,
        {},
    ),
    "a message's id": (
        *({"predictions": {"each": "rows", "fields": {"id": "$message.id"}}}, "prediction"),
        *[[{"id": 7, "rows": [A, B]}, {"rows": [A]}]] * 2,
        {},
    ),
}


@pytest.fixture(scope="module")
def registry():
    record = {
        "type": "record",
        "name": "R",
        "fields": [{"name": name, "type": "long"} for name in ("id", "ts", "score")],
    }
    with StandIn({"/schemas/ids/7": entry(SCHEMA), "/schemas/ids/8": {"schema": json.dumps(record)}}) as server:
        yield Registry(SchemaRegistry(url=server.url))


def protobuf(event):
    return framed(7, b"\0" + Event(**event).SerializeToString()), []


def content(batch):
    tables = [(events.predictions, events.outcome_fields) for _, events in batch.events]
    return tables, [reject.reason for reject in batch.rejects]


@pytest.mark.parametrize("case", CASES)
def test_a_plain_field_decodes_as(registry, case):
    model, kind, sent, meant, warnings = CASES[case]
    model = {"task": "binary"} | model
    found = decoded(model, fetched(registry, [*map(protobuf, sent)], kind))
    assert found.count > len(found.rejects)
    assert content(found) == content(decoded(model, records(kind, meant, START)))
    assert found.events[0][1].data_warnings == warnings


def test_only_protobuf_has_unset_zeros_in_a_large_mixed_batch(registry):
    as_json = [(json.dumps({"id": at, "ts": 0, "score": 0.5} | ZERO).encode(), []) for at in range(300)]
    found = decoded({"task": "binary"}, fetched(registry, [*as_json, (framed(8, b"\0\0\0"), []), protobuf(A)]))
    assert column(found, "ts") == [0] * 301 + [START]
    assert len(column(found, "value", "outcome_fields")) == 300


def test_check_says_that_a_plain_label_is_not_read(registry):
    model = ModelSettings.model_validate({"task": "binary"})
    samples = Diagnosis({"m": model}, [fetched(registry, [protobuf(A), protobuf(B | ONE)])]).samples
    notes = find_mistakes(model, samples["m", "prediction"], samples["m", "outcome"], START, joins_well=False)
    assert any(note.startswith("1 predictions have a label or a business value in a plain") for note in notes)
