"""Tests what the page and the terminal say about a bias, a wait, rejected events and an unknown address."""

import html
import re
from dataclasses import replace

import numpy as np
import pytest

from monitor.core.times import HOUR, MINUTE, SECOND
from monitor.export.page.rejects import shortages
from monitor.export.page.render import live_page, standalone_page
from monitor.export.page.status import model_statuses
from tests.driver import MODEL, START, Driver, printed
from tests.scenario.checks.serving import STEP, Served
from tests.scenario.experiments.trials import rows
from tests.system.page.pages import contents_of

PRICES = {"task": "regression", "bucket": "1h", "windows": ["1h"], "labels": {"mature_after": "0"}}
FRAUD = {"task": "binary", "bucket": "1h", "windows": ["1h"]}
BIAS = r"runs (high|low) ([\w ]+): on average, predictions are (\S+) (\w+) their labels \((\S+) to (\S+)\), or (\S+)%"


def text_of(contents, model=MODEL, version=None):
    page = live_page(contents, model, version, all_time=False)
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())


def both_outputs(driver):
    return text_of(contents_of(driver)), printed(driver.report(), width=400)


def serve_prices(driver, offset):
    """Serves an hour whose errors have exactly the mean `offset`, and returns the labels."""
    random = np.random.default_rng(0)
    labels, noise = random.uniform(50, 150, 400), random.normal(0, 10, 400)
    driver.feed(rows(prediction=labels + noise - noise.mean() + offset, label=labels))
    driver.advance(driver.now + HOUR)
    return labels


@pytest.mark.parametrize(("offset", "words"), [(5, ("high", "above")), (-3, ("low", "below")), (0.5, None)])
def test_a_regression_runs_high_or_low_only_if_its_interval_says_so(tmp_path, offset, words):
    with Driver(tmp_path, PRICES) as driver:
        labels = serve_prices(driver, offset)
        for text in both_outputs(driver):
            found = re.findall(BIAS, text)
            assert len(found) == text.count("runs high overall") + text.count("runs low overall") == bool(words)
            for direction, _, size, side, nearest, furthest, share in found:
                assert ((direction, side), float(size)) == (words, abs(offset))
                assert 0 < float(nearest) < abs(offset) < float(furthest)
                assert float(share) == pytest.approx(100 * abs(offset) / labels.mean(), abs=0.1)


def test_a_business_value_called_wape_gives_no_percentage(tmp_path):
    with Driver(tmp_path, PRICES | {"values": ["wape"]}) as driver:
        driver.feed(rows(prediction=10 + np.arange(100) % 3, label=1, wape=7))
        driver.advance(START + HOUR)
        assert all(
            re.search(r"runs high overall: [^%]*? their labels \([^)]*\)\.", text) for text in both_outputs(driver)
        )


def test_a_recent_bias_is_named_although_it_cancels_an_earlier_one(tmp_path):
    with Driver(tmp_path, PRICES) as driver:
        serve_prices(driver, 5)
        serve_prices(driver, -5)
        for text in both_outputs(driver):
            assert [found[:2] for found in re.findall(BIAS, text)] == [("low", "in the mature 1h")]


@pytest.mark.parametrize("change", [{"labels": {"mature_after": "1d"}}, {"task": None, "values": ["bias"]}])
def test_no_bias_is_claimed_from_immature_labels_or_a_value_of_that_name(tmp_path, change):
    with Driver(tmp_path, PRICES | change) as driver:
        driver.feed(rows(prediction=10 + np.arange(100) % 3, label=1, bias=10 + np.arange(100) % 3))
        driver.advance(START + HOUR)
        assert driver.total()["metrics"]["bias"]["low"] > 0
        assert not any("runs high" in text for text in both_outputs(driver))


@pytest.mark.parametrize(
    "settings",
    [{}, {"labels": {"mature_after": "20m"}}, {"baseline": "30m", "windows": ["15m"]}, {"baseline": "4h"}],
    ids=str,
)
def test_checks_start_when_the_time_left_has_passed(tmp_path, settings):
    with Served(tmp_path, **settings) as model:
        model.serve(STEP, size=100)
        due = {name: model.now + each["seconds_left"] * SECOND for name, each in model.model()["baseline"].items()}
        sentence = (
            f"Alerts on metric drops need about {(due['outcomes'] - model.now) / MINUTE:.0f} more minutes of data."
        )
        assert model_statuses(contents_of(model))[0].reason == f"Learning what is normal. {sentence}"
        assert sentence in printed(model.report(), width=400)
        while model.now < due["outcomes"]:
            model.serve(STEP, size=100)
            report = model.model()
            version = report["versions"]["default"]
            is_judged = {
                "inputs": version["prediction_drift"] is not None,
                "outcomes": any(each["auc"]["baseline"] is not None for each in version["watched"].values()),
            }
            # A provisional window moves on just after a bucket has begun, and a mature one when it has ended.
            assert is_judged == {"inputs": model.now > due["inputs"], "outcomes": model.now >= due["outcomes"]}
            assert is_judged == {name: "seconds_left" not in each for name, each in report["baseline"].items()}


def test_a_new_version_says_when_its_first_labels_are_complete(tmp_path):
    with Served(tmp_path, labels={"mature_after": "20m"}, baseline="30m") as model:
        model.serve(HOUR, size=100)
        for left in (20, 15, 10, 5):
            model.serve(STEP, size=100, version="v2")
            assert (model.version("v2")["seconds_left"], model.version("v2")["mature"]) == (60 * left, None)
        sentence = "Version v2 needs about 5 more minutes until its first labels are complete."
        assert all(sentence in text for text in both_outputs(model))
        model.serve(STEP, size=100, version="v2")
        assert model.version("v2")["mature"]
        assert "seconds_left" not in model.version("v2")


def test_while_the_delay_of_labels_is_unknown_the_time_left_is_an_upper_bound(tmp_path):
    with Driver(tmp_path, FRAUD | {"labels": {"wait": "30d"}}) as driver:
        driver.feed([{"id": 1, "score": 0.9}])
        assert all("Alerts on metric drops need up to 31 more days of data" in text for text in both_outputs(driver))


def bad_scores(count, **fields):
    return [{"id": at, "score": "<b>private", **fields} for at in range(count)]


def test_rejected_events_lead_until_there_is_data_and_show_their_contents_only_on_request(tmp_path):
    with Driver(tmp_path, FRAUD) as driver:
        driver.feed([*bad_scores(3), {"score": 0.5}])
        contents, reasons = contents_of(driver), "were rejected: 3 as bad_score and 1 as missing_id."
        assert printed(driver.report()).startswith(f"There are no predictions, and 4 events {reasons}")
        top = text_of(contents).partition("No data")[0]
        assert f"m has no predictions, and 4 predictions {reasons}" in top
        assert re.search(r"bad_score ?3.*missing_id ?1", top)

        allowed = replace(contents, shows_rejected_events=True)
        assert '"score": "<b>private"' in text_of(allowed)
        assert "private" not in live_page(contents, MODEL, None, all_time=False)
        assert "&gt;private" not in standalone_page(allowed)

        driver.feed([{"id": "good", "score": 0.9, "label": 1}], at=START + MINUTE)
        assert shortages(contents_of(driver)) == []
        driver.feed(bad_scores(2), at=START + 3 * HOUR + MINUTE)
        recent = "m has no predictions since 2026-01-01 03:00:00, and 2 predictions were rejected as bad_score."
        assert [shortage.sentence for shortage in shortages(contents_of(driver))] == [recent]


def test_a_model_is_blamed_only_for_the_rejects_that_could_be_its_data(tmp_path):
    with Driver(tmp_path, {"models": dict.fromkeys(("bad", "idle", "unlabelled"), FRAUD)}) as driver:
        predictions = [*bad_scores(1, model="bad"), {"id": 1, "score": 0.5, "model": "unlabelled"}]
        driver.feed(predictions, [{"id": 1, "label": "maybe", "model": name} for name in ("idle", "unlabelled")])
        assert [shortage.sentence for shortage in shortages(contents_of(driver))] == [
            "bad has no predictions, and 1 prediction was rejected as bad_score.",
            "unlabelled has no outcomes, and 1 outcome was rejected as bad_label.",
        ]
        driver.feed([{"id": at, "score": 0.5, "model": "idel"} for at in range(1001)])
        sentence = "idle has no predictions, and at least 1,000 unassigned predictions were rejected as unknown_model."
        assert sentence in text_of(contents_of(driver), "idle")


def test_the_table_of_metrics_starts_with_the_figures_that_exist(tmp_path):
    with Driver(tmp_path, FRAUD | {"windows": ["1h", "1d"], "labels": {"mature_after": "3h"}}) as driver:
        driver.feed(rows(score=np.linspace(0, 0.4, 50), label=0))
        driver.advance(START + 2 * HOUR)
        table = live_page(contents_of(driver), MODEL, None, all_time=False).partition('class="card metrics"')[2]
    table = table.partition("</table>")[0]
    first_cells = re.findall(r'<th scope="row"[^>]*>\w+</th>\s*<td[^>]*>([^<]*)', table)
    assert re.findall(r"<th title=[^>]*>([^<]*)", table) == ["All time*", "Mature 1h", "Mature 1d", "Last 1h*"]
    assert "-" in first_cells
    assert first_cells == sorted(first_cells, key=lambda cell: cell == "-")
