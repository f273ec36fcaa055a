"""Generates seeded streams for several models on one topic: messages of a usual shape, with odd ones among them."""

import base64
import json
import random
from copy import deepcopy
from dataclasses import dataclass

import numpy as np

from monitor.ingest.batch import Records
from tests.driver import START
from tests.unit.ingest.fuzzing import FIELDS, ODD, SHARED, TASKS, TIMES

MORE_TASKS = [
    {"task": "regression", "quantiles": [0.1, 0.5]},
    {"task": "binary", "weight": "w", "labels": {"possible_where": {"t.kind": ["a"]}}, "segments": [["s", "c"]]},
    {"task": "binary", "labels": {"join_on": "unit", "wait": "1d"}, "features": {"x": "numeric", "c": "embedding"}},
    {"task": "binary", "features": {"x": "numeric", "y": "numeric", "größe": "numeric", "c": "categorical"}},
]
MAPPINGS = [
    {},
    {},
    {"id": "t.id", "ts": "t.deep.at", "score": "t.n[1]", "x": "t.deep.x"},
    {"id": ["id", "t.n[0]"], "model": "t.model", "c": "t.deep", "items": "t.slate[*].sku"},
    {"version": "$headers.h", "s": "$key"},
]
FILTERS = [{}, {}, {"t.kind": ["a"]}, {"t.kind": ["b", "2.0"], "s": ["q", "É"]}, {"features.c": ["p"]}]
RAW_VALUES = [
    *(b'"\xff"', b'["\xed\xa0\x80"]', b'{"\xc3": 1}', b'["\\ud800"]', b'["\\udc00\\ud800"]', b'["\\x"]', b'["\x01"]'),
    *(b"9" * 5000, b"[" + b"9" * 5000 + b"]", b"[1e999]", b"1e999", b"-0", b"-0.0", b"[01]", b"[1.]", b"[1,]", b"1E2"),
    *(b"18446744073709551616", b"0." + b"3" * 700, b"[" * 400 + b"]" * 400, b"[" * 30_000 + b"]" * 30_000, b"[NaN]"),
]
"""Values that `json.dumps` does not write. Some are faults that a parser may overlook in a value that it skips."""
RAW_KEYS = [b"id", b"\\u0069d", b"score", b"label", b"features", b"t", b"x", b"unread", b"note", b"\xff", b"a\\\\b"]


@dataclass
class Stream:
    models: dict
    records: Records


def stream(seed, size):
    rng = random.Random(seed)
    envelope = rng.choice(["plain"] * 6 + ["cloudevents", "debezium"])
    models = {name: _model(rng, envelope) for name in ["m", "a", "b", "c"][: rng.choice([1, 1, 2, 4])]}
    shape, odd_share = _Shape(rng, list(models)), rng.choice([0.01, 0.1, 0.3])
    payloads = [_payload(rng, shape.event(number), envelope, odd_share) for number in range(size)]
    kind, arrivals = rng.choice(["prediction", "prediction", "outcome"]), np.full(size, START)
    records = Records(kind, payloads, np.arange(size), str, arrivals, "own", lambda at: (f"k{at % 3}", {"h": "v1"}))
    return Stream(models, records)


def _model(rng, envelope):
    model = SHARED | rng.choice(TASKS + MORE_TASKS) | {"time": rng.choice([{}, *TIMES]), "fields": rng.choice(MAPPINGS)}
    for side in ("predictions", "outcomes"):
        own = {"where": rng.choice(FILTERS), "topics": rng.choice([[], [], [], ["own"]])}
        model[side] = model.get(side, {}) | own | {"format": rng.choice([envelope] * 3 + ["plain"])}
    return model


class _Shape:
    """How one producer writes its events."""

    def __init__(self, rng, names):
        self._rng = rng
        self._names = [*names, *names, "nobody", None] if len(names) > 1 else rng.choice([[], names])
        self._parent = rng.choice(["features", "features", "segments", "features.", ""])
        self._id = rng.choice([int, "id-{}".format, "é{}".format])
        self._ts = rng.choice([START // 1000, START / 1e6, "2025-12-31T23:00:00Z", "2025-12-31 23:00:00.5", None])
        self._sometimes = rng.sample(["ts", "x", "c", "label", "version", "t", "features", "unread"], rng.randrange(3))
        self._has_unread = rng.random() < 0.7

    def event(self, number):
        rng = self._rng
        inputs = {"x": rng.choice([rng.random(), 2, None]), "y": rng.random(), "größe": 1e3}
        inputs |= {"c": rng.choice(["p", "q", "[0.5, 1]"]), "s": rng.choice(["q", "é", "日本", 2, None])}
        event = {"id": self._id(number), "ts": self._ts, "version": "v1", "score": rng.random(), "unit": number % 7}
        event |= {"label": rng.choice([0, 1, None]), "prediction": 1, "probabilities": [0.2, 0.3, 0.5], "w": 2}
        event |= {"items": ["a", "b"], "relevance": {"a": 1}, "p10": 0.5, "p50": 1, "values": {"v": 2}, "note": "hi"}
        event["t"] = {"id": number, "n": [1, 0.5], "kind": rng.choice(["a", "B", 2]), "slate": [{"sku": "a"}]}
        event["t"]["deep"] = {"at": self._ts, "x": 1.5}
        if self._names:
            event["model"] = event["t"]["model"] = rng.choice(self._names)
        if self._has_unread:
            event["unread"] = {"a": [1, "ü"]}
        if self._parent in ("features", "segments"):
            event[self._parent] = inputs
        else:
            event |= {self._parent + name: value for name, value in inputs.items()}
        for name in self._sometimes:
            if rng.random() < 0.3:
                (event if name in event else inputs).pop(name, None)
        return event


def _payload(rng, event, envelope, odd_share):
    if rng.random() < odd_share:
        place = rng.choice([event, event, event.get("features", event), event.get("t", event)])
        key = rng.choice(rng.choice([list(place), list(place), FIELDS]))
        place[key] = deepcopy(rng.choice(ODD))
        if rng.random() < 0.2:
            del place[key]
    text = json.dumps(event, ensure_ascii=rng.random() < 0.5).encode(errors="backslashreplace")
    if rng.random() < odd_share / 2:
        # The key comes first or last, and may be a duplicate.
        entry = b'"%s": %s' % (rng.choice([*RAW_KEYS, b"unread", b"unread"]), rng.choice(RAW_VALUES))
        text = rng.choice([b"{%s, %s" % (entry, text[1:]), b"%s, %s}" % (text[:-1], entry)])
    if envelope == "cloudevents":
        data = rng.choice([b'"data": ' + text, b'"data_base64": "%s"' % base64.b64encode(text)])
        text = b'{"specversion": "1.0", "id": "e", %s}' % data
    if envelope == "debezium":
        text = b'{"op": "%c", "after": %s, "before": {"id": 1}}' % (rng.choice(b"ccudtx"), text)
    if rng.random() < odd_share / 4:
        return rng.choice([None, b"", b"[1]", b"null", text[:-9], text + b"x", b"\xef\xbb\xbf" + text, {"id": 1}])
    return text
