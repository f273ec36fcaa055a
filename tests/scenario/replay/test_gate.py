"""`replay --fail-on-alert` passes only a model that it could judge."""

import json

import numpy as np
import pytest
import yaml

from monitor.core.times import DAY, HOUR, MINUTE, iso
from tests.driver import START
from tests.running import command
from tests.scenario.checks.serving import events, flip

PERIODS = {"bucket": "1h", "windows": ["6h"], "baseline": "1d"}
LIMIT = {"metric": "accuracy", "below": 0.5}
LIMITS_ALONE = {"checks": {"disable": ["MetricDrop"]}, "alerts": [LIMIT]}


def replay(folder, rows, settings, *flags):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "monitor.yml").write_text(yaml.safe_dump({"models": {"m": {"task": "binary"} | settings}}))
    return command("replay", folder / "monitor.yml", folder / "rows.jsonl", "--json", *flags)


def healthy(count, span):
    rows = events(np.random.default_rng(0), count)
    return [row | {"ts": START + at * span // count} for at, row in enumerate(rows)]


def without(field, rows):
    return [{key: value for key, value in row.items() if key != field} for row in rows]


@pytest.mark.parametrize(
    ("rows", "settings", "remedy"),
    [
        (without("ts", healthy(100, DAY)), PERIODS, "fields: {ts:"),
        (without("label", healthy(100, DAY)), PERIODS, "no prediction has an outcome"),
        (healthy(100, DAY)[:99] + without("label", healthy(1, DAY)), PERIODS, "labels.mature_after"),
        (healthy(1000, HOUR), PERIODS, "Shorten `baseline`"),
        (healthy(100, 3 * DAY), PERIODS, "longer `windows`"),
        (healthy(100, 3 * DAY), PERIODS | LIMITS_ALONE, "no window has `min_n` cases"),
    ],
    ids=["no times", "no labels", "immature", "no baseline", "thin windows", "thin limits"],
)
def test_a_gate_that_could_not_judge_fails_with_the_remedy(tmp_path, rows, settings, remedy):
    done = replay(tmp_path, rows, settings, "--fail-on-alert")
    assert (done.returncode, remedy in done.stderr, json.loads(done.stdout)["alerts"]) == (2, True, [])


@pytest.mark.parametrize(
    ("rows", "settings"), [(healthy(3000, 3 * DAY), PERIODS), (healthy(1000, HOUR), PERIODS | LIMITS_ALONE)]
)
def test_a_healthy_model_that_was_judged_passes(tmp_path, rows, settings):
    done = replay(tmp_path, rows, settings, "--fail-on-alert")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("span", [10 * MINUTE, 2 * DAY])
@pytest.mark.parametrize(("change", "status"), [(None, 0), (flip(0.3), 1)])
def test_a_reference_gates_a_short_file_that_is_bad_from_its_start(tmp_path, span, change, status):
    random = np.random.default_rng(1)
    (tmp_path / "holdout.jsonl").write_text("\n".join(map(json.dumps, events(random, 3000))))
    rows = [row | {"ts": START + at * span // 3000} for at, row in enumerate(events(random, 3000, change=change))]
    done = replay(tmp_path, rows, {"reference": "holdout.jsonl"}, "--fail-on-alert")
    drops = [alert["started"] for alert in json.loads(done.stdout)["alerts"] if alert["name"] == "MetricDrop"]
    assert (done.returncode, bool(drops)) == (status, bool(status))
    assert not drops or min(drops) < iso(START + span // 4)


def test_labels_on_the_row_that_came_long_after_the_wait_are_counted(tmp_path):
    rows = healthy(200, 2000 * MINUTE)
    rows = [row | {"outcome_ts": row["ts"] + (3 * DAY if at % 2 else HOUR)} for at, row in enumerate(rows)]
    report = json.loads(replay(tmp_path, rows, {"labels": {"wait": "1d"}}).stdout)
    model = report["models"]["m"]
    assert model["versions"]["default"]["total"]["labelled"] == 100
    assert model["clock"] == iso(max(row["outcome_ts"] for row in rows))
    assert model["irregular"] == {"late_carried_outcomes": 100}
    assert any("100 predictions carry an outcome" in note for note in report["notes"])
