"""Tests what a receiver learns from a real engine, as a drop deepens or its cause emerges."""

import numpy as np
import pytest

from monitor.alerting import templates
from monitor.checks.findings import AlertKey, Breach
from monitor.core.times import HOUR, MINUTE
from monitor.export.page.contents import replay_contents
from monitor.export.page.render import standalone_page
from monitor.export.page.status import headline, model_statuses
from tests.driver import printed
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
        assert f"Began at {at(150)}: usual {values['usual']:.4g}, when fired" in printed(model.report(), width=300)
        page = standalone_page(replay_contents(model.engine, model.report(), ["events.csv"]))
        assert f"When fired <b>{values['fired']:.4f}</b></span><span>Now <b>{values['now']:.4f}</b>" in page


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("broken", [np.nan, 0.1])
def test_a_feature_that_breaks_in_one_region_is_named_with_it_and_a_decoy_is_not(tmp_path, seed, broken):
    def incident(columns):
        columns["seen"][columns["country"] == "BR"] = broken
        columns["noise"] += 1.5

    with Served.learned(tmp_path) as model:
        model.random = np.random.default_rng(seed + 1)
        model.serve(HOUR, incident)
        pages = [sent for sent in model.notifications if sent.ranked_alerts[0].severity == "critical"]
        told = " ".join(templates.text(sent) for sent in pages)
        assert [sent.reason for sent in pages[1:]] in ([], ["cause"])
        assert "country is BR" in told
        assert " x is " in told
        assert "noise" not in {each["field"] for alert in model.alerts("MetricDrop") for each in alert["suspects"]}


def test_a_model_that_has_decayed_is_no_all_clear_and_counts_as_an_incident(tmp_path):
    with Served.learned(tmp_path) as model:
        tracker, key = model.engine.models["m"].alerts, AlertKey("MetricDecay", "default", "auc")
        tracker.record([Breach(key, model.now, "info", "auc has decayed.")], model.now, {}, model.now)
        model.engine.commit()
        model.restart()
        model.feed()
        contents = replay_contents(model.engine, model.report(), ["events.csv"])
        assert headline(contents, model_statuses(contents)).text == "Worse than at the start: m"
        assert contents.incidents.headline.startswith("1 incident in ")
