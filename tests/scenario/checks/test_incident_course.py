"""Tests what a receiver learns from a real engine, as a drop deepens or its cause emerges."""

import numpy as np
import pytest

from monitor.alerting import templates
from monitor.core.times import HOUR, MINUTE
from tests.scenario.checks.serving import Served, at, flip


def test_a_second_fall_is_announced_once_and_the_values_are_those_of_the_metric_cards(tmp_path):
    with Served.learned(tmp_path) as model:
        model.serve(HOUR, flip(0.12))
        assert [sent.status for sent in model.notifications] == ["firing"]
        model.restart()
        model.serve(40 * MINUTE, flip(0.5))
        assert [sent.reason for sent in model.notifications] == [None, "doubled"]
        (alert,) = (each for each in model.alerts("MetricDrop") if each["metric"] == "auc")
        values, card = alert["values"], model.version()["windows"]["30m"]["metrics"]["auc"]
        assert alert["onset"] == at(150)
        assert card["low"] < values["now"] < card["high"]
        assert 0.42 < values["worst"] <= values["now"] < 0.55 < 0.78 < values["fired"] < 0.9 < values["usual"]
        assert f"It is now {values['now']:.4g}" in alert["summary"]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("broken", [np.nan, 0.0])
def test_a_feature_that_breaks_in_one_region_is_named_with_it_and_a_decoy_is_not(tmp_path, seed, broken):
    def incident(columns):
        columns["seen"][columns["country"] == "BR"] = broken
        columns["noise"] += 1.5

    with Served.learned(tmp_path) as model:
        model.random = np.random.default_rng(seed + 1)
        model.serve(HOUR, incident)
        pages = [sent for sent in model.notifications if sent.ranked_alerts[0].severity == "critical"]
        told = " ".join(templates.text(sent) for sent in pages)
        assert 1 <= len(pages) <= 2
        assert "country is BR" in told
        assert " x is " in told
        assert "noise" not in {each["field"] for alert in model.alerts("MetricDrop") for each in alert["suspects"]}
