"""Generates events that are nearly valid, and checks the properties that must hold for any event.

`test_fuzz.py` (Hypothesis) and `fuzz.py` (Atheris) share this module. Each supplies a `source` of choices, with the
methods `below(n)` and `text()`. A source that always chooses 0 gives a valid event.
"""

import base64
import json
import math
from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import msgspec
import numpy as np

from monitor.config.model import ModelSettings
from monitor.config.source import steps
from monitor.core.times import DAY, HOUR
from monitor.export.prometheus.series import expose
from monitor.ingest.batch import Records
from monitor.ingest.decoder import Decoder
from tests.driver import START, Driver, printed
from tests.series import report_series

SHARED = {"features": {"x": "numeric", "c": "categorical"}, "segments": ["s"], "values": {"v": {"combine": "sum"}}}
TASKS = [
    {"task": "binary", "threshold": {"v1": 0.3}},
    {"task": "binary", "scores": "unbounded", "classes": ["a", "b"], "outcomes": {"label": {"1": "b", "x": None}}},
    {"task": "multiclass", "classes": ["a", "b", "1"]},
    {"task": "regression"},
    {"task": "ranking", "k": [2]},
    {},
]
TIMES = [{}, {"format": "ms"}, {"format": "%d/%m/%Y %H:%M", "zone": "Asia/Tokyo"}, {"zone": "America/New_York"}]
MAPPED = {"id": ["id", "t.n[0]"], "score": "t.n[1]", "version": "$headers.h", "s": "$key", "x": "features[0]"}
SHAPES = ("plain", "mapped", "where", "cloudevents", "debezium")
ODD = [
    *(None, True, False, 0, 1, -1, 2, 0.5, -0.0, 1.0, 1e-320, 1e38, -9.9e38, 1e39, 1e308, 2**53 + 1, 2**63, 2**64),
    *(10**400, -(10**400), math.nan, math.inf, -math.inf, "", " ", "a", "b", "1", "0.5", "1_0", "१", "nan", "inf"),
    *("true", "NA", "m", "v1", "__other__", "__missing__", "\0", "1\0", "x" * 201, "1e999", "9" * 5000, "e\u0301"),
    *("\ud800", '["\\ud800"]', "[1, 2]", '{"a": 1}', "[NaN]", "[" * 2000, [], {}, [[]], [None], [0.5], ["a", "a"]),
    *([0.2, 0.3, 0.5], [[], 1, 0], ["", 1, 0], [{}, 0, 1], {"a": None}, {"": 1}, {"a": -1}, {"a": 1e38, "b": 9e38}),
    *(START, START // 1000, START / 1e6, START * 1000, 20260101, -2208988800, "1767225600.5", "20260101", "2026"),
    *("2026-01-01", "2026-01-01T00", "2026-01-01 00:00:00+0530", "2026-01-01T00:00:00.123456789Z", "2025-W01-1"),
    *("2025-12-31T24:00:00Z", "2025-12-31T23:59:60Z", "1900-01-01T00:00:00Z", "0001-01-01T00:00:00+23:59"),
    *("9999-12-31T23:59:59-23:59", "01/01/2026 00:00", "1 Jan 2026 00:00 +9999", "Jan 1 2026 EST", "1.1.2026"),
]
TYPED = [
    *(Decimal("0.5"), Decimal("NaN"), Decimal("Infinity"), Decimal("1e30"), b"1", b"\xff", b"", UUID(int=1)),
    *(date(2026, 1, 1), date.min, datetime(2026, 1, 1, tzinfo=UTC), time(1), timedelta(1), (1, 2), {1: 1}, {b"a": 1}),
]
"""Values that Avro and Parquet can hold, and JSON cannot."""
FIELDS = [
    *("id", "ts", "score", "prediction", "label", "probabilities", "items", "relevance", "item", "grade", "version"),
    *("model", "arm", "unit", "retract", "event_id", "outcome_ts", "x", "c", "s", "v", "features", "segments"),
    *("values", "proba_a", "t", "features.x", "t.n[1]", "$key", "$headers", "$defaults", "$envelope"),
]
WRAPPING = ["specversion", "data", "data_base64", "id", "time", "subject", "op", "after", "before", "source", "payload"]


@dataclass
class Case:
    model: dict
    kind: str
    payloads: list
    in_a_file: bool = False


def pick(source, choices):
    return choices[source.below(len(choices))]


def case(source):
    task, shape, kind = pick(source, TASKS), pick(source, SHAPES), pick(source, ("prediction", "outcome"))
    model = SHARED | task | {"time": pick(source, TIMES), "fields": MAPPED if shape == "mapped" else {}}
    own = {"where": {"t.n[0]": ["1"]}} if shape == "where" else {"format": shape} if shape in SHAPES[3:] else {}
    model |= {"predictions": own, "outcomes": task.get("outcomes", {}) | own}
    is_typed = source.below(4) == 3
    payloads = [_payload(source, task.get("task"), shape, is_typed) for _ in range(1 + source.below(4))]
    return Case(model, kind, payloads * (1 + source.below(2)), source.below(4) == 3)


def _value(source, is_typed, depth=0):
    way = source.below(8)
    if way == 7:
        return source.text()
    if way == 6 and depth < 2:
        return [_value(source, is_typed, depth + 1) for _ in range(source.below(4))]
    if way == 5 and depth < 2:
        return {pick(source, "ab1xcsvn"): _value(source, is_typed, depth + 1) for _ in range(source.below(4))}
    value = pick(source, TYPED if is_typed and way == 4 else ODD)
    return "" if is_typed and value == "\ud800" else value  # no Avro or Parquet reader gives half a surrogate pair


def _corrupted(source, document, keys, is_typed):
    for _ in range(source.below(4)):
        key = pick(source, keys)
        document[key] = _value(source, is_typed)
        if source.below(8) == 7:
            del document[key]
    return document


def valid(task, number):
    """Return an event that is valid both as a prediction and as an outcome."""
    event = {"id": number, "score": 0.5, "label": 1, "v": 2, "x": 1.5, "c": "p", "s": "q", "t": {"n": [1, 1]}}
    return event | {
        "multiclass": {"probabilities": [0.2, 0.3, 0.5]},
        "regression": {"prediction": 2.5},
        "ranking": {"items": ["a", "b"], "relevance": {"a": 1}},
    }.get(task, {})


def _payload(source, task, shape, is_typed):
    event = _corrupted(source, valid(task, source.below(3)), FIELDS, is_typed)
    if shape == "cloudevents":
        text = json.dumps(event, default=str, skipkeys=True)
        data = pick(
            source, [{"data": event}, {"data": text}, {"data_base64": base64.b64encode(text.encode()).decode()}]
        )
        event = _corrupted(source, {"specversion": "1.0", "id": "e"} | data, [*WRAPPING, *FIELDS[-4:]], is_typed)
    if shape == "debezium":
        change = {"op": pick(source, "cudt"), "after": event, "before": event, "source": {"ts_ms": START // 1000}}
        event = _corrupted(source, pick(source, [change, {"payload": change}]), WRAPPING, is_typed)
    if is_typed:
        return event
    text, way = json.dumps(event).encode(), source.below(16)
    if way < 13:
        return text
    at = source.below(len(text))
    return [None, text[:at] + source.text().encode(errors="replace") + text[at + source.below(4) :], text[at:]][
        way - 13
    ]


def decoded(example, positions, kind=None):
    """Decode the case's payloads at the given positions."""
    decoder = Decoder({"m": ModelSettings.model_validate(example.model)})
    records = Records(kind or example.kind, [example.payloads[at] for at in positions], np.array(positions), str)
    if example.in_a_file:
        return decoder.decode(records)
    records = replace(records, arrivals=np.full(len(positions), START), envelope=lambda _: ("key", {"h": "v1"}))
    return decoder.decode(records, START + HOUR)


def _by_position(batch):
    """Return each record's decoded rows as text, in which NaN is equal to itself."""
    rows = {}
    for _, events in batch.events:
        for row in (row for table in (events.predictions, events.outcome_fields) if table for row in table.to_pylist()):
            rows.setdefault(row["position"], []).append(repr(row))
    return rows


def _data_warnings(batch):
    return sum((events.data_warnings for _, events in batch.events), Counter())


def check_decoding(example):
    """Check that each record becomes exactly one event, reject or skip, the same alone as in a batch."""
    positions = list(range(len(example.payloads)))
    batch, alone = decoded(example, positions), [decoded(example, [at]) for at in positions]
    for each in alone:
        assert len(_by_position(each)) + len(each.rejects) + each.skipped == 1
    assert _by_position(batch) == {at: rows for each in alone for at, rows in _by_position(each).items()}
    assert batch.rejects == [reject for each in alone for reject in each.rejects]
    assert batch.skipped == sum(each.skipped for each in alone)
    assert _data_warnings(batch) == sum(map(_data_warnings, alone), Counter())
    assert all(len(msgspec.json.encode(reject)) < 20_000 for reject in batch.rejects)


def check_counting(example, folder, versions_printed=None):
    """Check that whatever is accepted can be joined, reported, printed and exported.

    Each payload is sent as a prediction and as an outcome, so that the two join. Printing a version is slow, so
    `versions_printed` may limit the printing to the versions with the most predictions.
    """
    example, positions = replace(example, in_a_file=False), list(range(len(example.payloads)))
    with Driver(folder, example.model | {"bucket": "1h", "labels": {"wait": "1h", "grace": "0"}}) as driver:
        for kind in ("prediction", "outcome"):
            driver.ingest(decoded(example, positions, kind), START)
        driver.advance(START + DAY // 8)
        report = driver.report()
        assert report["events"]["read"] == 2 * len(positions)
        json.dumps(report, allow_nan=False, ensure_ascii=False).encode()
        model = report["models"]["m"]
        busiest = sorted(model["versions"].items(), key=lambda entry: -entry[1]["total"]["predictions"])
        printed(report | {"models": {"m": model | {"versions": dict(busiest[:versions_printed])}}})
        exposition = expose(report_series(report, {"m": driver.engine.models["m"].view()}, [], set()))
        assert not any(line.endswith((b" NaN", b"Inf")) for line in exposition.split(b"\n"))


def check_path(path):
    """Check that a path's steps spell the path again, apart from leading zeros, and lead to a value placed there."""
    route = steps(path)
    assert isinstance(route[0], str)
    written = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in route)[1:]
    assert steps(written) == route
    assert route == (path,) or [*filter(_is_no_digit, written)] == [*filter(_is_no_digit, path)]
    if 0 < len(path) <= 200 and path[0] != "$" and all(isinstance(step, str) or step < 100 for step in route):
        document = 0.25
        for step in reversed(route):
            document = [None] * step + [document] if isinstance(step, int) else {step: document}
        model = {"fields": dict.fromkeys(FIELDS[:17]) | {"score": path}}
        batch = decoded(Case(model, "prediction", [document], in_a_file=True), [0])
        assert batch.events[0][1].predictions["output"].to_pylist() == [[0.25]]


def _is_no_digit(character):
    return not character.isdecimal()
