"""Tests the real-stream benchmark: its scores on hand-made reports, and its injections on a made-up stream."""

import argparse
import csv
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import combinations, pairwise

import numpy as np
import pytest

from benchmarks.real import run, scoring
from benchmarks.real.faults import BREAKS, Fault, inject, plan_broken_features, plan_severe_faults
from benchmarks.real.scoring import Period
from benchmarks.real.streams import Stream, write_events
from monitor.core.times import DAY, HOUR
from tests import data

WEEK = Period(10 * DAY, 17 * DAY)
ONSETS = Period(0, WEEK.end)
FEATURES = {"size": "numeric", "age": "numeric", "weight": "numeric", "city": "categorical", "flag": "categorical"}


def at(day):
    return (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(days=day)).isoformat().replace("+00:00", "Z")


def alert(id_, started, ended=None, name="MetricDrop", severity="critical", **others):
    times = {"started": at(started), "ended": None if ended is None else at(ended)}
    about = {"name": name, "metric": None, "feature": None, "segment": None, "onset": None}
    return {"id": id_, "incident": id_, "severity": severity, **times, **about, **others}


def sent(day, *alerts, status="firing"):
    first = {key: alerts[0][key] for key in ("incident", "severity")}
    return {"time": at(day), "status": status, "alerts": [each["id"] for each in alerts], **first}


def report(*alerts, notifications=None):
    """Unless `notifications` are given, each alert is notified as it starts."""
    if notifications is None:
        notifications = [sent(0, each) | {"time": each["started"]} for each in alerts]
    return {"alerts": list(alerts), "notifications": notifications}


def test_noise_counts_incidents_and_the_union_of_their_time():
    alerts = [
        alert("a", 0, 6, "FeatureDrift", "warning"),
        alert("b", 3, 9, incident="a"),
        alert("c", 4, 5, incident="a"),
        alert("d", 20, 50, "MetricDecay", "info"),
        alert("e", 57, None, "LabelDrift", "warning"),
        alert("after the last prediction", 61),
    ]
    noise = scoring.noise(report(*alerts), Period(0, 60 * DAY), [])
    assert noise == scoring.Noise(months=2, critical=1, pages=2, notified=3, firing=0.2, paging=0.1, gaps=0)
    assert scoring.noise(report(*alerts, notifications=[]), Period(0, 60 * DAY), []).notified == 0


def test_silence_is_set_aside_only_in_a_real_gap():
    hours = [day * 24 + hour for day in range(30) if day != 10 for hour in range(6, 24)]
    gaps = scoring.real_gaps(np.array(hours) * HOUR)
    assert gaps == [Period(10 * DAY - HOUR, 11 * DAY + 6 * HOUR + 1)]
    alerts = alert("gap", 10.5, 12, "NoPredictions"), alert("night", 20.125, 23.125, "NoPredictions")
    noise = scoring.noise(report(*alerts, alert("drop", 10.5, 13.5)), Period(0, 30 * DAY), gaps)
    assert (noise.gaps, noise.critical, noise.notified, noise.firing) == (1, 2, 2, 0.2)


@pytest.mark.parametrize(
    ("faulty", "control", "caught"),
    [
        pytest.param([alert("a", 12)], [], True, id="a new page"),
        pytest.param([alert("a", 9)], [], False, id="before the week"),
        pytest.param([alert("a", 17)], [], False, id="after the week"),
        pytest.param([alert("a", 12, severity="warning")], [], False, id="a warning"),
        pytest.param([alert("a", 12, name="NoPredictions")], [], False, id="no drop"),
        pytest.param([alert("a", 12)], [alert("b", 12)], False, id="fires anyway"),
        pytest.param([alert("a", 12)], [alert("b", 5)], False, id="was firing anyway"),
        pytest.param([alert("a", 12)], [alert("b", 12.5)], False, id="hours earlier than anyway"),
        pytest.param([alert("a", 12)], [alert("b", 15)], True, id="days earlier than anyway"),
        pytest.param([alert("a", 12)], [alert("b", 5, 11)], True, id="the control's alert is over"),
        pytest.param([alert("a", 12)], [alert("b", 12, segment={"city": "x"})], True, id="another segment's alert"),
    ],
)
def test_a_fault_is_caught_only_by_a_page_that_it_caused(faulty, control, caught):
    assert scoring.paged(report(*faulty), report(*control), WEEK, ONSETS) is caught


def test_a_drop_that_joins_an_open_incident_counts_only_if_it_is_announced():
    old, new = alert("a", 5, metric="mae"), alert("b", 12, metric="rmse", incident="a")
    assert not scoring.paged(report(old, new, notifications=[sent(5, old)]), report(old), WEEK, ONSETS)
    assert scoring.already_firing(report(old), WEEK)
    worse = report(old, notifications=[sent(5, old), sent(12, old, status="worse")])
    assert scoring.paged(worse, report(old), WEEK, ONSETS)
    assert not scoring.paged(worse, worse, WEEK, ONSETS)
    resolved = report(old, notifications=[sent(5, old), sent(12, old, status="resolved")])
    assert not scoring.paged(resolved, report(old), WEEK, ONSETS)


def test_a_late_page_belongs_to_the_fault_in_which_its_drop_began():
    late = report(alert("a", 12, onset=at(2)))
    earlier_fault_ends = 4 * DAY
    assert not scoring.paged(late, report(), WEEK, Period(earlier_fault_ends, WEEK.end))
    assert scoring.paged(late, report(), Period(earlier_fault_ends, 20 * DAY), Period(0, earlier_fault_ends))
    assert scoring.paged(report(alert("a", 12, onset=at(9))), report(), WEEK, Period(earlier_fault_ends, WEEK.end))


def test_replays_must_agree_before_the_first_fault():
    assert scoring.agree_before(report(alert("a", 5), alert("b", 12)), report(alert("a", 5)), WEEK.start)
    assert not scoring.agree_before(report(alert("a", 5)), report(), WEEK.start)


def test_a_broken_feature_is_caught_only_by_a_new_alert_about_it():
    def about(feature, started, name="FeatureDrift", severity="warning"):
        return report(alert("a", started, None, name, severity, feature=feature))

    assert scoring.alerted(about("size", 12), report(), WEEK, "size")
    assert scoring.alerted(about("size", 12, "FeatureBroken"), about("size", 5), WEEK, "size")
    assert not scoring.alerted(about("size", 12), about("size", 12), WEEK, "size")
    assert not scoring.alerted(about("age", 12), report(), WEEK, "size")
    assert not scoring.alerted(about("size", 12, severity="info"), report(), WEEK, "size")
    for day in (9, 17):
        assert not scoring.alerted(about("size", day), report(), WEEK, "size")


@pytest.fixture
def stream():
    """A year of hourly rows, with no traffic from day 200 to day 210."""
    ts = np.array([hour * HOUR for hour in range(365 * 24) if not 200 <= hour / 24 < 210])
    rows = np.arange(len(ts))
    columns = {"prediction": rows + 2, "label": rows, "size": rows % 50, "age": rows % 7, "weight": rows % 9}
    columns |= {"city": rows % 5, "flag": rows % 10 == 0}
    return Stream(ts, {name: cells.astype(str).astype(object) for name, cells in columns.items()})


def injected(stream, kind, column):
    """Returns the week's cells before and after the fault, having checked that nothing else changed."""
    before = {name: cells.tolist() for name, cells in stream.columns.items()}
    after = {name: cells.tolist() for name, cells in inject(stream, Fault(kind, column, WEEK, 1)).columns.items()}
    assert {name: cells.tolist() for name, cells in stream.columns.items()} == before
    week = slice(10 * 24, 17 * 24)
    old, new = before[column][week], after[column][week]
    after[column][week] = old
    assert after == before
    return old, new


def test_severe_faults_change_the_outputs_of_one_week(stream):
    _, tripled = injected(stream, "errors tripled", "prediction")
    assert [float(cell) for cell in tripled] == [label + 6 for label in range(240, 408)]
    old, shuffled = injected(stream, "half shuffled", "prediction")
    assert Counter(old) == Counter(shuffled)
    assert 75 <= sum(a != b for a, b in zip(old, shuffled, strict=True)) <= 84


def test_breaks_change_one_feature_for_one_week(stream):
    old, new = injected(stream, "half missing", "size")
    assert new.count("") == 84
    assert all(b in (a, "") for a, b in zip(old, new, strict=True))
    old, new = injected(stream, "stuck", "size")
    assert len(set(new)) == 1
    assert new[0] in old
    assert set(injected(stream, "-999", "size")[1]) == {"-999"}
    old, new = injected(stream, "all categories new", "city")
    assert len(set(new)) == 5
    assert not set(new) & set(old)


def assert_has_traffic_after_the_sample(fault):
    start, end = fault.week
    assert 60 * DAY <= start == end - 7 * DAY <= 358 * DAY
    assert end < 201 * DAY or start > 209 * DAY


@pytest.mark.parametrize("seed", range(5))
def test_severe_faults_come_in_threes_that_share_a_replay_only_months_apart(stream, seed):
    plans = plan_severe_faults(stream, 23, np.random.default_rng(seed))
    assert plans == plan_severe_faults(stream, 23, np.random.default_rng(seed))
    assert plans != plan_severe_faults(stream, 23, np.random.default_rng(seed + 1))
    assert [(fault.kind, fault.column) for plan in plans for fault in plan] == [("errors tripled", "prediction")] * 24
    for plan in plans:
        for fault in plan:
            assert_has_traffic_after_the_sample(fault)
        for count, (earlier, later) in enumerate(pairwise(fault.week for fault in plan), 1):
            if count % 3:
                assert 21 * DAY <= later.start - earlier.start <= 42 * DAY
            else:
                assert later.start - earlier.end >= 90 * DAY


@pytest.mark.parametrize("seed", range(5))
def test_broken_features_share_a_replay_but_no_week(stream, seed):
    plans = plan_broken_features(stream, FEATURES, 12, np.random.default_rng(seed))
    faults = [fault for plan in plans for fault in plan]
    assert Counter(fault.kind for fault in faults) == dict.fromkeys(BREAKS, 3)
    assert len(plans) <= 6
    for fault in faults:
        assert_has_traffic_after_the_sample(fault)
        assert (fault.kind, fault.column) != ("stuck", "flag")
        assert (fault.kind, FEATURES[fault.column]) not in {("-999", "categorical"), ("all categories new", "numeric")}
    for plan in plans:
        for earlier, later in combinations(plan, 2):
            assert later.week.start - earlier.week.end >= (90 if earlier.column == later.column else 7) * DAY


def test_a_short_stream_is_refused(stream):
    with pytest.raises(ValueError, match="too short"):
        plan_severe_faults(stream.before(100 * DAY), 3, np.random.default_rng(0))


def test_labels_come_at_their_own_times_and_a_sample_sees_no_future(tmp_path):
    columns = {"id": "abcd", "ts": [at(day) for day in (0, 1, 2, 9)], "label": ["1", "0", "", "1"]}
    columns["outcome_ts"] = [at(3), at(8), "", at(10)]
    stream = Stream(np.array([0, 1, 2, 9]) * DAY, {name: np.array([*cells], object) for name, cells in columns.items()})
    predictions, [outcomes] = write_events(stream, tmp_path, until=5 * DAY)
    written = [list(csv.reader(path.read_text().splitlines())) for path in (predictions, outcomes)]
    assert written[0] == [["id", "ts"], ["a", at(0)], ["b", at(1)], ["c", at(2)]]
    assert written[1] == [["id", "ts", "label"], ["a", at(3), "1"]]


def test_absent_data_is_skipped_with_a_message(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(data, "FOLDER", tmp_path)
    run.run(None, run.PARTS, argparse.Namespace(streams=["metro"]))
    assert "Skipped metro: streams/metro.csv.gz is missing" in capsys.readouterr().out
