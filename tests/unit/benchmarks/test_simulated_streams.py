"""Tests that the simulated streams of the alert benchmark are what its tables call them."""

from contextlib import closing

import numpy as np
import pytest

from benchmarks.incidents import Break, kill_segment, lose_accuracy
from benchmarks.streams import Run
from benchmarks.traffic import MONDAY, Stream
from monitor.core.times import DAY, HOUR
from monitor.report.build import build_report


def draw(stream, day=0, length=HOUR):
    start = MONDAY + round(day * DAY)
    rows = stream.rows(start, start + length, np.random.default_rng(0), np.zeros(stream.features))
    rows.output = stream.output(rows.ts, rows.features)
    return rows


def accuracy(rows):
    return np.mean(rows.label == (rows.output[:, 0] >= 0.5))


@pytest.mark.parametrize(
    ("stream", "days", "swing"),
    [(Stream(30_000, season=True), range(0, 180, 9), 0.06), (Stream(30_000, wobble=True), range(60), 0.028)],
    ids=["season", "wobble"],
)
def test_accuracy_swings_as_far_as_is_claimed(stream, days, swing):
    assert np.ptp([accuracy(draw(stream, day)) for day in days]) == pytest.approx(swing, abs=0.005)


def test_growing_volume_doubles_the_errors_and_keeps_their_share():
    early, late = (draw(Stream(20_000, "regression", growth=True), day) for day in (0, 60))
    errors = [np.abs(rows.label - rows.output[:, 0]).mean() for rows in (early, late)]
    assert errors[1] / errors[0] == pytest.approx(2, rel=0.03)
    assert errors[1] / late.label.mean() == pytest.approx(errors[0] / early.label.mean(), rel=0.03)


def test_multiclass_labels_follow_the_probabilities():
    rows = draw(Stream(50_000, "multiclass"))
    assert np.mean(rows.label == rows.output.argmax(axis=1)) == pytest.approx(rows.output.max(axis=1).mean(), abs=0.01)


def test_an_incident_costs_five_points_of_accuracy():
    stream = Stream(100_000, cycles=True)
    rows = draw(stream)
    before = accuracy(rows)
    lose_accuracy(rows, stream)
    assert before - accuracy(rows) == pytest.approx(0.05, abs=0.003)


def test_a_break_in_one_country_spares_the_others():
    rows = draw(Stream(segments=(0.5, 0.5)))
    Break(2, 1, 0, -999, country=1)(rows)
    assert np.array_equal(rows.features == -999, np.outer(rows.segment == 1, np.arange(5) == 2))


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_a_trial_starts_from_the_history_and_leaves_it_alone(task):
    def predictions(run):
        report = build_report(run.engine)
        assert report["events"]["accepted"] == report["events"]["read"]
        return report["models"]["m"]["versions"]["v1"]["total"]["predictions"]

    with closing(Run(Stream(100, task, categorical=True, segments=(0.5, 0.5)), 0, "15m")) as run:
        sent = sum(len(rows.ts) for rows in run.steps(6 * HOUR, HOUR))
        *_, in_trial = (predictions(twin) for twin in run.trial(kill_segment, HOUR // 2))
        assert predictions(run) == sent
        assert 25 < in_trial - sent < 75
