"""The logs of a real BentoML server, read by the recipe. `bentoml_logs/record.py` recorded them in Tokyo time."""

import json
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from monitor.config.model import ModelSettings
from monitor.runtime.replay.run import replay
from tests.driver import alike, printed, version_of
from tests.scenario.platforms.recipes import recipe, replayed, write_lines

RECORDED = Path(__file__).parent / "bentoml_logs"
LOGS, MODEL = RECORDED / "monitoring/fraud", recipe("BentoML") | {"bucket": "1h", "windows": ["1d"]}
CALLS = json.loads((RECORDED / "calls.json").read_text())
ROWS = [json.loads(line) for path in sorted(LOGS.glob("data/*")) for line in path.read_text().splitlines()]
TIMES = {row["id"]: row["ts"] for row in ROWS}
PREDICTIONS = [
    {"id": "warm-up", "amount": 10.0, "country": "DE", "score": 0.2},
    *(order | {"score": score} for call in CALLS for order, score in zip(call["orders"], call["scores"], strict=True)),
]
"""What the caller sent and got, and the one prediction that the service makes at its start."""
LABELLED_AT = (datetime.fromisoformat(max(TIMES.values())) + timedelta(hours=2)).isoformat()
BY_REQUEST = MODEL | {"predictions": {"fields": {"id": "request_id"}}}


def labels(folder, ids):
    rows = [{"id": id, "ts": LABELLED_AT, "label": int(at % 3 == 0)} for at, id in enumerate(ids)]
    return write_lines(folder / "labels.jsonl", rows)


@pytest.fixture
def outcomes(tmp_path):
    return labels(tmp_path, [row["id"] for row in PREDICTIONS])


def test_the_recipe_gives_the_report_of_plain_events(tmp_path, outcomes):
    plain = write_lines(tmp_path / "plain.jsonl", [row | {"ts": TIMES[row["id"]]} for row in PREDICTIONS])
    report = replayed(MODEL, LOGS, outcomes)
    assert report == alike(replayed(MODEL, plain, outcomes))
    assert (version_of(report)["total"]["labelled"], report["events"]["read"]) == (31, 62)


def test_a_log_that_is_read_again_after_its_rotation_counts_once(tmp_path, outcomes):
    before_rotation = tmp_path / "data.1.log"
    before_rotation.write_text(text := next(LOGS.glob("data/data.1.log.*")).read_text())
    report = replay({"m": ModelSettings.model_validate(MODEL)}, [before_rotation, LOGS], [outcomes])
    assert (version_of(report)["total"]["predictions"], report["events"]["duplicate"]) == (31, text.count("\n"))


def test_the_local_timestamp_with_its_zone_gives_the_same_times(outcomes):
    def windows(**source):
        model = MODEL | {"predictions": source, "windows": ["3h"]}
        return version_of(replayed(model, LOGS, outcomes))["windows"]

    assert windows(fields={"ts": "timestamp"}, time={"zone": "Asia/Tokyo"}) == alike(windows())
    assert windows(fields={"ts": "timestamp"}) != alike(windows())


def test_logs_without_the_recipes_columns_are_rejected_or_noted(tmp_path, outcomes):
    def without(name):
        rows = [{key: value for key, value in row.items() if key != name} for row in ROWS]
        return replayed(MODEL, write_lines(tmp_path / "data.1.log", rows), outcomes)

    assert without("id")["events"]["rejected"] == len(ROWS)
    assert any("the predictions have no ts" in note for note in without("ts")["notes"])


def test_the_request_id_as_the_id_of_batches_is_warned_of(outcomes):
    report = replayed(BY_REQUEST, LOGS, outcomes)
    assert report["events"]["duplicate"] == len(ROWS) - len(CALLS) - 1
    assert "repeated an earlier prediction's id" in " ".join(printed(report).split())


def test_an_id_with_the_line_counts_each_row_of_a_batch_once(tmp_path):
    before_rotation = tmp_path / "data.1.log"
    before_rotation.write_text(next(LOGS.glob("data/data.1.log.*")).read_text())
    model = MODEL | {"predictions": {"fields": {"id": ["timestamp", "trace_id", "$line"]}}}
    report = replay({"m": ModelSettings.model_validate(model)}, [before_rotation, LOGS])
    assert version_of(report)["total"]["predictions"] == len(PREDICTIONS)


@pytest.mark.parametrize(("as_id", "joined"), [(lambda header: str(int(header, 16)), 4), (str, 0)])
def test_the_callers_request_id_joins_only_in_decimal(tmp_path, as_id, joined):
    ids = [as_id(call["request_id"]) for call in CALLS if len(call["orders"]) == 1]
    report = replayed(BY_REQUEST, LOGS, labels(tmp_path, ids))
    assert version_of(report)["total"]["labelled"] == joined
    assert ("4 outcomes wait for their prediction" in printed(report)) == (not joined)
