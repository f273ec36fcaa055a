"""Alerts and verdicts under selective labels, over days of traffic through the engine."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.selective_jobs import CHARGEBACKS, FRAUD, MARKED, TOPICS, Job, Run, below_a_cut, blocking, evenly, truth
from monitor.report.chart_history import read_timeline

QUICK = {"segments": [], "windows": ["1d"]}
BLOCKED = Job(replace(FRAUD, shares=(0.9, 0.1), skill=2.5), blocking(), CHARGEBACKS, per_day=4_000)


def alerts(run):
    return {(alert.key.name, alert.key.metric) for alert in run.engine.alerts}


def mature(run, version="v1"):
    return run.report()["models"]["m"]["versions"][version]["mature"]


@pytest.mark.parametrize(("held_out", "at"), [(0, 0.5), (0.02, 0.5), (0, 0.85), (0, 0.2)])
def test_blocking_is_found_at_any_edge_and_is_remembered(held_out, at):
    with Run(replace(BLOCKED, chance=blocking(held_out, at)), seed=1, **QUICK) as run:
        run.feed(3)
        run.engine.commit()
        run.restart()
        figures = mature(run)["metrics"]
        assert all("blocked" in figures[name]["reason"] for name in ("recall", "precision", "accuracy", "auc"))
        assert figures["false_omission_rate"]["value"] > 0.01
        assert any("`labels.possible_where`" in note for note in run.report()["notes"])
        assert {figure["value"] for figure in read_timeline(run.engine, "m", []).figures("v1", "recall")} == {None}


@pytest.mark.parametrize("labels", [CHARGEBACKS, MARKED])
def test_a_better_version_is_no_broken_feed_and_a_worse_one_pages(labels):
    with Run(replace(BLOCKED, labels=labels), seed=2, **QUICK) as run:
        run.feed(8)
        run.feed(3, {"v2": replace(BLOCKED.model, skill=4)})
        assert not {name for name, _ in alerts(run)} & {"LabelCoverageDrop", "NoOutcomes", "MetricDrop"}
        assert not run.report()["models"]["m"]["versions"]["v2"]["held"]
        run.feed(3, {"v3": replace(BLOCKED.model, skill=1.2)})
        assert ("MetricDrop", "false_omission_rate") in alerts(run)


@pytest.mark.parametrize(
    ("later", "expected", "unexpected"),
    [
        (blocking(), ("MetricDrop", "recall"), ("LabelCoverageDrop", None)),
        (lambda cases, day: 0.4, ("LabelCoverageDrop", None), ("MetricDrop", "precision")),
    ],
)
def test_a_collapse_that_starts_later_pages_unlike_a_loss_of_labels_at_every_score(later, expected, unexpected):
    with Run(replace(BLOCKED, chance=lambda cases, day: later(cases, day) if day >= 8 else 1), 3, **QUICK) as run:
        run.feed(11)
        assert expected in alerts(run)
        assert unexpected not in alerts(run)
        assert mature(run)["metrics"]["recall"]["value"] is not None


def test_alerts_on_a_metric_that_becomes_undefined_end_by_themselves():
    job = replace(BLOCKED, labels=MARKED, chance=lambda cases, day: blocking(day < 10)(cases, day), per_day=1_500)
    with Run(job, 7, alerts=[{"metric": "recall", "below": 0.4}], checks={"metrics": ["recall"]}, **QUICK) as run:
        run.feed(8)
        run.feed(3, noise=0.8)
        assert {("MetricDrop", "recall"), ("MetricThreshold", "recall")} <= alerts(run)
        run.feed(29)  # The longest window that is judged has 28 days.
        endings = {alert.key.name: alert.ending for alert in run.engine.alerts}
        assert endings["MetricDrop"] == endings["MetricThreshold"] == "undefined"


def test_cases_that_were_blocked_before_possible_where_was_set_are_no_negatives():
    with Run(replace(BLOCKED, chance=blocking(0.05), labels=CHARGEBACKS | {"wait": "4d"}), 8, **QUICK) as run:
        run.feed(3)
        run.engine.commit()
        run.restart(labels=MARKED | {"wait": "4d"})
        run.feed(4)
        assert "blocked" in mature(run)["metrics"]["recall"]["reason"]
        run.feed(3)
        recall = run.report()["models"]["m"]["versions"]["v1"]["windows"]["1d"]["metrics"]["recall"]
        assert recall["low"] < truth(BLOCKED.model)["recall"] < recall["high"]


def test_a_change_of_the_sampling_does_not_page_and_a_fault_under_it_does():
    def changing(cases, day):
        return (evenly if day < 8 or day == 11 else below_a_cut)(cases, day) * 2

    with Run(Job(TOPICS, changing), seed=4, **QUICK) as run:
        run.feed(8)
        assert "adjusted" not in mature(run)
        run.feed(5)
        assert mature(run)["adjusted"]
        assert not run.pages()
        run.feed(3, noise=0.6)
        assert ("MetricDrop", "accuracy") in alerts(run)


def test_coverage_that_falls_slowly_raises_no_alert_and_a_sudden_loss_does():
    def seasonal(cases, day):
        return np.full(len(cases.label), 0.9 * 0.98**day * (0.5 if day >= 22 else 1))

    with Run(Job(FRAUD, seasonal, per_day=4_000), seed=5, checks={"metrics": []}, **QUICK) as run:
        run.feed(22)
        assert not alerts(run)
        run.feed(3)
        assert alerts(run) == {("LabelCoverageDrop", None)}


@pytest.mark.parametrize(("metric", "verdict"), [("accuracy", "collecting"), ("false_omission_rate", "winner")])
def test_an_experiment_decides_only_on_what_can_be_known(metric, verdict):
    with Run(BLOCKED, seed=6, experiment={"control": "v1", "metrics": [metric]}, **QUICK) as run:
        run.feed(4, {"v1": BLOCKED.model, "v2": replace(BLOCKED.model, skill=4)})
        result = run.report()["experiments"]["x"]
    assert result["verdict"] == verdict
    assert (result["arms"]["v2"][metric]["value"] is None) == (verdict == "collecting")
