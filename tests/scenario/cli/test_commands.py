"""The commands in a child process: what they print where, and how they exit."""

import json
import subprocess
import sys

import pytest
from sklearn.metrics import mean_absolute_error, recall_score

from tests.driver import version_of
from tests.running import command
from tests.services.waiting import free_port

CONFIGURATION = """
models:
  m:
    task: binary
    segments: [city]
    windows: [1h]
    alerts: [{metric: recall, below: 0.6, min_n: 1}]
"""
FILES = {
    "monitor.yml": CONFIGURATION,
    "wrong.yml": "models: {m: {tusk: binary, bucket: soon}}",
    "scores.csv": "id,ts,score,city\n1,2026-03-01,0.9,Faro\n2,2026-03-01,0.2,Faro\n3,2026-03-01,high,Faro\n",
    "right.csv": "id,label\n1,1\n2,0\n9,1\n",
    "missed.csv": "id,label\n1,1\n2,1\n",
    "bad.csv": "id,score\n1,7\n",
    "empty.csv": "",
}


@pytest.fixture
def run(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def run(line, status=0):
        done = command(*line.split(), cwd=tmp_path)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        return done

    return run


def test_replay_prints_json_alone_warns_of_rejects_and_leaves_no_state(run, tmp_path):
    done = run("replay monitor.yml scores.csv --outcomes right.csv --json --fail-on-alert", status=2)
    report = json.loads(done.stdout)
    assert [report["events"][status] for status in ("read", "accepted", "rejected")] == [6, 5, 1]
    assert version_of(report)["total"]["confusion"]["counts"] == [[1, 0], [0, 1]]
    assert done.stderr.splitlines() == [
        "scores.csv, line 4: rejected (bad_score): score: 'high' is not a number",
        "m: no drop could fire, since the baseline is not learned. Shorten `baseline`, or give a `reference`. "
        "To gate on the fixed limits alone, set `checks: {disable: [MetricDrop, MetricDecay]}`.",
    ]
    assert {path.name for path in tmp_path.iterdir()} == set(FILES)


@pytest.mark.parametrize(("flag", "status"), [("", 0), ("--fail-on-alert", 1)])
def test_an_alert_fails_a_replay_only_on_request(run, flag, status):
    done = run(f"replay monitor.yml scores.csv --outcomes missed.csv {flag}", status)
    assert "recall is 0.5, below the limit of 0.6" in done.stdout


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("replay monitor.yml", "Missing argument"),
        ("replay absent.yml scores.csv", "Cannot read absent.yml"),
        ("replay monitor.yml scores.csv --outcomes absent.csv", "Cannot read absent.csv: no such file"),
        ("replay monitor.yml bad.csv --fail-on-alert", "every row was rejected"),
        ("replay monitor.yml empty.csv --json", "the files hold no rows"),
        ("replay monitor.yml scores.csv --model other", "there is no model 'other'. The models are m."),
        ("replay monitor.yml scores.csv --model m --json", "--model applies only to text"),
        ("check wrong.yml", "has 2 errors"),
        ("run wrong.yml", "models.m.tusk: unknown key; did you mean task?"),
        ("demo --listen nowhere", "write host:port"),
        ("simulate", "exactly one of"),
        ("simulate --out .", "monitor.yml exists already"),
        ("simulate --out new --duration soon", "write a number and a unit"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(run, line, words):
    done = run(line, 2)
    assert (done.stdout, words in done.stderr) == ("", True), done.stderr


def test_report_without_a_daemon(run):
    assert "Is the daemon running?" in run(f"report --url http://127.0.0.1:{free_port()}", 2).stderr


def test_check_shows_how_samples_join(run):
    assert run("check monitor.yml").stdout.startswith("monitor.yml is valid.")
    printed = run("check monitor.yml scores.csv --outcomes right.csv").stdout
    for words in ("5 accepted", "1 rejected", "2 predictions, 2 with an outcome", "city: Faro", "match no prediction"):
        assert words in printed


def test_simulated_files_replay_to_their_own_metrics_one_incident_and_a_winner(run, tmp_path):
    run("simulate --out sim --seed 1 --rate 25 --duration 6m")
    done = run("replay sim/monitor.yml sim/predictions.jsonl --outcomes sim/outcomes.jsonl --json --fail-on-alert", 1)
    report = json.loads(done.stdout)
    predictions, outcomes = (
        {event["id"]: event for event in map(json.loads, (tmp_path / "sim" / name).read_text().splitlines())}
        for name in ("predictions.jsonl", "outcomes.jsonl")
    )

    def assert_metric(model, metric, oracle, served):
        pairs = [(o["label"], served(predictions[key])) for key, o in outcomes.items() if o["model"] == model]
        found = report["models"][model]["versions"]["v1"]["total"]["metrics"][metric]["value"]
        assert found == pytest.approx(oracle(*zip(*pairs, strict=True)))

    assert report["events"]["accepted"] == len(predictions) + len(outcomes)
    assert_metric("fraud", "recall", recall_score, lambda event: event["score"] >= 0.5)
    assert_metric("delivery", "mae", mean_absolute_error, lambda event: event["prediction"])
    drift, *others = report["alerts"]
    assert (drift["name"], drift["feature"]) == ("FeatureBroken", "amount")
    assert {(alert["model"], alert["experiment"]) for alert in others} == {("fraud", None), ("picks", "picks-v2")}
    drop = next(alert for alert in others if alert["name"] == "MetricDrop")
    assert {tuple(suspect.values()) for suspect in drop["suspects"][:2]} == {
        ("amount", "__missing__"),
        ("country", "BR"),
    }
    assert report["experiments"]["picks-v2"]["winner"] == "v2"
    assert report["experiments"]["picks-v2"]["arms"]["v2"]["revenue"]["variance_saved"] > 0.1
    coverage = report["models"]["delivery"]["versions"]["v1"]["total"]["metrics"]["interval_coverage"]
    assert coverage["value"] == pytest.approx(0.8, abs=0.03)


def test_the_demo_has_history_at_once_and_goes_on_after_a_restart(run, start_daemon, tmp_path):
    demo = start_daemon({}, ["demo", "--state", tmp_path / "state"])
    report = json.loads(run(f"report --url {demo.url} --json").stdout)
    assert [model["task"] for model in report["models"].values()] == [
        "binary",
        "regression",
        "multiclass",
        "ranking",
        "binary",
    ]
    for model in report["models"].values():
        assert model["baseline"]["outcomes"]["state"] == "complete"
        assert model["versions"]["v1"]["windows"]["2m"]["labelled"] > 2000
    assert report["models"]["loans"]["versions"]["v1"]["nowcast"]
    assert f"Open {demo.url}" in demo.log

    demo.process.stop()
    demo.process.start()
    read = demo.report()["events"]["read"]
    assert report["events"]["read"] < read < 1.9 * report["events"]["read"]
    assert demo.wait_until_read(read + 1)["events"]["rejected"] == 0
    demo.process.stop()
    assert (demo.process.exit_status, "Traceback" in demo.log) == (0, False)
    assert (tmp_path / "state" / "monitor.sqlite").exists()


def test_the_help_and_a_silence_load_none_of_the_heavy_libraries():
    code = "import sys; from monitor.cli.app import create_app; create_app(['silence']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"numpy", "scipy", "pyarrow", "sqlalchemy", "kafka", "fastapi"}.isdisjoint(loaded)
