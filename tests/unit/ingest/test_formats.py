"""Events in other formats and layouts give the same report as the plain events that they stand for."""

import base64
import json
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError
from sklearn import metrics

from monitor.config.model import ModelSettings
from monitor.config.source import Time
from monitor.core.times import DAY, HOUR, MINUTE, iso
from monitor.ingest.batch import Batch
from monitor.ingest.timestamps import parse_timestamp, timestamp_parser
from tests.driver import START, Driver, alike, printed, records

BINARY = {"task": "binary", "segments": ["country"]}
SIZE = 60
_random = np.random.default_rng(0)
PREDICTIONS = [
    {
        "id": f"t{at}",
        "ts": START + at * MINUTE,
        "score": round(_random.random(), 3),
        "country": "BR" if at % 3 else "DE",
    }
    for at in range(SIZE)
]
OUTCOMES = [
    {"id": row["id"], "ts": row["ts"] + HOUR, "label": int(_random.random() < row["score"])} for row in PREDICTIONS
]


def without(row, *keys):
    return {key: value for key, value in row.items() if key not in keys}


def reported(folder, settings, *parts):
    """Return the report after ingesting the parts. Each part is a kind, its messages, and other fields of `Records`."""
    with Driver(folder, settings) as driver:
        batch = Batch()
        for kind, messages, more in parts:
            batch.extend(driver.decoder.decode(replace(records(kind, messages, START + 3 * HOUR), **more)))
        driver.ingest(batch, START + DAY)
        return driver.report()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return reported(
        tmp_path_factory.mktemp("plain"), BINARY, ("prediction", PREDICTIONS, {}), ("outcome", OUTCOMES, {})
    )


def cloudevent(row, **attributes):
    return {"specversion": "1.0", "type": "com.example.event", "source": "/x", "time": iso(row["ts"])} | attributes


def test_structured_cloudevents(tmp_path, plain):
    predictions = [cloudevent(row, id=row["id"], data=without(row, "id", "ts")) for row in PREDICTIONS]
    outcomes = [
        cloudevent(row, id=f"e{at}", subject=row["id"], data_base64=base64.b64encode(body).decode())
        for at, row in enumerate(OUTCOMES)
        for body in [json.dumps({"label": row["label"]}).encode()]
    ]
    settings = BINARY | {kind: {"format": "cloudevents"} for kind in ("predictions", "outcomes")}
    assert reported(tmp_path, settings, ("prediction", predictions, {}), ("outcome", outcomes, {})) == alike(plain)


def test_binary_cloudevents_of_both_kinds_on_one_topic(tmp_path, plain):
    rows = [
        *((row, "scored") for row in PREDICTIONS),
        *((row, "settled") for row in OUTCOMES),
        (PREDICTIONS[0], "viewed"),
    ]
    headers = [
        {f"ce_{key}": text for key, text in cloudevent(row, id=row["id"], type=kind).items()} for row, kind in rows
    ]
    source = {"format": "cloudevents", "topics": "all"}
    settings = BINARY | {
        "predictions": source | {"where": {"$envelope.type": "scored"}},
        "outcomes": source | {"where": {"$headers.ce_type": ["settled", "closed"]}},
    }
    more = {"kind": None, "topic": "all", "envelope": lambda at: (None, headers[at])}
    messages = [without(row, "id", "ts") for row, _ in rows]
    with Driver(tmp_path, settings) as driver:
        batch = driver.decoder.decode(replace(records("prediction", messages, START + 3 * HOUR), **more))
        assert driver.ingest(batch, START + DAY) == {"accepted": 2 * SIZE, "skipped": 1}
        assert driver.report()["models"] == alike(plain["models"])


def change(operation, row, wrapped=False):
    image = without(row, "ts")
    body = {"before": image if operation == "d" else None, "after": None if operation == "d" else image}
    body |= {"source": {"connector": "postgresql", "ts_ms": row["ts"] // 1000}, "op": operation, "ts_ms": 0}
    return {"schema": {"type": "struct"}, "payload": body} if wrapped else body


def test_debezium_rows_with_updates_and_deletes(tmp_path, plain):
    settings = BINARY | {kind: {"format": "debezium"} for kind in ("predictions", "outcomes")}
    predictions = [change("r" if at % 2 else "c", row, wrapped=at < 9) for at, row in enumerate(PREDICTIONS)]
    mistaken = [change("c", row | {"label": 1 - row["label"], "ts": row["ts"] - MINUTE}) for row in OUTCOMES[:9]]
    outcomes = mistaken + [change("u" if at < 9 else "c", row) for at, row in enumerate(OUTCOMES)]
    found = reported(tmp_path / "a", settings, ("prediction", predictions, {}), ("outcome", outcomes, {}))
    assert found["models"] == alike(plain["models"])

    deleted = [change("d", OUTCOMES[0] | {"ts": OUTCOMES[0]["ts"] + MINUTE}), None, {"op": "t"}, OUTCOMES[1]]
    parts = ("prediction", [*predictions, change("d", PREDICTIONS[5])], {}), ("outcome", outcomes + deleted, {})
    found = reported(tmp_path / "b", settings, *parts)
    total = found["models"]["m"]["versions"]["default"]["total"]
    assert (total["predictions"], total["labelled"]) == (SIZE, SIZE - 1)
    assert (found["events"]["skipped"], found["events"]["rejected_by_reason"]) == (3, {"bad_envelope": 1})


@pytest.mark.parametrize("filler", [None, 0, "1970-01-01T00:00:00.000000Z"])
def test_a_deleted_debezium_row_with_its_key_alone_retracts(tmp_path, filler):
    settings = BINARY | {"outcomes": {"format": "debezium", "where": {"kind": "chargeback"}}}
    deleted = change("d", OUTCOMES[0] | {"ts": OUTCOMES[0]["ts"] + MINUTE}, wrapped=False)
    deleted["before"] = {"id": OUTCOMES[0]["id"], "ts": filler, "kind": "", "label": 0}
    outcomes = [change("c", row | {"kind": "chargeback"}) for row in OUTCOMES]
    found = reported(tmp_path, settings, ("prediction", PREDICTIONS, {}), ("outcome", [*outcomes, deleted], {}))
    assert found["models"]["m"]["versions"]["default"]["total"]["labelled"] == SIZE - 1


def test_debeziums_dates_are_days():
    assert iso(parse_timestamp(20_718, Time(format="d").format)) == "2026-09-22T00:00:00Z"


def test_paths_times_and_words_of_each_kinds_own(tmp_path, plain):
    predictions = [
        {"txn": {"id": row["id"], "country": row["country"]}, "at": row["ts"] // 10**6, "out": [row["score"]]}
        for row in PREDICTIONS
    ]
    outcomes = [
        {"status": ["Paid", "chargeback"][row["label"]], "at": iso(row["ts"] + HOUR)[:16].replace("-", "|")}
        for row in OUTCOMES
    ]
    settings = BINARY | {
        "fields": {"ts": "at", "id": "txn.id", "score": "out[0]", "country": "txn.country"},
        "outcomes": {
            "fields": {"id": "$key.txn", "label": "status"},
            "time": {"format": "%Y|%m|%dT%H:%M", "zone": "Europe/Berlin"},
            "label": {"paid": "0", "chargeback": "1", "open": None},
        },
    }
    keys = {"envelope": lambda at: ({"txn": OUTCOMES[at % SIZE]["id"]}, {})}
    others = [{"status": "open"}, {"status": "refund"}]
    found = reported(tmp_path, settings, ("prediction", predictions, {}), ("outcome", outcomes + others, keys))
    assert found["models"]["m"]["versions"] == alike(plain["models"]["m"]["versions"])
    assert found["events"]["rejected_by_reason"] == {"bad_label": 1}


def test_one_chargeback_is_a_positive_for_each_model_that_reads_its_topic(tmp_path):
    def model(name):
        return {"task": "binary", "predictions": {"topics": name}, "outcomes": {"topics": "disputes", "label": "1"}}

    parts = [("prediction", PREDICTIONS, {"topic": name}) for name in ("a", "b")]
    disputes = [{"id": "t1"}, {"id": "t2", "model": "b"}, {"id": "t3"}, {"id": "t3", "retract": True}]
    settings = {"models": {"a": model("a"), "b": model("b"), "c": {"task": "binary"}}}
    found = reported(tmp_path, settings, *parts, ("outcome", disputes, {"topic": "disputes"}))["models"]
    totals = [found[name]["versions"]["default"]["total"] for name in "ab"]
    assert [(each["predictions"], each["labelled"]) for each in totals] == [(SIZE, 1), (SIZE, 2)]
    assert (totals[0]["metrics"]["positive_rate"]["value"], found["c"]["versions"]) == (1, {})


@pytest.mark.parametrize(
    ("time", "written"),
    [
        *(
            ({}, text)
            for text in ("2026/03/04 14:05", "4 Mar 2026 2:05 PM", "04.03.2026 14:05", "March 4, 2026 15:05 +0100")
        ),
        ({}, "Wed Mar 04 2026 19:05:00 GMT+0500 (Pakistan Standard Time)"),
        ({}, "Wed, 04 Mar 2026 14:05:00 GMT"),
        ({"zone": "America/New_York"}, "2026-03-04 09:05"),
        ({"zone": "America/New_York"}, "2026-03-04T14:05Z"),
        ({"format": "%m/%d/%y %H:%M"}, "03/04/26 14:05"),
        ({"format": "%Y%m%d%H%M"}, 202603041405),
        ({"format": "ms"}, "1772633100000"),
    ],
)
def test_spellings_of_a_time(time, written):
    assert iso(timestamp_parser(Time(**time))(written)) == "2026-03-04T14:05:00Z"


@pytest.mark.parametrize(
    ("time", "written", "message"),
    [
        ({}, "25/03/2026", "time: {format"),
        ({}, "4 Mar 2026 14:05 CST", "CST"),
        ({}, "14:05", "not a time"),
        ({}, "1.2.10", "not a time"),
        ({}, "March 2026", "not a time"),
        ({"format": "%d/%m/%Y"}, "03/25/2026", "does not fit"),
        ({"format": "s"}, 1772633100000, "if it is in s"),
    ],
)
def test_a_time_that_is_unclear_is_refused(time, written, message):
    with pytest.raises(ValueError, match=message):
        timestamp_parser(Time(**time))(written)


@pytest.mark.parametrize(
    ("scores", "threshold", "of"),
    [([0, 1000], 650, lambda z: (500 + 90 * z).round()), ("unbounded", 1.5, lambda z: 3 * z)],
)
def test_scores_that_are_no_probabilities(tmp_path, scores, threshold, of):
    label = _random.random(2000) < 0.3
    score = of(_random.normal(1.2 * label))
    with Driver(tmp_path, {"task": "binary", "scores": scores, "threshold": threshold}) as driver:
        driver.feed([{"id": at, "score": score[at], "label": int(label[at])} for at in range(2000)])
        total = driver.total()
        assert "calibration: score" not in printed(driver.report())
    found = {name: figure["value"] for name, figure in total["metrics"].items()}
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(label, score), abs=1e-4)
    assert found["recall"] == metrics.recall_score(label, score >= threshold)
    assert [found[name] for name in ("log_loss", "brier", "calibration_error", "calibration_ratio")] == [None] * 4
    for row in [*total["thresholds"], total["best_thresholds"]["f1"]]:
        assert (row["tp"], row["fp"]) == tuple(
            np.sum((score >= row["threshold"]) & of_class) for of_class in (label, ~label)
        )
    for each in total["histograms"]["score_of_positives"][1:-1]:
        assert each["count"] == np.sum(label & (score >= each["start"]) & (score < each["end"]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scores": [5, 1]}, "the lowest and the highest"),
        ({"threshold": 500}, "or else set `scores`"),
        ({"scores": "unbounded", "alerts": [{"metric": "log_loss", "above": 1}]}, "no metric 'log_loss'"),
        ({"outcomes": {"label": "fraud"}}, "not one of the `classes`"),
        ({"outcomes": {"fields": {"lable": "x"}}}, "not a field"),
        ({"time": {"zone": "Mars/Olympus"}}, "not a time zone"),
        ({"time": {"format": "dd/mm/yyyy"}}, "a pattern with a whole date"),
    ],
)
def test_wrong_settings(settings, message):
    with pytest.raises(ValidationError, match=message):
        ModelSettings.model_validate({"task": "binary"} | settings)


def test_filters_and_maps_take_any_spelling_and_a_deleted_rows_key_passes_them(tmp_path):
    source = {"format": "debezium", "where": {"live": "true"}, "label": {"1": "0", "2": "1"}}
    outcomes = [
        change("c", row | {"live": "True", "label": ["1.0", 2.0][at % 2]}) for at, row in enumerate(OUTCOMES[:5])
    ]
    outcomes += [change("c", OUTCOMES[5] | {"live": False}), change("d", {"id": "t0", "ts": START + 2 * HOUR})]
    found = reported(
        tmp_path, BINARY | {"outcomes": source}, ("prediction", PREDICTIONS, {}), ("outcome", outcomes, {})
    )
    rate = found["models"]["m"]["versions"]["default"]["total"]["metrics"]["positive_rate"]
    assert (rate["n"], rate["value"], found["events"]["skipped"]) == (4, 0.5, 1)
