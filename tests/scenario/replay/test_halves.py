"""Tests that a replay and `check` pair KServe's requests and responses, wherever in the files they are."""

import json
import random

import yaml

from monitor.config.model import ModelSettings
from monitor.core.times import MINUTE
from monitor.runtime.replay.run import replay
from tests.calls import KSERVE, PLAIN, half_counts, make_calls, statuses
from tests.driver import START
from tests.running import command


def write(path, events):
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    return path


def test_a_replay_of_halves_gives_the_report_of_plain_events(tmp_path, monkeypatch):
    # Each file has far more halves than may wait at once.
    monkeypatch.setattr("monitor.ingest.kserve.halves.MAX_WAITING", 20)
    monkeypatch.setattr("monitor.ingest.kserve.sorted_pairing.BATCH_HALVES", 250)
    calls, rng = make_calls(600, START, MINUTE // 2), random.Random(2)
    alone, failed = {*rng.sample(calls[:-1], 9), calls[-1]}, make_calls(7, START, seed=1, prefix="failed")
    repeated = rng.sample([call for call in calls if call not in alone], 20)
    requests = [call.request for call in (*calls, *failed, *repeated[:12]) if call not in alone]
    responses = [call.response for call in (*calls, *repeated[8:])]
    files = [write(tmp_path / f"{len(each)}.jsonl", rng.sample(each, len(each))) for each in (responses, requests)]
    plain = [event for call in calls for event in call.plain(with_features=call not in alone)]
    outcomes = [write(tmp_path / "outcomes.jsonl", [outcome for call in calls for outcome in call.outcomes])]

    report = replay({"m": ModelSettings.model_validate(KSERVE)}, files, outcomes)
    expected = replay({"m": ModelSettings.model_validate(PLAIN)}, [write(tmp_path / "plain.jsonl", plain)], outcomes)
    assert half_counts(report) == {"paired": 590, "lone_responses": 10, "lone_requests": 7}
    own, of_plain = statuses(report.pop("events")), statuses(expected.pop("events"))
    assert own == of_plain | {"skipped": 597, "duplicate": 12 + sum(len(call.rows) for call in repeated[8:])}
    del report["models"]["m"]["halves"]
    assert json.dumps(report) == json.dumps(expected)


def test_check_shows_the_features_of_paired_samples(tmp_path):
    calls, config = make_calls(40, START), tmp_path / "monitor.yml"
    config.write_text(yaml.safe_dump({"models": {"m": KSERVE}}))
    halves = [*(call.response for call in calls), *(call.request for call in calls)]
    printed = command("check", config, write(tmp_path / "log.jsonl", halves)).stdout
    assert "40 of 40 KServe responses have their request" in printed
    assert any("amount" in line and "100%" in line for line in printed.splitlines())
