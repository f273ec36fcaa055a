"""Typed decoding gives what plain decoding does, and its work does not grow with odd messages or with more models."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from monitor.config.model import ModelSettings
from monitor.core.times import HOUR
from monitor.ingest import decoder as decoding
from monitor.ingest import parse, routing, selection, structs, timestamps
from monitor.ingest.decoder import Decoder
from tests.driver import START, column, records
from tests.unit.ingest.streams import RAW_VALUES, stream

MODEL = {"task": "binary", "features": {"x": "numeric", "y": "numeric"}, "segments": ["s"]}


def decode(models, sent):
    return Decoder({name: ModelSettings.model_validate(each) for name, each in models.items()}).decode(
        sent, START + HOUR
    )


def contents(batch):
    """Return all that a batch holds, with its rows as text, in which NaN is equal to itself."""
    rows, warnings = {}, Counter()
    for name, events in batch.events:
        warnings.update({(name, kind): count for kind, count in events.data_warnings.items()})
        for table in filter(None, (events.predictions, events.outcome_fields)):
            rows.setdefault((name, str(table.schema)), []).append(repr(table.to_pydict()))
    return rows, warnings, batch.rejects, batch.skipped, sorted(map(repr, batch.bad_values))


def count_calls(monkeypatch, module, name, amount=lambda *_: 1):
    """Return a list that gets an entry for each call of a function."""
    calls, original = [], getattr(module, name)

    def counting(*arguments, **named):
        calls.append(amount(*arguments))
        return original(*arguments, **named)

    monkeypatch.setattr(module, name, counting)
    return calls


def usual(number):
    features = {"x": number / 7, "y": None if number % 5 else 1, "s": "éü"[number % 2]}
    return {"id": f"id-{number}", "ts": "2025-12-31T23:00:00Z", "score": 0.5, "label": number % 2, "features": features}


def test_typed_and_plain_decoding_agree(monkeypatch):
    typed_streams = 0
    for seed in range(60):
        example = stream(seed, size=300)
        with monkeypatch.context() as patch:
            patch.setattr(structs, "MIN_TYPED", np.inf)
            plain = decode(example.models, example.records)
        with monkeypatch.context() as patch:
            patch.setattr(structs, "MIN_TYPED", 50)
            patch.setattr(decoding, "CHUNK_SIZE", 150)
            as_structs = count_calls(patch, structs, "_decode")
            routed = count_calls(patch, Decoder, "route", lambda _, sent: len(sent.payloads))
            typed = decode(example.models, example.records)
        assert contents(typed) == contents(plain), f"seed {seed}"
        assert sum(routed) == 300, f"seed {seed}: decoding raised, and was tried again in halves"
        typed_streams += bool(as_structs)
    assert typed_streams >= 25


@pytest.mark.parametrize("first", [0, 299], ids=["in every message", "only in the last"])
@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        ({"covariate_fields": ["spent"], "fields": {"spent": "user.spent[0]"}}, {"user": {"spent": [3]}}),
        ({"fairness": {"sex/age": "M/old"}}, {"segments": {"sex": "F", "age": "old"}}),
        ({"features": {"text": "embedding"}}, {"text": [1, 2]}),
        ({"weight": "sample.weight"}, {"sample": {"weight": 4}}),
        ({"task": "multiclass", "classes": ["0", "1"]}, {"proba_0": 0.2, "proba_1": 0.8}),
        ({"task": "regression", "quantiles": [0.1, 0.5, 0.9]}, {"quantiles": [1, 2, 3]}),
    ],
)
def test_a_field_is_read_whether_or_not_the_sample_has_it(monkeypatch, settings, sent, first):
    models = {"m": MODEL | settings}
    messages = records("prediction", [usual(at) | (sent if at >= first else {}) for at in range(300)], START)
    routed = count_calls(monkeypatch, Decoder, "route")
    typed = contents(decode(models, messages))
    assert len(routed) == 1, "decoding raised, and was tried again in halves"
    monkeypatch.setattr(structs, "MIN_TYPED", np.inf)
    assert typed == contents(decode(models, messages))
    assert typed[0] != contents(decode(models, records("prediction", [*map(usual, range(300))], START)))[0]


def test_a_fault_in_a_value_that_no_model_reads_still_rejects_its_message():
    texts = [json.dumps(usual(number) | {"unread": [1]}).encode() for number in range(300)]
    odd = [texts[0].replace(b"[1]", value) for value in RAW_VALUES]
    alone = [decode({"m": MODEL}, records("prediction", [text], START)).rejects for text in odd]
    together = decode({"m": MODEL}, records("prediction", odd + texts, START))
    assert together.rejects == [replace(own[0], origin=f"record {at}") for at, own in enumerate(alone) if own]
    assert 10 < len(together.rejects) < len(odd)


@pytest.mark.parametrize(
    "change",
    [
        *({"ts": None}, {"ts": "soon"}, {"ts": 1767222000}, {"id": 7}, {"id": "NULL"}, {"score": "0,5"}),
        *({"score": float("nan")}, {"label": "maybe"}, {"label": True}, {"features": None}, {"new": 1}),
        {"features": {"x": "many", "y": [1], "s": 2.0}},
    ],
    ids=str,
)
def test_one_odd_message_leaves_the_others_on_the_fast_path(monkeypatch, change):
    events = [usual(number) for number in range(2000)]
    events[0] |= change  # The sample always has the first message.
    as_dicts = count_calls(monkeypatch, structs, "read_documents", len)
    singly = [count_calls(monkeypatch, *place) for place in ((timestamps, "parse_timestamp"), (parse, "identifier"))]
    singly += [count_calls(monkeypatch, parse, name) for name in ("name", "_number_with_separators")]
    batch = decode({"m": MODEL}, records("prediction", events, START))
    assert column(batch, "feature_0")[-1999:] == [number / 7 for number in range(1, 2000)]
    assert sum(as_dicts) <= 33
    assert sum(map(len, singly)) < 150


@pytest.mark.parametrize("way", ["name", "where", "cloudevents"])
def test_a_message_is_read_once_however_many_models_share_its_topic(monkeypatch, way):
    names = [f"m{number}" for number in range(200)]
    own = {"name": {}, "where": {"topics": ["all"]}, "cloudevents": {"format": "cloudevents"}}[way]
    filters = {name: {"where": {"team.name": [name], "live": ["true"]}} if way == "where" else {} for name in names}
    models = {name: MODEL | {"predictions": own | filters[name]} for name in names}
    events = [usual(at) | {"live": at < 1800, "team": {"name": names[at % 200].upper()}} for at in range(2000)]
    if way != "where":
        events = [event | {"model": names[at % 200]} for at, event in enumerate(events)]
    if way == "cloudevents":
        events = [{"specversion": "1.0", "data": event} for event in events]
    parsed = count_calls(monkeypatch, structs, "_decode", lambda payloads, _: len(payloads))
    as_dicts = count_calls(monkeypatch, structs, "read_documents", len)
    rows_seen = [
        count_calls(monkeypatch, each, "Columns", lambda objects, _: len(objects)) for each in (routing, selection)
    ]
    unwrapped = count_calls(monkeypatch, selection, "unpack_all")
    batch = decode(models, replace(records("prediction", events, START), topic="all"))
    taken = 1800 if way == "where" else 2000
    expected = {name: [f"id-{at}" for at in range(first, taken, 200)] for first, name in enumerate(names)}
    assert {name: events.predictions["id"].to_pylist() for name, events in batch.events} == expected
    assert (batch.skipped, batch.rejects) == (2000 - taken, [])
    assert sum(parsed) + sum(as_dicts) <= 2000 + 32
    assert sum(map(sum, rows_seen)) <= 2000 + batch.skipped
    assert len(unwrapped) <= 1
