"""The decoder accepts each way of writing a field, and names the reason for each reject."""

import json
import math
import time
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor.config.fields import EVENT_FIELDS
from monitor.config.model import ModelSettings
from monitor.config.source import Time
from monitor.ingest import timestamps
from monitor.ingest.decoder import Decoder
from tests.driver import START, Driver, column, records

NOON = 1_772_366_400
"""2026-03-01T12:00:00Z, in seconds."""
GOOD = {"id": "a", "score": 0.5, "prediction": 1, "label": 1}


def decode(events, kind="prediction", models=None, **settings):
    models = models or {"m": {"task": "binary"} | settings}
    decoder = Decoder({name: ModelSettings.model_validate(model) for name, model in models.items()})
    return decoder.decode(records(kind, events, START))


@pytest.mark.parametrize(
    ("first", "second", "joins"),
    [
        (7, "7", True),
        (7.0, 7, True),
        (7, "007", False),
        ("a", "A", False),
        (10**30, str(10**30), True),
        (2**53, 2**53 + 1, False),
        (10**30, 10**30 + 1, False),
    ],
)
def test_ids_are_compared_as_text(tmp_path, first, second, joins):
    with Driver(tmp_path, {"task": "binary"}) as driver:
        assert driver.feed([{"id": first, "score": 0.9}], [{"id": second, "label": 1}]) == {"accepted": 2}
        assert driver.total()["labelled"] == joins


def test_an_id_of_several_fields_keeps_them_apart():
    pairs = [(1, 23), ("1", "23"), (12, 3), (1, None)]
    batch = decode([{"a": a, "b": b, "score": 0.5} for a, b in pairs], fields={"id": ["a", "b"]})
    first, same, other = column(batch, "id_hi")
    assert first == same != other
    assert [reject.detail for reject in batch.rejects] == ["the prediction has no a and b"]


@pytest.fixture
def in_new_york(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5EDT")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("in_new_york")
def test_times_in_every_form_are_utc_whatever_the_local_zone():
    assert time.timezone == 5 * 3600
    texts = ["2026-03-01T12:00:00Z", "2026-03-01T12:00", "2026-03-01 12:00:00", "2026-03-01 12:00:00 UTC"]
    texts += ["2026-03-01T17:30:00+05:30", "2026-03-01 09:00:00-03", "20260301T120000Z"]
    epochs = [NOON * 1000**power for power in range(4)]
    forms = dict.fromkeys([*texts, *epochs, *map(str, epochs)], 0)
    forms |= dict.fromkeys([NOON + 0.25, f"{NOON}.25", "2026-03-01T12:00:00.250000000Z"], 250_000)
    forms |= dict.fromkeys(["2026-03-01", "20260301"], -12 * 3600 * 10**6)
    times = column(decode([GOOD | {"ts": form} for form in forms]), "ts")
    assert {form: ts - NOON * 10**6 for form, ts in zip(forms, times, strict=True)} == forms


def test_an_event_without_a_time_takes_its_arrival():
    assert column(decode([GOOD, *(GOOD | {"ts": ts} for ts in (None, "", "NaT", math.nan))]), "ts") == [START] * 5


@pytest.mark.parametrize(
    ("settings", "labels", "expected"),
    [
        ({}, [1, 1.0, "1", True, "TRUE", " yes", 0, "0.0", False, "f"], [1] * 6 + [0] * 4),
        ({"classes": ["legit", "fraud"]}, ["fraud", "Fraud ", True, "legit", 0], [1, 1, 1, 0, 0]),
        ({"classes": [1, 0]}, [0, "0", 1], [1, 1, 0]),
        ({"classes": [-1, 1]}, [-1, "-1.0", 1], [0, 0, 1]),
        ({"task": "regression"}, [0, -2.5, "1e3", " 7 "], [0, -2.5, 1000, 7]),
    ],
)
def test_labels(settings, labels, expected):
    batch = decode([{"id": 1, "label": label} for label in labels], "outcome", **settings)
    assert column(batch, "value", "outcome_fields") == expected


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_an_absent_label_is_no_error_and_no_zero(tmp_path, task):
    with Driver(tmp_path, {"task": task}) as driver:
        driver.feed([{"id": at, "prediction": 1} for at in range(4)])
        outcomes = [{"id": at, "label": label} for at, label in enumerate([None, "", "NA", math.nan])]
        assert driver.feed(outcomes=outcomes) == {"accepted": 4}
        assert driver.total()["labelled"] == 0


def test_the_class_served_wins_over_the_versions_threshold():
    given = [{"version": "v1"}, {"version": 2}, {"version": 2, "prediction": 1}, {"version": "v1", "prediction": 0}]
    batch = decode([{"id": 1, "score": 0.3} | fields for fields in given], threshold={"v1": 0.3, "2": 0.8})
    assert column(batch, "served") == [1, 0, 1, 0]


def test_fields_are_found_by_path_or_ignored():
    event = {"txn": {"id": "a"}, "outputs": [{"data": [0.9]}], "prediction": "junk"}
    fields = {"id": "txn.id", "score": "outputs[0].data[0]", "prediction": None}
    batch = decode([event, {"txn.id": "a", "outputs[0].data[0]": 0.2}, event | {"outputs": []}], fields=fields)
    assert column(batch, "output") == [[0.9], [0.2]]
    assert column(batch, "id_hi") == column(decode([GOOD]), "id_hi") * 2
    assert [reject.reason for reject in batch.rejects] == ["missing_output"]


def test_a_segment_is_looked_up_in_three_places_and_may_be_missing():
    present = [{"features": {"c": "BR"}, "c": "no"}, {"segments": {"c": "NA"}}, {"c": 5.0}, {"c": True}]
    missing = [{}, {"features": None}, *({"c": value} for value in (None, "", math.nan, math.inf))]
    batch = decode([GOOD | {"d": "x"} | fields for fields in present + missing], segments=["c", "d"])
    assert column(batch, "segment_0") == ["BR", "NA", "5", "true"] + ["__missing__"] * 6
    assert column(batch, "segment_1") == ["x"] * 10


def test_invisible_differences_do_not_split_a_segment():
    spellings = ["São Paulo", " São Paulo\t", "São\xa0Paulo", "Sa\u0303o Paulo"]
    assert column(decode([GOOD | {"c": text} for text in spellings], segments="c"), "segment_0") == ["São Paulo"] * 4


def test_features_come_before_segments():
    event = GOOD | {"features": {"c": "first"}, "segments": {"c": "second"}}
    assert column(decode([event], segments="c"), "segment_0") == ["first"]


@pytest.mark.parametrize(
    ("kind", "event", "reason", "words"),
    [
        ("prediction", b'{"id":', "invalid_json", "not JSON"),
        ("prediction", b"\xff\xfe", "invalid_json", "not JSON"),
        ("prediction", b'{"id": "\\ud800", "score": 0.5}', "invalid_json", "not JSON"),
        ("prediction", b"[]", "not_an_object", "one JSON object"),
        ("prediction", GOOD | {"model": "other"}, "unknown_model", "'other' is not configured; the models are m"),
        ("prediction", GOOD | {"id": ""}, "missing_id", "no id"),
        ("prediction", GOOD | {"id": 1.5}, "bad_id", "1.5"),
        ("prediction", GOOD | {"id": True}, "bad_id", "True"),
        ("prediction", GOOD | {"id": 1e19}, "bad_id", "lost digits"),
        ("prediction", GOOD | {"ts": "01/02/2026"}, "bad_ts", "01/02/2026"),
        ("prediction", GOOD | {"ts": "0001-01-01"}, "bad_ts", "between the years"),
        ("prediction", GOOD | {"score": 1.01}, "bad_score", "from 0 to 1"),
        ("prediction", GOOD | {"score": "high"}, "bad_score", "'high' is not a number"),
        ("prediction", GOOD | {"prediction": 0.7}, "bad_prediction", "`classes`"),
        ("prediction", {"id": 1, "score": math.nan}, "missing_output", "no score or prediction"),
        ("outcome", GOOD | {"label": 2}, "bad_label", "`classes` (0, 1)"),
        ("outcome", GOOD | {"retract": "maybe"}, "bad_retract", "maybe"),
        ("outcome", {"id": 1, "truth": 1}, "missing_label", "no label"),
    ],
)
def test_a_bad_event_is_rejected_with_its_cause_and_holds_up_no_other(kind, event, reason, words):
    batch = decode([GOOD, event, None, GOOD], kind)
    (reject,) = batch.rejects
    assert (reject.kind, reject.origin, reject.reason, batch.skipped) == (kind, "record 1", reason, 1)
    assert words in reject.detail
    assert column(batch, "position", "outcome_fields") == [0, 3]


def test_among_several_models_an_event_must_name_its_own():
    events = [GOOD | {"model": "a"}, GOOD, GOOD | {"meta": {"name": "b"}}]
    batch = decode(
        events, models={"a": {"task": "binary"}, "b": {"task": "regression", "fields": {"model": "meta.name"}}}
    )
    assert [(name, found.predictions["position"].to_pylist()) for name, found in batch.events] == [
        ("a", [0]),
        ("b", [2]),
    ]
    assert [reject.detail for reject in batch.rejects] == ["the event names no model; the models are a, b"]


SCALARS = st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=9)
ANYTHING = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.sampled_from(["c", "tip"]), SCALARS)
CHANGES = st.dictionaries(st.sampled_from([*EVENT_FIELDS, "c", "tip", "features", "values"]), ANYTHING, max_size=3)


@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.parametrize(("kind", "table"), [("prediction", "predictions"), ("outcome", "outcome_fields")])
@given(changes=st.lists(CHANGES, max_size=8))
def test_any_event_is_either_taken_or_rejected(task, kind, table, changes):
    batch = decode([GOOD | change for change in changes], kind, task=task, segments="c", values="tip")
    rejected = [int(reject.origin.split()[1]) for reject in batch.rejects]
    assert sorted([*set(column(batch, "position", table)), *rejected]) == list(range(len(changes)))


def _iso_texts(offsets):
    years = st.integers(1890, 2300) | st.integers(2020, 2030)
    times = st.builds(lambda time, year: time.replace(year=year, day=min(time.day, 28)), st.datetimes(), years)
    spelt = st.builds(datetime.isoformat, times, st.sampled_from("T "), st.sampled_from(["minutes", "auto"]))
    return st.builds(str.__add__, spelt, st.sampled_from(offsets))


@given(
    st.one_of(
        st.lists(times, min_size=1, max_size=4)
        for times in (
            _iso_texts(["Z", "+05:30", "-0800", "+02"]),
            _iso_texts(["", "789"]),
            _iso_texts(["", "Z", "789Z", "+24:00"]),
            *(st.integers(10**size // 2000, 10**size * 2) for size in (11, 14, 17, 19)),
            *(st.floats(10**size / 2000, 10**size * 2) for size in (11, 14, 17)),
        )
    ),
    st.sampled_from([None, "Asia/Tokyo"]),
)
@settings(max_examples=500)
def test_a_column_of_times_reads_as_each_does_alone(values, zone):
    found = timestamps.parse_column(values, Time(zone=zone))
    assert found is None or found.tolist() == [*map(timestamps.timestamp_parser(Time(zone=zone)), values)]


@pytest.mark.parametrize("unit", ["d", "s", "ms", "us", "ns"])
def test_whole_numbers_in_a_given_unit_read_as_each_does_alone(unit):
    time, read_as_columns = Time(format=unit), 0
    for number in (sign * (10**power + 7) for power in range(21) for sign in (1, -1)):
        if (found := timestamps.parse_column([number], time)) is not None:
            assert found.tolist() == [timestamps.timestamp_parser(time)(number)]
            read_as_columns += 1
    assert read_as_columns >= 5


@pytest.mark.parametrize(
    "noon", ["2026-03-01T12:00:00Z", "2026-03-01 12:00:00.000000000", NOON, NOON * 1000, NOON * 10**9, float(NOON)]
)
def test_the_usual_times_are_read_as_a_column(noon):
    assert timestamps.parse_column([noon] * 2, Time()).tolist() == [NOON * 10**6] * 2


def test_a_path_takes_one_key_of_every_object_in_a_list():
    slate = [{"sku": "a", "rank": 1}, {"sku": 7, "rank": 2}]
    given = [slate, json.dumps(slate), [{"rank": 1}], "a", None]
    ranking = {"task": "ranking", "k": [2]}
    batch = decode(
        [{"id": 1, "page": {"slate": each}} for each in given], **ranking, fields={"items": "page.slate[*].sku"}
    )
    assert column(batch, "output") == column(decode([{"id": 1, "items": ["a", "7"]}], **ranking), "output") * 2
    assert [reject.reason for reject in batch.rejects] == ["bad_items", "missing_output", "missing_output"]
    assert "add [*] and its id's key" in decode([{"id": 1, "items": slate}], **ranking).rejects[0].detail
