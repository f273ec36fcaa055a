"""Tests the total and its mature part, while some labels are still to come."""

import re

import pytest

from monitor.core.times import HOUR
from tests.driver import START, Driver, printed, values
from tests.running import command

SETTINGS = {"task": "binary", "bucket": "1h", "windows": ["1h"], "labels": {"wait": "7h", "absent": "negative"}}


def test_the_mature_part_is_not_skewed_by_immature_positives(tmp_path):
    with Driver(tmp_path, SETTINGS) as driver:
        for hour in range(10):
            predictions = [{"id": f"{hour}-{at}", "score": 0.9 if at < 20 else 0.1} for at in range(100)]
            driver.feed(predictions, [{"id": f"{hour}-{at}", "label": 1} for at in range(10)], at=START + hour * HOUR)
        report, version = driver.report(), driver.version()
    assert values(version["mature"])["precision"] == 0.5
    assert values(version["total"])["precision"] > 0.8
    assert any("too many positives" in note for note in report["notes"])
    text = printed(report, width=200)
    assert re.search(r"mature +95% interval +trivial +total\*", text)
    assert re.search(r"^precision +0\.5000 ", text, re.MULTILINE)


@pytest.mark.parametrize(("outcome", "joined"), [("1", 1), ("001", 0)])
def test_check_takes_no_assumed_label_for_an_outcome(tmp_path, outcome, joined):
    files = {
        "monitor.yml": "models: {m: {task: binary, labels: {absent: negative}}}",
        "scores.csv": "id,ts,score\n1,2026-01-01,0.9\n2,2026-01-01,0.1\n3,2026-03-01,0.1\n",
        "labels.csv": f"id,ts,label\n{outcome},2026-01-02,1\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    done = command("check", tmp_path / "monitor.yml", tmp_path / "scores.csv", "--outcomes", tmp_path / "labels.csv")
    assert f"3 predictions, {joined} with an outcome" in done.stdout
