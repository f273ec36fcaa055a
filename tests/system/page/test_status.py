"""Tests the page's headline and cards, which must never give an all-clear for a model that could not have alerted."""

from dataclasses import replace

import pytest

from monitor.alerting.alert import Alert
from monitor.checks.findings import AlertKey, Suspect
from monitor.core.times import HOUR, MINUTE
from monitor.export.page.formats import share
from monitor.export.page.status import headline, incident_cards, model_statuses
from monitor.report.build import alert_report
from tests.driver import START
from tests.scenario.checks.serving import Served, flip
from tests.system.page.pages import contents_of


@pytest.fixture
def served(tmp_path):
    with Served(tmp_path) as served:
        yield served


@pytest.fixture
def learned(tmp_path):
    with Served.learned(tmp_path) as served:
        yield served


def label_and_level(contents):
    (model,) = model_statuses(contents)
    return model.label, headline(contents, [model]).level


def test_a_model_is_called_healthy_only_while_it_could_raise_an_alert(served):
    assert label_and_level(contents_of(served)) == ("No data", "unjudged")
    served.serve(10 * MINUTE)
    assert label_and_level(contents_of(served)) == ("Learning", "unjudged")
    served.learn()
    healthy = contents_of(served)
    assert label_and_level(healthy) == ("No alert", "ok")
    assert label_and_level(replace(healthy, taken=healthy.taken + HOUR)) == ("Behind", "unjudged")
    assert label_and_level(replace(healthy, problem="Kafka cannot be reached")) == ("No alert", "unjudged")

    served.feed([{"id": "canary", "version": "new", "score": 0.9, "label": 1}])
    served.serve(5 * MINUTE)
    assert label_and_level(contents_of(served)) == ("Partly checked", "unjudged")
    served.serve(40 * MINUTE, size=2)
    assert label_and_level(contents_of(served)) == ("Not checked", "unjudged")


def test_a_metric_that_needs_no_label_is_no_sign_of_labels(served):
    served.feed([{"id": 1, "score": 0.9}])
    assert served.version()["total"]["metrics"]["selection_rate"]["value"] == 1
    (model,) = model_statuses(contents_of(served))
    assert (model.label, model.key_figures.metric) == ("No labels", "auc")


def test_the_card_has_the_reports_figures_and_a_replay_remembers_what_ended(learned):
    learned.serve(10 * MINUTE, flip(0.3))
    (model,), version = model_statuses(contents_of(learned)), learned.version()
    assert (model.level, model.key_figures.metric, model.key_figures.period.title) == ("critical", "auc", "Mature 10m")
    assert model.key_figures.figure == version["windows"]["10m"]["metrics"]["auc"]
    assert model.key_figures.baseline == version["watched"]["10m"]["auc"]["baseline"]

    learned.serve(90 * MINUTE)
    assert label_and_level(contents_of(learned)) == ("No alert", "ok")
    assert label_and_level(replace(contents_of(learned), files=["rows.csv"])) == ("Alerts ended", "past")


def test_a_card_has_one_incident_with_its_firing_alert_and_its_commonest_suspect_first():
    def alert(incident, start, end, *fields, severity="critical"):
        suspects = tuple(Suspect(field, "x") for field in fields)
        started, ended = START + start * MINUTE, end and START + end * MINUTE
        return Alert(
            f"a{start}", "m", AlertKey("MetricDrop"), started, severity, "", suspects, ended, incident=incident
        )

    alerts = [
        alert("first", 0, 30, "a", "b"),
        alert("overlapping", 1, 2),
        alert("first", 5, 10, "b"),
        alert("first", 20, 40),
        alert("easing", 41, 50),
        alert("easing", 42, None, severity="warning"),
        alert("new", 43, None),
    ]
    firing, past = incident_cards([alert_report(one, False) for one in alerts], {one.id: one for one in alerts})
    shown = [(card.incident.id, len(card.alerts), [s.field for s in card.incident.suspects]) for card in past]
    assert shown == [("overlapping", 1, []), ("first", 3, ["b", "a"])]
    assert [(card.severity, [each["id"] for each in card.alerts]) for card in firing] == [
        ("critical", ["a43"]),
        ("warning", ["a42", "a41"]),
    ]


def test_the_page_the_report_and_the_notifications_have_the_same_incidents(tmp_path):
    with Served.learned(tmp_path) as served:
        for _ in range(2):
            served.serve(10 * MINUTE, flip(0.3))
            served.serve(90 * MINUTE)
        contents = contents_of(served)
    firing, past = incident_cards(contents.report["alerts"], contents.alerts)
    cards = firing + past
    notified = {(sent.incident, alert.id) for sent in served.notifications for alert in sent.alerts}
    assert len(cards) == 2
    assert {(card.incident.id, alert["id"]) for card in cards for alert in card.alerts} == notified
    assert {(alert["incident"], alert["id"]) for alert in contents.report["alerts"]} == notified


def test_a_share_is_never_rounded_to_none_or_all():
    assert [*map(share, (None, 0, 1e-5, 0.99999, 1))] == ["-", "0.0%", "<0.1%", ">99.9%", "100.0%"]
