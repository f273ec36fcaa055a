"""Folders of SageMaker's captures and ground truth give the report of the plain events that they stand for."""

import json
import random
import time
from collections import defaultdict
from datetime import UTC, datetime

import pytest
from sklearn import metrics

from tests.driver import alike, values
from tests.running import command
from tests.scenario.platforms.recipes import recipe, replayed, write_lines
from tests.unit.ingest.captures import as_csv, capture, ground_truth, half

HOUR, HOURS, CALLS = 3600, 6, 240
MODEL = recipe("SageMaker") | {"bucket": "10m", "windows": ["1h"]}
PLAIN = {key: value for key, value in MODEL.items() if key not in ("predictions", "outcomes")}
INPUTS = [
    as_csv,
    lambda rows: half(as_csv(rows).encode(), "text/csv"),
    lambda rows: {"instances": [{"features": row} for row in rows]},
    lambda rows: [{"country": country, "amount": amount} for amount, country in rows],
]
OUTPUTS = [
    lambda scores: as_csv([scores]),
    lambda scores: as_csv([score] for score in scores),
    lambda scores: as_csv([1 - score, score] for score in scores),
    lambda scores: as_csv([int(score >= 0.5), score] for score in scores),
    lambda scores: {"predictions": [{"score": score, "predicted_label": int(score >= 0.5)} for score in scores]},
    lambda scores: half("\n".join(json.dumps({"score": score}) for score in scores).encode(), "application/jsonlines"),
]


def _utc(seconds, pattern="%Y-%m-%dT%H:%M:%SZ"):
    return datetime.fromtimestamp(seconds, UTC).strftime(pattern)


def write_traffic(folder, start):
    """Writes the same traffic as captures and as plain events, and returns each version's labels and scores.

    A tenth of the calls is written twice. Half of the labels are collected in the hour of their prediction.
    """
    chance, files, truth = random.Random(0), defaultdict(list), defaultdict(list)
    for number in range(CALLS):
        ts, variant = start + number * HOURS * HOUR // CALLS, chance.choice(["blue", "green"])
        size, call, copies = chance.choice([1, 1, 2, 3, 5]), f"call-{number}", 1 + (number % 10 == 0)
        rows = [[round(chance.expovariate(0.02), 2), chance.choice(["BR", "DE"])] for _ in range(size)]
        scores = [chance.randrange(1, 1000) / 1000 for _ in rows]
        labels = [int(chance.random() < score) for score in scores]
        ids = [call] if size == 1 else [f"{call}:{at}" for at in range(size)]
        collected = (ts // HOUR + chance.randrange(2)) * HOUR

        named = {"eventId": call} if number % 3 else {"eventId": f"uuid-{number}", "inferenceId": call}
        message = capture(chance.choice(INPUTS)(rows), chance.choice(OUTPUTS)(scores), inferenceTime=_utc(ts), **named)
        files[f"capture/m/{variant}/{_utc(ts, '%Y/%m/%d/%H')}/{number % 2}.jsonl"] += [message] * copies
        by_row = [ground_truth(id, str(label)) for id, label in zip(ids, labels, strict=True)]
        whole = ground_truth(call, chance.choice(",\n").join(map(str, labels)))
        files[f"truth/{_utc(collected, '%Y/%m/%d/%H')}/labels.jsonl"] += chance.choice([by_row, [whole]]) * copies

        for id, (amount, country), score, label in zip(ids, rows, scores, labels, strict=True):
            prediction = {"id": id, "ts": ts, "version": variant, "score": score, "amount": amount, "country": country}
            files["predictions.jsonl"] += [prediction] * copies
            files["outcomes.jsonl"] += [{"id": id, "ts": collected + HOUR - 1, "label": label}] * copies
            truth[variant].append((label, score))
    for name, lines in files.items():
        write_lines(folder / name, lines)
    return truth


def assert_totals_are_true(report, truth):
    assert report["models"]["m"]["versions"].keys() >= truth.keys()
    for variant, cases in truth.items():
        total, (labels, scores) = report["models"]["m"]["versions"][variant]["total"], zip(*cases, strict=True)
        assert (total["predictions"], total["labelled"]) == (len(cases), len(cases))
        assert values(total)["log_loss"] == pytest.approx(metrics.log_loss(labels, scores))
        assert values(total)["recall"] == pytest.approx(metrics.recall_score(labels, [p >= 0.5 for p in scores]))


def test_a_replay_gives_the_report_of_plain_events(tmp_path):
    truth = write_traffic(tmp_path, 1_772_000_000 // HOUR * HOUR)
    report = replayed(MODEL, tmp_path / "capture", tmp_path / "truth")
    assert report == alike(replayed(PLAIN, tmp_path / "predictions.jsonl", tmp_path / "outcomes.jsonl"))
    assert report["events"]["duplicate"] > 0 == report["events"]["rejected"]
    assert_totals_are_true(report, truth)


def test_a_daemon_counts_each_row_once_across_a_kill_and_repeats(tmp_path, start_daemon):
    # The last labels are in the present hour, whose end is still ahead.
    truth = write_traffic(tmp_path, (int(time.time()) // HOUR - HOURS) * HOUR)
    daemon, plain = (start_daemon({"models": {"m": model}}) for model in (MODEL, PLAIN))

    def send(to, *arguments):
        sent = command("send", *arguments, "--url", to.url, cwd=tmp_path)
        assert (sent.returncode, " 0 rejected" in sent.stdout) == (0, True), sent.stdout + sent.stderr

    send(daemon, "capture/m/blue", "--outcomes", "truth")
    daemon.process.kill()
    daemon.process.start()
    send(daemon, tmp_path / "capture", "--outcomes", tmp_path / "truth")
    send(plain, "predictions.jsonl", "--outcomes", "outcomes.jsonl")

    report, expected = daemon.report(), plain.report()
    assert_totals_are_true(report, truth)
    assert report["events"]["accepted"] == expected["events"]["accepted"] == 2 * sum(map(len, truth.values()))
    assert report["events"]["read"] == report["events"]["accepted"] + report["events"]["duplicate"]
    for variant in truth:
        own, other = (each["models"]["m"]["versions"][variant] for each in (report, expected))
        assert own["total"] == alike(other["total"])


def test_a_label_of_a_later_hour_corrects_an_earlier_one(tmp_path):
    write_lines(
        tmp_path / "capture/m/blue/2026/01/01/00/a", [capture("1,BR", "0.9", inferenceTime="2026-01-01T00:50:00Z")]
    )
    for hour, label in (("00", "0"), ("05", "1")):
        write_lines(tmp_path / f"truth/2026/01/01/{hour}/a", [ground_truth("call", label)])
    report = replayed(MODEL, tmp_path / "capture", tmp_path / "truth")
    assert values(report["models"]["m"]["versions"]["blue"]["total"])["accuracy"] == 1


def test_the_output_of_a_batch_transform_is_plain_events(tmp_path):
    time_of_job = {"SageMakerInferenceTime": "2026-01-01T00:49:15Z"}
    rows = [{"output": score, "SageMakerInferenceId": id} | time_of_job for id, score in (("a", 0.9), ("b", 0.6))]
    write_lines(tmp_path / "output/customers.jsonl.out", rows)
    write_lines(tmp_path / "truth/2026/01/02/00/a.jsonl", [ground_truth("a", "1"), ground_truth("b", "0")])
    report = replayed(recipe("Batch transform"), tmp_path / "output", tmp_path / "truth")
    assert values(report["models"]["m"]["versions"]["default"]["total"])["precision"] == 0.5
