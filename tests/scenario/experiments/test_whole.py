"""Runs experiments through the commands, the daemon and Prometheus, and checks the benchmark against the engine."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import yaml

from benchmarks import experiments as benchmark
from benchmarks.analyses import STEP, p_values
from monitor.config.load import load
from monitor.core.errors import UserError
from monitor.core.times import DAY, MINUTE
from tests import data
from tests.driver import START
from tests.running import command, parse_series
from tests.scenario.experiments.trials import conversions, rows
from tests.services.waiting import wait_for

SALES = {"model": "m", "control": "a", "metrics": ["sale"]}


def configured(folder, model, /, **experiment):
    (folder / "monitor.yml").write_text(yaml.safe_dump({"models": {"m": model}, "experiments": {"e": experiment}}))
    return folder / "monitor.yml"


def test_cookie_cats(tmp_path):
    names = ["retention_7", "retention_1", "sum_gamerounds"]
    model = {"values": names, "fields": {"version": "variant"}, "bucket": "1h", "windows": ["24h"]}
    config = configured(
        tmp_path, model, model="m", control="gate_30", metrics=names, split={"gate_30": 1, "gate_40": 1}
    )
    result = json.loads(command("replay", config, data.path("cookie_cats.csv.gz"), "--json").stdout)["experiments"]["e"]
    reported, expected = result["arms"]["gate_40"], data.expected()["cookie_cats"]
    for name in names:
        assert reported[name]["fixed_p"] == pytest.approx(expected["gate_40"][name]["p"])
    assert reported["retention_7"]["difference"] == pytest.approx(-0.0082, abs=5e-5)
    assert (result["sample_ratio"]["units"], result["sample_ratio"]["mismatch"]) == (expected["n"], False)
    assert [warning["kind"] for warning in result["warnings"]] == ["heavy_tails"]


def test_a_file_without_times(tmp_path, random):
    served = conversions(random, 2000, {"a": 0.3, "[red]b": 0.5})
    (tmp_path / "rows.csv").write_text("version,sale\n" + "".join(f"{r['version']},{r['sale']}\n" for r in served))
    done = command("replay", configured(tmp_path, {"values": ["sale"]}, **SALES), tmp_path / "rows.csv", "--full")
    assert "Winner. [red]b wins." in done.stdout
    assert "valid only once" in done.stdout


def test_a_replay_with_all_its_labels_still_waits_for_a_sum_that_is_slower_in_one_arm(tmp_path, random):
    ts, arm = START + np.arange(4000) * 2 * MINUTE, np.arange(4000) % 2
    served = rows(ts=ts, version=np.take(["a", "b"], arm), score=0.5, label=1)
    paid = ts + np.where(arm, 2 * DAY, MINUTE)
    sales = rows(id=[row["id"] for row in served], ts=paid, sale=1)
    sales = [row for row in sales if row["ts"] <= ts[-1] and random.random() < 0.5]
    for name, events in {"served": served, "sales": sales}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, events)))
    model = {"task": "binary", "values": {"sale": {"combine": "sum"}}, "bucket": "1h", "windows": ["24h"]}
    call = (
        "replay",
        configured(tmp_path, model, **SALES),
        tmp_path / "served.jsonl",
        "--outcomes",
        tmp_path / "sales.jsonl",
    )
    reported = json.loads(command(*call, "--json").stdout)["experiments"]["e"]["arms"]["b"]["sale"]
    assert (reported["verdict"], reported["value"]) == ("undecided", pytest.approx(0.5, abs=0.04))


def test_the_daemon_notifies_once_and_exports_what_it_reports(start_daemon, start_webhook, promtool, random):
    model = {"values": ["sale"], "bucket": "1s", "windows": ["4s"], "labels": {"mature_after": "0"}}
    webhook = start_webhook()
    odd = 'b "\\\n'
    experiments = {"e": SALES | {"split": {"a": 1, odd: 1}}, "lopsided": SALES | {"split": {"a": 9, odd: 1}}}
    notify = [{"webhook": webhook.url, "match": {"experiment": name}} for name in experiments]
    daemon = start_daemon({"models": {"m": model}, "experiments": experiments, "notify": notify})
    daemon.predict(conversions(random, 2000, {"a": 0.3, odd: 0.5}))
    wait_for(lambda: len(webhook.bodies) == 2, "both notifications")
    wait_for(lambda: daemon.series("experiment_winner", experiment="e", arm=odd) == [1], "the winner")
    daemon.post("/-/reload").raise_for_status()
    checked = daemon.series("last_check_timestamp_seconds")[0]
    wait_for(lambda: daemon.series("last_check_timestamp_seconds")[0] > checked + 2, "more checks")
    notified = sorted(
        (body["commonLabels"]["experiment"], body["commonLabels"]["alertname"]) for body in webhook.bodies
    )
    assert notified == [("e", "ExperimentDecided"), ("lopsided", "SampleRatioMismatch")]

    scrape, reported = daemon.get("/metrics").content, daemon.report()["experiments"]["e"]["arms"][odd]["sale"]
    linted = subprocess.run([promtool, "check", "metrics"], input=scrape, capture_output=True)
    assert (linted.returncode, linted.stdout + linted.stderr) == (0, b"")
    series = parse_series(scrape.decode())
    labels = {"model": "m", "experiment": "e", "arm": odd, "metric": "sale", "role": "decides"}
    for key in ("difference", "low", "high", "p", "fixed_p"):
        assert (labels, pytest.approx(reported[key])) in series[f"experiment_{key}"]
    assert daemon.series("experiment_verdict", experiment="lopsided", verdict="invalid") == [1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "x"}, "experiments.e.model: no such model; the models are m"),
        ({"metrics": ["sale", "calibration_error"]}, "experiments.e.metrics[1]: 'calibration_error' cannot be tested"),
        ({"metrics": ["sale", "sale"]}, "experiments.e.metrics: a metric is listed twice"),
        ({"split": {"b": 1, "c": 1}}, "experiments.e.split: the control a has no share"),
        ({"split": {"a": 1}}, "at least one arm besides the control"),
        ({"start": "2026-03-01", "end": "2026-03-05", "min_duration": "1w"}, "experiments.e.end: should be after"),
        ({"start": "March"}, "experiments.e.start: 'March' is not a time"),
        ({"metrics": ["auc"], "cap": {"auc": 1}}, "experiments.e.cap.auc: only a value"),
        ({"metrics": ["recall"], "min_effect": 2}, "for 2 points, write 0.02"),
    ],
)
def test_a_wrong_definition_is_explained(tmp_path, change, message):
    with pytest.raises(UserError) as raised:
        load(configured(tmp_path, {"task": "binary", "values": ["sale"]}, **SALES | change))
    assert message in str(raised.value)


def test_check_describes_it_and_advises_whole_weeks(tmp_path):
    done = command("check", configured(tmp_path, {"values": ["sale"]}, **SALES, min_duration="10d"))
    assert "Experiment e: every other arm against a on m; sale decides" in done.stdout
    assert "not whole weeks" in done.stdout


@pytest.mark.parametrize("slow", [False, True])
def test_the_benchmark_has_the_engines_p_values(start, random, slow):
    """The trial has either a ramp, or labels that are slower in one arm."""
    step = np.arange(40).repeat(150)
    arm, label = 1 * (random.random(len(step)) < np.where(slow | (step > 12), 0.5, 0.1)), random.random(len(step)) < 0.4
    trial = replace(
        benchmark.trial_of_scores("accuracy", step, arm, random.normal((1 + arm / 2) * (label - 0.5)), label),
        analyses=40,
    )
    trial = replace(trial, delay=random.integers((1 + 3 * arm * label) * STEP)) if slow else trial
    model = {"task": "binary", "bucket": "10m", "labels": {} if slow else {"mature_after": "0"}}
    engine, reported = start(model, metrics=["accuracy"]), []
    served = rows(version=np.take(["a", "b"], arm), score=trial.cases.output[:, 0])
    outcomes = rows(id=[row["id"] for row in served], label=label)
    arrivals = START + step * STEP + (trial.delay if slow else 0)
    for analysis in range(40):
        engine.feed(served[analysis * 150 : (analysis + 1) * 150])
        engine.deliver(
            [outcomes[at] for at in np.flatnonzero(trial.labelled_at == analysis)],
            arrivals[trial.labelled_at == analysis],
        )
        engine.advance(START + (analysis + 1) * STEP)
        reported.append(engine.compared())
    p, fixed = p_values(trial)
    assert p[0, -1] < 0.05
    assert [each["p"] for each in reported] == pytest.approx(p[0])
    assert reported[-1]["fixed_p"] == pytest.approx(fixed[0, -1])
    assert engine.result["strata"] == (1 if slow else 2)
