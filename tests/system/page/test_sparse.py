"""Tests that a model with little data still gets a page that says what is missing, before and after its traffic."""

import json

import pytest

from monitor.core.times import MINUTE
from monitor.export.page.render import live_page, standalone_page
from tests.driver import MODEL, Driver
from tests.scenario.checks.serving import SETTINGS, TASKS
from tests.system.page.pages import contents_of

SHADOW = {"experiments": {"e": {"control": "a", "metrics": ["accuracy"], "paired": True}}}
CASES = {
    "no scores": (TASKS["binary"], {"prediction": 1, "label": 1}, "The curves need predictions with a score."),
    "one class": (TASKS["binary"], {"score": 0.9, "label": 1}, "need labels of both classes"),
    "no labels": (TASKS["ranking"], {"items": [1, 2]}, "No prediction has its outcome yet"),
    "no error": (TASKS["regression"], {"prediction": 0, "label": 0}, "Absolute error"),
    "no value": (TASKS["value"], {}, "No prediction has its outcome yet"),
    "no features": (TASKS["ranking"] | {"features": {}}, {"items": [1]}, "Name the model's <code>features</code>"),
    "a shadow": (TASKS["binary"] | SHADOW, {"score": 0.2, "label": 0}, "Consensus of all versions"),
    "a reference": (TASKS["binary"] | {"reference": None}, {"score": 0.9, "label": 1}, "Live against held.jsonl"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_page_says_what_is_lacking(tmp_path, case):
    model, row, expected = CASES[case]
    if "reference" in model:
        (tmp_path / "held.jsonl").write_text(json.dumps(row))
        model = model | {"reference": tmp_path / "held.jsonl"}
    with Driver(tmp_path, SETTINGS | {"baseline": "30m"} | model) as driver:
        for step in range(10):
            assert "<h1>" in live_page(contents_of(driver), MODEL, "gone", all_time=False)
            driver.feed([row | {"id": f"{step} {at}", "version": version} for at in range(40) for version in "ab"])
            driver.advance(driver.now + 5 * MINUTE)
        assert expected in live_page(contents_of(driver), MODEL, "a", all_time=False)
        driver.advance(driver.now + 600 * MINUTE)
        assert "NoPredictions" in standalone_page(contents_of(driver))
