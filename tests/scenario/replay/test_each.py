"""Messages of several events give the report that the same events give one by one."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from monitor.config.model import ModelSettings
from monitor.core.times import SECOND
from monitor.runtime.replay.run import replay
from tests.driver import START, Driver, alike
from tests.running import command
from tests.scenario.faults.conftest import start_inside  # noqa: F401
from tests.scenario.platforms.recipes import replayed, write_lines

PLAIN = {"task": "binary", "features": {"amount": "numeric"}, "segments": ["country"]}
SPLIT = PLAIN | {
    "predictions": {"each": "rows", "fields": {"country": "$message.market"}},
    "outcomes": {"each": "labels", "columns": "label"},
}


def traffic():
    """Returns the calls and their outcomes, with repeats and bad rows, and then both as plain events."""
    rng, calls, labels = random.Random(0), [], []
    for at in range(120):
        call = {"id": f"c{at}", "ts": START // SECOND - 900 + at, "version": f"v{at % 2}"}
        scores = [rng.random() + (rng.random() < 0.05) for _ in range(rng.randint(1, 5))]
        rows = [{"score": score, "amount": rng.random()} for score in scores]
        calls += [call | {"market": rng.choice(["BR", "DE"]), "rows": rows}] * rng.choice([1, 1, 2])
        labels.append({"id": call["id"], "ts": call["ts"] + 60, "labels": [int(rng.random() < p) for p in scores]})

    def numbered(call, key):
        return [(f"{call['id']}:{at}" if len(call[key]) > 1 else call["id"], row) for at, row in enumerate(call[key])]

    predictions = [
        row | {"id": id, "ts": call["ts"], "version": call["version"], "country": call["market"]}
        for call in calls
        for id, row in numbered(call, "rows")
    ]
    outcomes = [
        {"id": id, "ts": call["ts"], "label": label} for call in labels for id, label in numbered(call, "labels")
    ]
    return calls, labels, predictions, outcomes


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = ([json.dumps(each) if type(each) is list else each for each in row.values()] for row in rows)
            csv.writer(file).writerows([rows[0], *cells])
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_replay_of_calls_gives_the_report_of_their_rows(tmp_path, suffix):
    files = [write(tmp_path / f"{at}{suffix}", rows) for at, rows in enumerate(traffic())]
    split = replay({"m": ModelSettings.model_validate(SPLIT)}, files[:1], files[1:2])
    plain = replay({"m": ModelSettings.model_validate(PLAIN)}, files[2:3], files[3:])
    assert min(plain["events"][status] for status in ("accepted", "duplicate", "rejected")) > 0
    assert (split["events"], split["models"]) == (plain["events"], alike(plain["models"]))


def test_an_engine_gives_the_report_of_the_rows_across_a_restart(tmp_path):
    calls, labels, predictions, outcomes = traffic()
    with Driver(tmp_path / "split", SPLIT) as split, Driver(tmp_path / "plain", PLAIN) as plain:
        assert split.feed(calls) == plain.feed(predictions)
        split.restart()
        plain.restart()
        assert split.feed(outcomes=labels) == plain.feed(outcomes=outcomes)
        assert split.model() == alike(plain.model())


def test_a_request_is_limited_by_its_events_and_send_keeps_within_that(start_inside, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("monitor.api.intake.MAX_EVENTS", 10)
    monkeypatch.setattr("monitor.api.intake.EVENT_BATCH_SIZE", 5)
    daemon = start_inside({"models": {"m": {"task": "binary", "predictions": {"each": "rows", "columns": "score"}}}})
    calls = [{"id": at, "rows": [0.5, 0.5, 0.5, 7 if at == 6 else 0.5]} for at in range(7)]
    refused = daemon.post("/v1/predictions", calls[:3])
    assert (refused.status_code, daemon.report()["events"]["read"]) == (413, 0)
    answer = daemon.post("/v1/predictions", [*calls[:2], {"rows": []}]).json()
    assert (answer["accepted"], answer["skipped"], answer["read"]) == (8, 1, 9)
    sent = command("send", write(tmp_path / "calls.jsonl", calls), "--url", daemon.url)
    assert "Sent: 19 accepted, 8 duplicate, 0 late, 1 rejected, 0 skipped." in sent.stdout
    assert "line 7" in sent.stderr
    assert "rows[3]" in sent.stderr


def test_rows_read_the_line_of_their_message_and_are_numbered_within_it(tmp_path):
    write_lines(tmp_path / "calls.jsonl", [{"ts": START // SECOND, "rows": [{"score": 0.9}, {"score": 0.2}]}] * 3)
    write_lines(tmp_path / "labels.jsonl", [{"id": "2:1", "ts": START // SECOND, "label": 0}])
    model = {"task": "binary", "predictions": {"each": "rows", "fields": {"id": "$line"}}}
    report = replayed(model, tmp_path / "calls.jsonl", tmp_path / "labels.jsonl")
    total = report["models"]["m"]["versions"]["default"]["total"]
    assert (total["predictions"], total["confusion"]["counts"]) == (6, [[1, 0], [0, 0]])
