"""The answer to "is anything wrong?", which must never be an all-clear that nothing backs."""

from dataclasses import replace

import pytest

from monitor.core.times import HOUR, MINUTE
from monitor.export.page.formats import share
from monitor.export.page.incidents import incident_cards
from monitor.export.page.status import headline, model_statuses
from tests.scenario.checks.serving import Served, at, flip
from tests.system.page.looking import contents_of


@pytest.fixture
def served(tmp_path):
    with Served(tmp_path) as served:
        yield served


@pytest.fixture
def learned(tmp_path):
    with Served.learned(tmp_path) as served:
        yield served


def told(contents):
    (model,) = model_statuses(contents)
    return model.word, headline(contents, [model]).level


def test_a_model_is_called_well_only_while_it_could_raise_an_alert(served):
    assert told(contents_of(served)) == ("No data", "unjudged")
    served.serve(10 * MINUTE)
    assert told(contents_of(served)) == ("Learning", "unjudged")
    served.learn()
    well = contents_of(served)
    assert told(well) == ("No alert", "ok")
    assert told(replace(well, taken=well.taken + HOUR)) == ("Behind", "unjudged")
    assert told(replace(well, problem="Kafka cannot be reached")) == ("No alert", "unjudged")

    served.feed([{"id": "canary", "version": "new", "score": 0.9, "label": 1}])
    served.serve(5 * MINUTE)
    assert told(contents_of(served)) == ("Partly judged", "unjudged")
    served.serve(40 * MINUTE, size=2)
    assert told(contents_of(served)) == ("Not judged", "unjudged")


def test_the_card_has_the_reports_figures_and_a_replay_remembers_what_ended(learned):
    learned.serve(10 * MINUTE, flip(0.3))
    (model,), version = model_statuses(contents_of(learned)), learned.version()
    assert (model.level, model.glance.metric, model.glance.period.title) == ("critical", "auc", "Mature 10m")
    assert model.glance.figure == version["windows"]["10m"]["metrics"]["auc"]
    assert model.glance.baseline == version["watched"]["10m"]["auc"]["baseline"]

    learned.serve(90 * MINUTE)
    assert told(contents_of(learned)) == ("No alert", "ok")
    assert told(replace(contents_of(learned), files=["rows.csv"])) == ("Alerts ended", "past")


def test_alerts_that_overlapped_are_one_incident_with_its_commonest_suspect_first():
    def alert(model, start, end, *fields):
        suspects = [{"field": field, "value": "x"} for field in fields]
        times = {"started": at(start), "ended": at(end)}
        identity = {"id": f"{model}{start}", "name": "MetricDrop", "model": model}
        return identity | {"severity": "critical", "segment": None, "suspects": suspects} | times

    alerts = [
        alert("m", 0, 30, "a", "b"),
        alert("n", 1, 2),
        alert("m", 5, 10, "b"),
        alert("m", 20, 40),
        alert("m", 41, 50),
    ]
    _, past = incident_cards(alerts)
    found = [(card.incident.model, len(card.alerts), [s.field for s in card.incident.suspects]) for card in past]
    assert found == [("m", 1, []), ("n", 1, []), ("m", 3, ["b", "a"])]


def test_a_share_is_never_rounded_to_none_or_all():
    assert [*map(share, (None, 0, 1e-5, 0.99999, 1))] == ["-", "0.0%", "<0.1%", ">99.9%", "100.0%"]
