"""Tests which old events become the baseline: real history does, and a small or foreign batch does not."""

import numpy as np
import pytest

from monitor.core.times import DAY, HOUR, MINUTE, iso
from monitor.engine import commands
from monitor.windows import buckets
from tests.driver import START, records
from tests.scenario.checks.serving import STEP, Served, events, flip

LENGTH = 2 * HOUR
"""The length of the baseline. Live traffic has 7,200 predictions in that time."""
MONTH_AGO, YEAR_AGO = START - 30 * DAY, START - 365 * DAY


@pytest.fixture(autouse=True)
def compact_often(monkeypatch):
    """Makes buckets that are past retention and not pinned vanish soon, as they do in a busy daemon."""
    monkeypatch.setattr(buckets, "COMPACT_AT_BLOCKS", 2)


def dated(size, start, span=LENGTH, change=None, **fields):
    """Returns labelled predictions that are spread evenly over a span. They take nothing from a model's generator."""
    rows = events(np.random.default_rng(size), size, change=change)
    return [row | fields | {"ts": iso(start + at * span // size)} for at, row in enumerate(rows)]


def starts(model):
    return {baseline["start"] for baseline in model.model()["baseline"].values()}


def left_out(model):
    return [note for note in model.report()["notes"] if "left out of the baseline" in note]


def judged(model):
    """Returns what the checks make of the version `live`."""
    alerts = [(alert["name"], alert["version"], alert["started"], alert["ended"]) for alert in model.alerts()]
    return model.model()["baseline"], model.version("live")["watched"], alerts


def live_then_drop(model, old=()):
    model.serve(30 * MINUTE, version="live")
    model.feed(old)
    model.serve(20 * MINUTE, version="live")
    model.restart()
    model.serve(100 * MINUTE, version="live")
    model.serve(20 * MINUTE, flip(0.15), version="live")
    return judged(model)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("undisturbed")) as model:
        result = live_then_drop(model)
        assert "MetricDrop" in model.names(firing=True)
        assert not left_out(model)
        return result


@pytest.mark.parametrize(("size", "start", "version"), [(40, DAY, "live"), (8000, MONTH_AGO, "weak")])
def test_a_small_or_foreign_batch_changes_no_baseline_and_no_alert(tmp_path, undisturbed, size, start, version):
    with Served(tmp_path) as model:
        assert live_then_drop(model, dated(size, start, change=flip(0.3), version=version)) == undisturbed
        (note,) = left_out(model)
        assert f"{size:,} predictions" in note
        assert iso(start) in note


UNFIT = {
    "many in 1970": [(3000, DAY, LENGTH, "live")],
    "a burst": [(3000, MONTH_AGO, MINUTE, "live")],
    "a trickle": [(400, MONTH_AGO, LENGTH, "live")],
    "scattered": [(2000, MONTH_AGO, 2 * DAY, "live")],
    "a few just before": [(40, START - HOUR, MINUTE, "live")],
    "another version just before": [(3000, START - HOUR, HOUR, "weak")],
    "a canary in another version's history": [(3000, MONTH_AGO, LENGTH, "weak"), (80, MONTH_AGO, LENGTH, "live")],
}


@pytest.mark.parametrize("parts", UNFIT.values(), ids=UNFIT)
def test_history_that_cannot_stand_for_the_live_traffic_is_left_out(tmp_path, parts):
    old = [row for size, start, span, version in parts for row in dated(size, start, span, version=version)]
    with Served(tmp_path) as model:
        model.serve(30 * MINUTE, version="live")
        model.feed(old)
        model.serve(STEP, version="live")
        assert starts(model) == {iso(START)}
        assert f"{len(old):,} predictions" in left_out(model)[0]


def test_a_version_that_still_has_a_little_traffic_does_not_bring_its_history_in(tmp_path):
    with Served(tmp_path) as model:
        model.feed(dated(30, START, 1, version="weak"))
        model.serve(STEP, version="live")
        model.feed(dated(8000, MONTH_AGO, version="weak"))
        model.serve(STEP, version="live")
        assert starts(model) == {iso(START)}


@pytest.mark.parametrize(
    ("order", "live_first"), [("oldest first", False), ("newest first", True), ("shuffled", False)]
)
def test_history_past_retention_counts_whole_in_any_order_despite_junk_and_restarts(tmp_path, order, live_first):
    rows = dated(40, DAY) + dated(100, YEAR_AGO - 9 * DAY) + dated(9000, YEAR_AGO, 3 * HOUR)
    if order == "newest first":
        rows.reverse()
    elif order == "shuffled":
        np.random.default_rng(0).shuffle(rows)
    with Served(tmp_path) as model:
        model.serve(30 * MINUTE * live_first)
        for first in range(0, len(rows), 700):
            model.feed(rows[first : first + 700], at=model.now + MINUTE // 4)
            if first % 2800 == 0:
                model.restart()
        for wait in (STEP, 2 * LENGTH):
            model.advance(model.now + wait)
            inputs = model.model()["baseline"]["inputs"]
            assert (inputs["start"], inputs["state"], inputs["predictions"]) == (iso(YEAR_AGO), "complete", 6000)
            assert "140 predictions" in left_out(model)[0]
            model.serve(10 * MINUTE)
        assert starts(model) == {iso(YEAR_AGO)}


def test_history_of_several_versions_counts_from_where_the_live_one_began(tmp_path):
    own = dated(6000, MONTH_AGO, version="live")
    with Served(tmp_path) as model:
        model.serve(10 * MINUTE, version="live")
        model.feed(dated(9000, MONTH_AGO - 3 * HOUR, 3 * HOUR, flip(0.3), version="weak") + own)
        model.serve(10 * MINUTE, version="live")
        right = np.mean([row["label"] == (row["score"] >= 0.5) for row in own])
        assert starts(model) == {iso(MONTH_AGO)}
        assert model.version("live")["watched"]["10m"]["accuracy"]["baseline"] == pytest.approx(right)


def test_a_version_that_is_deployed_after_history_was_sent_is_held_against_it(tmp_path):
    with Served(tmp_path) as model:
        model.feed(dated(6000, MONTH_AGO, version="good"))
        model.learn(change=flip(0.3), version="bad")
        assert starts(model) == {iso(MONTH_AGO)}
        assert {(alert["version"], alert["ending"]) for alert in model.alerts("MetricDrop")} == {("bad", "persisted")}


@pytest.mark.parametrize(
    ("size", "start", "way"), [(40, DAY, "sent"), (3000, MONTH_AGO, "backlog"), (40, DAY, "backlog in one batch")]
)
def test_a_burst_that_comes_first_gives_way_to_the_live_traffic(tmp_path, size, start, way):
    burst = dated(size, start, MINUTE)
    with Served(tmp_path) as model:
        if way == "sent":
            model.feed(burst)
        elif way == "backlog":
            model.feed(burst, at=start + MINUTE, wall=START)
            model.advance(START)
        else:
            arrivals = [start + MINUTE] * size + [START]
            model.ingest(model.decoder.decode(records("prediction", burst + dated(1, START), arrivals)), START)
        model.learn(size=100)
        assert starts(model) == {iso(START)}
        assert model.model()["baseline"]["outcomes"]["predictions"] == 2400 + (way == "backlog in one batch")
        assert left_out(model)


def test_short_history_that_gives_way_does_not_make_an_incident_normal(tmp_path):
    with Served(tmp_path) as model:
        model.feed(dated(2400, MONTH_AGO, 40 * MINUTE))
        model.serve(30 * MINUTE)
        assert starts(model) == {iso(MONTH_AGO)}
        model.serve(2 * HOUR, flip(0.3))
        assert starts(model) == {iso(START)}
        assert model.notified == ["critical"]
        assert model.version()["watched"]["10m"]["accuracy"]["baseline"] > 0.85


def test_a_reset_takes_the_history_that_was_left_out(tmp_path):
    with Served(tmp_path) as model:
        model.serve(10 * MINUTE, version="live")
        model.feed(dated(3000, YEAR_AGO, version="other"))
        model.learn(version="live")
        commands.reset_baseline(model.engine, "m", YEAR_AGO, None)
        model.serve(30 * MINUTE, version="live")
        assert (model.model()["baseline"]["outcomes"]["predictions"], left_out(model)) == (3000, [])


def test_history_that_comes_too_late_is_noted_until_retention_has_passed(tmp_path):
    with Served.learned(tmp_path) as model:
        model.feed(dated(6000, YEAR_AGO))
        model.serve(30 * MINUTE)
        assert starts(model) == {iso(START)}
        assert "6,000 predictions" in left_out(model)[0]
        model.advance(START + 100 * DAY)
        model.serve(10 * MINUTE)
        assert not left_out(model)


@pytest.mark.parametrize(("size", "span", "taken"), [(40, HOUR, False), (40, 7 * DAY, False), (168, 7 * DAY, True)])
def test_a_week_of_24_predictions_a_day(tmp_path, size, span, taken):
    with Served(tmp_path, bucket="1h", windows=["2d"], baseline="7d") as model:
        for day in range(8):
            model.feed(dated(24, START + day * DAY, 1), at=START + day * DAY)
            if day == 2:
                model.feed(dated(size, MONTH_AGO, span))
        assert starts(model) == {iso(MONTH_AGO if taken else START)}
