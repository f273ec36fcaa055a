"""Tests that a drop's alert gets its slices and examples from the stored rows, through the engine."""

import numpy as np
import pytest
import requests
from sklearn import metrics

from monitor.alerting import templates
from monitor.core.times import DAY, HOUR, MINUTE
from monitor.engine import slice_finder
from monitor.rows import explain
from tests.driver import START, Driver
from tests.scenario.checks.serving import STEP, Served, events, flip

WHERE = {"country": "DE", "device": "ios"}


def blind(columns):
    """Makes the model see the wrong input in one country, on one device."""
    faulty = (columns["country"] == "DE") & (columns["device"] == "ios")
    columns["seen"][faulty] *= -1
    columns["noise"] += 1


def is_faulty(event):
    return all(event[name] == value for name, value in WHERE.items())


def serve(model, steps, change=blind, size=300, edit=lambda event: event):
    """Serves, and returns the events with their times."""
    sent = []
    for _ in range(steps):
        batch = [edit(event | {"ts": model.now}) for event in events(model.random, size, model.task, change)]
        model.feed(batch)
        model.advance(model.now + STEP)
        sent += batch
    return sent


def drop(model, metric=None):
    drops = [alert for alert in model.engine.firing if alert.key.name == "MetricDrop" and not alert.key.segment]
    return next(alert for alert in drops if metric in (None, alert.key.metric))


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "ranking", "value"])
def test_the_first_page_has_the_slice(tmp_path, task):
    with Served.learned(tmp_path, task) as model:
        sent = {str(event["id"]): event for event in serve(model, 4)}
        page = next(each for each in model.notifications if each.ranked_alerts[0].key.name == "MetricDrop")
        lead = page.ranked_alerts[0]
        assert [each.filters for each in lead.slices] == [WHERE]
        assert lead.slices[0].share > 0.8
        assert len(lead.examples) == 5
        assert all(is_faulty(sent[each]) for each in lead.examples)
        assert "of the added loss, in 1" in templates.text(page)
        before = model.alerts()
        model.restart()
        assert model.alerts() == before
        assert not model.report()["notes"]


def test_slices_and_examples_need_the_token(tmp_path, start_daemon):
    with Served.learned(tmp_path / "state") as model:
        serve(model, 3, edit=lambda event: event | {"id": f"private-{event['id']}"})
        alert = drop(model)
    daemon = start_daemon({"state": str(model.folder), "token": "sesame", "models": {"m": model.settings}})
    report = requests.get(f"{daemon.url}/v1/report", headers={"Authorization": "Bearer sesame"}, timeout=30).json()
    shown = next(each for each in report["alerts"] if each["id"] == alert.id)
    assert (shown["slices"][0]["where"], shown["examples"]) == (WHERE, list(alert.examples))
    assert not any(each["slices"] for each in daemon.report()["alerts"])
    for route in ("/v1/report", f"/?incident={alert.incident}", "/metrics", "/runbook"):
        reply = daemon.get(route)
        assert reply.ok
        assert "private-" not in reply.text + daemon.log


def test_a_slice_has_the_weighted_metric_of_its_rows(tmp_path):
    def weigh(event):
        return event | {"w": 1 + event["id"] % 5}

    with Served(tmp_path, weight="w") as model:
        past = serve(model, 30, None, edit=weigh)
        sent = past + serve(model, 4, edit=weigh)
        began = min(alert.onset for alert in model.engine.firing if alert.key.name == "MetricDrop")
        for name, oracle in {"accuracy": metrics.accuracy_score, "auc": metrics.roc_auc_score}.items():
            alert = drop(model, name)
            expected = []
            for start, end in ((alert.onset, alert.searched_until), (START, began)):
                rows = [event for event in sent if start <= event["ts"] < end and is_faulty(event)]
                label, score, weight = (np.array([event[key] for event in rows]) for key in ("label", "score", "w"))
                expected.append(oracle(label, score if name == "auc" else score >= 0.5, sample_weight=weight))
            (found,) = alert.slices
            assert (found.filters, found.share) == (WHERE, pytest.approx(1, abs=0.2))
            assert [found.value, found.usual] == pytest.approx(expected, abs=1e-3)


def test_an_even_fault_has_examples_and_no_slice(tmp_path):
    with Served.learned(tmp_path) as model:
        sent = {str(event["id"]): event for event in serve(model, 6, flip(0.2))}
        assert not any(alert["slices"] for alert in model.alerts())
        assert [abs(sent[each]["score"] - sent[each]["label"]) > 0.9 for each in drop(model).examples] == [True] * 5


def test_an_earlier_incident_is_no_part_of_the_usual_value(tmp_path):
    with Served.learned(tmp_path, checks={"resolve_after": "10m"}) as model:
        serve(model, 6)
        serve(model, 12, None)
        assert all(alert["segment"] for alert in model.alerts("MetricDrop", firing=True))
        serve(model, 4)
        assert drop(model, "accuracy").slices[0].usual == pytest.approx(0.87, abs=0.03)


def test_a_new_version_is_held_against_the_one_before(tmp_path):
    with Served.learned(tmp_path) as model:
        serve(model, 4, edit=lambda event: event | {"version": "v2"})
        assert (drop(model).key.version, drop(model).slices[0].filters) == ("v2", WHERE)


def test_selective_labels_are_weighted_as_in_the_alert(tmp_path):
    def review(event):
        is_reviewed = 0.1 < event["score"] < 0.9 or event["id"] % 5 == 0
        return event if is_reviewed else {key: value for key, value in event.items() if key != "label"}

    with Served(tmp_path) as model:
        serve(model, 30, None, 600, review)
        serve(model, 6, blind, 600, review)
        assert model.engine.models["m"].view().task.adjustments
        (found,) = drop(model, "accuracy").slices
        # The reviewed rows alone have the accuracies 0.24 and 0.76.
        assert (found.filters, [found.value, found.usual]) == (WHERE, pytest.approx([0.13, 0.87], abs=0.05))


def test_large_periods_are_cut_and_thinned_and_seldom_searched(tmp_path, monkeypatch):
    sizes, original = [], explain.Explainer.explain

    def spy(self, past, now):
        sizes.append((self.metric.name, bool(self.segment), max(len(past), len(now))))
        return original(self, past, now)

    with Served.learned(tmp_path) as model:
        monkeypatch.setattr(slice_finder, "MAX_ROWS", 3000)
        monkeypatch.setattr(explain, "MAX_SEARCHED_ROWS", 1000)
        monkeypatch.setattr(explain.Explainer, "explain", spy)
        serve(model, 24)
        assert drop(model, "accuracy").slices[0].filters == WHERE
        assert max(size for *_, size in sizes) <= 3300
        assert 2 <= sum(each[:2] == ("accuracy", False) for each in sizes) <= 5


@pytest.mark.parametrize("rows", ["off", "failing"])
def test_the_alert_does_not_depend_on_the_search(tmp_path, monkeypatch, rows):
    with Served.learned(tmp_path) as model:
        if rows == "off":
            model.restart(model.settings | {"rows": "off"})
        monkeypatch.setattr(explain, "find_slices", lambda *_: 1 / 0)
        serve(model, 3)
        assert "critical" in model.notified
        assert not drop(model).slices
        assert ("'slices' is failing" in str(model.report()["notes"])) == (rows == "failing")


def test_an_early_drop_is_held_against_the_past_at_the_same_age(tmp_path):
    """Missed positives are reported later than flagged ones, so young rows have a higher recall than old rows."""

    def blind_in_germany(columns):
        columns["seen"][columns["country"] == "DE"] *= -1

    settings = {"task": "binary", "segments": ["country"], "features": {"device": "categorical"}, "bucket": "1d"}
    random, due = np.random.default_rng(0), {}
    with Driver(tmp_path, settings | {"windows": ["1d", "7d"], "labels": {"wait": "30d"}}) as driver:
        for day in range(24):
            rows = events(random, 600, change=blind_in_germany if day >= 18 else None)
            for event in rows:
                label = event.pop("label")
                delay = random.integers(1, 20 if label and event["score"] < 0.5 else 6)
                due.setdefault(day + delay, []).append({"id": event["id"], "label": label})
            driver.feed(rows, due.pop(day, []), at=START + day * DAY + HOUR + MINUTE)
        driver.advance(START + 24 * DAY)
        (alert,) = (
            each for each in driver.engine.firing if (each.key.name, each.key.metric) == ("EarlyDrop", "recall")
        )
        assert alert.slices[0].filters == {"country": "DE"}
        assert alert.slices[0].usual > 0.93  # Mature rows have 0.87.
