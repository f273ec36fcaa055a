"""Tests how a baseline is placed, grown, kept and reset."""

import json

import numpy as np
import pytest

from monitor.baseline.period import weekend_offset
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, MINUTE, is_weekend
from monitor.engine import commands
from monitor.windows import buckets
from tests.driver import START, printed
from tests.scenario.checks.serving import STEP, Served, apart, at, events, flip, lose_x


def baseline(model, of="outcomes"):
    return model.model()["baseline"][of]


def baseline_accuracy(model):
    """Returns the accuracy in the stored baseline, which the report shows only until there is a recent past."""
    pipeline = model.engine.models["m"]
    view, cells = pipeline.view(), pipeline.aggregator.baselines.outcomes.whole()[1]
    return view.metrics["accuracy"].estimate(view.stats_by_group(cells.overall().pooled())).value.item()


def test_the_report_says_how_far_a_baseline_has_grown_and_inputs_do_not_wait_for_labels(tmp_path):
    with Served(tmp_path, labels={"mature_after": "1h"}) as model:
        model.serve(10 * MINUTE)
        assert (baseline(model, "inputs")["state"], baseline(model, "inputs")["progress"]) == ("learning", 1 / 12)
        assert "The baseline for drift is learning: 8% done" in printed(model.report())
        model.serve(50 * MINUTE)
        assert (baseline(model, "inputs")["state"], baseline(model)["state"]) == ("growing", "learning")
        assert model.version()["drift"]["x"]["distance"] is not None
        assert model.version()["watched"] == {}
        model.serve(3 * HOUR)
        whole = {"state": "complete", "progress": 1, "start": at(0), "end": at(120), "predictions": 24 * 300}
        assert baseline(model) == baseline(model, "inputs") == whole | {"source": "first days"}


def test_a_baseline_does_not_grow_into_an_incident(tmp_path):
    with Served(tmp_path) as model:
        model.serve(50 * MINUTE)
        before = baseline_accuracy(model)
        model.serve(2 * HOUR, lose_x)
        assert baseline(model)["state"] == "complete"
        assert baseline_accuracy(model) == pytest.approx(before, abs=0.01)
        assert model.version()["drift"]["x"]["baseline_missing_rate"] == 0
        assert {"MetricDrop", "FeatureBroken"} <= model.names(firing=True)
        assert not any(alert["ended"] for alert in model.alerts("MetricDrop"))


def test_a_later_incident_takes_nothing_more_out_of_the_baseline(tmp_path):
    with Served(tmp_path) as model:
        model.serve(25 * MINUTE)
        model.serve(STEP, flip(0.8))
        model.serve(3 * HOUR)
        before = baseline_accuracy(model)
        model.serve(30 * MINUTE, flip(0.5))
        assert model.notified == ["critical", "resolved", "critical"]
        assert baseline_accuracy(model) == before


def test_a_baseline_outlives_retention_and_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "COMPACT_AT_BLOCKS", 5)
    with Served(tmp_path, retention="1d", labels={"mature_after": "0", "wait": "1h", "grace": "1h"}) as model:
        model.learn()
        before = baseline_accuracy(model), baseline(model)
        model.advance(START + 30 * DAY)
        model.serve(HOUR)
        model.restart()
        assert (baseline_accuracy(model), baseline(model)) == before
        with pytest.raises(UserError, match="past `retention`"):
            commands.reset_baseline(model.engine, "m", START + 2 * HOUR, START + 4 * HOUR)


def test_a_few_early_events_do_not_start_the_baseline(tmp_path):
    with Served(tmp_path) as model:
        model.serve(STEP, size=3)
        model.advance(START + DAY)
        model.learn()
        assert (baseline(model)["start"], baseline(model)["state"]) == (at(24 * 60), "complete")


def test_history_sent_soon_moves_the_baseline_and_late_labels_revise_it(tmp_path):
    with Served(tmp_path) as model:
        model.serve(10 * MINUTE)
        rows = [
            row | {"ts": START - 60 * DAY + at * 2 * HOUR // 3000} for at, row in enumerate(events(model.random, 3000))
        ]
        model.feed(rows)
        model.serve(10 * MINUTE)
        assert (baseline(model)["start"], baseline(model)["predictions"]) == (at(-60 * 24 * 60), 3000)
        right = np.mean([row["label"] == (row["score"] >= 0.5) for row in rows])
        assert baseline_accuracy(model) == pytest.approx(right)
        model.feed(outcomes=[{"id": row["id"], "ts": row["ts"] + 1, "label": not row["label"]} for row in rows])
        model.serve(STEP)
        assert baseline_accuracy(model) == pytest.approx(1 - right)


def test_history_sent_after_the_baseline_is_frozen_does_not_move_it(tmp_path):
    with Served.learned(tmp_path) as model:
        model.feed([row | {"ts": START - DAY} for row in events(model.random, 100)])
        model.serve(STEP)
        assert baseline(model)["start"] == at(0)


def test_the_baseline_starts_with_the_outcomes_unless_the_earlier_predictions_have_theirs(tmp_path):
    for name, resent in {"lost": False, "slow": True}.items():
        with Served(tmp_path / name, labels={"mature_after": "1h"}) as model:
            withheld = []
            model.serve(30 * MINUTE, labelled=withheld.append)
            model.feed(outcomes=withheld if resent else withheld[::3])
            model.serve(2 * HOUR)
            assert baseline(model)["start"] == at(0 if resent else 30)


def test_reset_accepts_the_present_and_not_the_days_before_it(tmp_path):
    with Served.learned(tmp_path) as model:
        model.serve(20 * MINUTE, flip(0.3))
        assert commands.reset_baseline(model.engine, "m", None, None) == len(model.alerts())
        model.serve(3 * HOUR, flip(0.3))
        assert {alert["ending"] for alert in model.alerts()} == {"accepted"}
        assert model.notified == ["critical", "resolved"]
        assert (baseline(model)["source"], baseline_accuracy(model)) == ("reset", pytest.approx(0.65, abs=0.03))
        model.restart()
        model.serve(20 * MINUTE, flip(0.6))
        assert "MetricDrop" in model.names(firing=True)


def test_reset_takes_a_period_and_refuses_a_wrong_one(tmp_path):
    with Served(tmp_path) as model:
        with pytest.raises(UserError, match="no prediction yet"):
            commands.reset_baseline(model.engine, "m", None, None)
        model.learn()
        refusals = {(60, 30): "must be before", (600, 700): "ahead of the model's clock", (-90, -30): "No prediction"}
        for (start, end), words in refusals.items():
            with pytest.raises(UserError, match=words):
                commands.reset_baseline(model.engine, "m", START + start * MINUTE, START + end * MINUTE)
        assert baseline(model)["source"] == "first days"
        commands.reset_baseline(model.engine, "m", START + HOUR, START + 90 * MINUTE)
        assert [baseline(model)[key] for key in ("start", "end", "predictions")] == [at(60), at(90), 6 * 300]


@pytest.mark.parametrize("change", [None, lose_x])
def test_a_reference_is_a_baseline_from_the_first_window(tmp_path, change):
    rows = events(np.random.default_rng(1), 5000)
    (tmp_path / "holdout.jsonl").write_text("\n".join(json.dumps(row | {"noise": None}) for row in rows))
    with Served(tmp_path / "state", reference=str(tmp_path / "holdout.jsonl")) as model:
        model.serve(10 * MINUTE, change)
        assert baseline(model)["source"] == "reference"
        assert baseline_accuracy(model) == pytest.approx(
            np.mean([row["label"] == (row["score"] >= 0.5) for row in rows])
        )
        assert {alert["feature"] for alert in model.alerts("FeatureBroken")} == ({"x"} if change else set())
        assert {alert["suspects"][0]["field"] for alert in model.alerts("MetricDrop")} == ({"x"} if change else set())
        assert any("the baseline lacks the feature noise" in note for note in model.report()["notes"])


def test_a_model_with_no_task_takes_a_reference_with_no_labels(tmp_path):
    rows, _ = apart(events(np.random.default_rng(1), 2000))
    (tmp_path / "training.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with Served(tmp_path / "state") as model:
        model.restart(model.settings | {"task": None, "reference": str(tmp_path / "training.jsonl")})
        model.serve(STEP, lose_x, labelled=lambda _: False)
        assert model.names() == {"FeatureBroken", "PredictionDrift"}


@pytest.mark.parametrize(("zone", "dip", "expected"), [(-8, 0.4, -8), (9, 0.4, 9), (27, 0.4, 27), (9, 0, 0)])
def test_the_weekend_is_found_from_the_traffic(zone, dip, expected):
    hours = START + np.arange(7 * 24) * HOUR
    rates = 1000 * (1 + 0.5 * np.sin(2 * np.pi * (hours % DAY) / DAY)) * (1 - dip * is_weekend(hours + zone * HOUR))
    assert weekend_offset(hours, np.random.default_rng(0).poisson(rates)) == expected * HOUR


def test_slow_labels_on_part_of_the_traffic_are_no_shorter_history(tmp_path):
    with Served(tmp_path, labels={"mature_after": "1h"}) as model:
        coming = []
        for step in range(30):
            coming.append([])
            model.serve(STEP, labelled=coming[-1].append)
            model.feed(outcomes=coming[step - 10][::2] if step >= 10 else [])
        assert baseline(model)["start"] == at(0)


def test_warmup_traffic_gives_way_to_the_real_traffic(tmp_path):
    with Served(tmp_path) as model:
        model.serve(STEP, size=40)
        model.advance(START + 3 * HOUR)
        model.learn()
        assert (baseline(model)["start"], baseline(model)["predictions"]) == (at(180), 24 * 300)


def test_reset_gives_new_bins_to_a_feature_that_has_outgrown_its_own(tmp_path):
    def moved_by(distance):
        return lambda columns: columns.update(noise=columns["noise"] + distance)

    with Served.learned(tmp_path) as model:
        model.serve(30 * MINUTE, moved_by(10))
        assert any("the feature noise are beyond its bins" in note for note in model.report()["notes"])
        commands.reset_baseline(model.engine, "m", None, None)
        model.learn(change=moved_by(10))
        model.restart()
        assert (model.names(firing=True), model.report()["notes"]) == (set(), [])
        model.serve(10 * MINUTE, moved_by(11))
        assert [alert["feature"] for alert in model.alerts(firing=True)] == ["noise"]
        assert model.total()["labelled"] == 300 * (model.now - START) // STEP


def test_beside_a_reference_the_daily_cycle_is_learned_from_live_traffic(tmp_path):
    def at_hour(hour, more=0.0):
        def change(columns):
            columns["noise"] += np.sin(hour / 24 * 2 * np.pi) / 2 + 20 * more
            flip(0.05 * (1 + np.sin(hour / 24 * 2 * np.pi)) + more)(columns)

        return change

    random = np.random.default_rng(1)
    rows = [row for hour in range(24) for row in events(random, 500, change=at_hour(hour))]
    (tmp_path / "holdout.jsonl").write_text("\n".join(map(json.dumps, rows)))
    periods = {"bucket": "2h", "windows": ["2h"], "baseline": "7d", "checks": {"metrics": ["accuracy"]}}
    with Served(tmp_path / "state", reference=str(tmp_path / "holdout.jsonl"), **periods) as model:
        for hour in range(0, 98, 2):
            model.feed(events(random, 2500, change=at_hour(hour, more=0.3 * (hour == 96))), at=START + hour * HOUR)
        assert model.alerts("FeatureDrift")
        assert all(alert["ended"] and alert["started"] <= at(50 * 60) for alert in model.alerts())
        model.advance(START + 98 * HOUR)
        assert model.names(firing=True) == {"FeatureDrift", "MetricDrop"}
