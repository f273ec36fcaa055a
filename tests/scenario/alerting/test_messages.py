"""Tests what a notification says, and what Apprise makes of it for the services that people use."""

import json
import re
import socket
from typing import get_args

import pytest
import requests
from msgspec.structs import replace

from monitor.alerting import templates
from monitor.alerting.alert import Alert, Slice
from monitor.alerting.incidents import ALERT_ORDER, Notification, by_importance
from monitor.alerting.links import Links
from monitor.alerting.notifier import send
from monitor.alerting.receivers.payloads import alertmanager_ended, alertmanager_firing, webhook_body
from monitor.checks.findings import AlertKey, Ending, Suspect
from monitor.config.match import ALERT_NAMES
from monitor.config.receivers import Receiver
from monitor.config.settings import Settings
from monitor.export.page.runbook import runbook_page

MARKUP = "<!channel> <@U1> @everyone <at>ann</at> [click](http://x) <b>bold</b>\nsecond line"
PAGE, RUNBOOK = "http://127.0.0.1:8077/?incident=7f", "http://127.0.0.1:8077/runbook#metricdrop"


def alert(name, severity="critical", value=None, summary=None):
    key = AlertKey(name, "v1", segment=value and "country", value=value)
    return Alert(f"{name}{value}", "fraud", key, 0, severity, summary or f"{name} in {value or 'all'}.", incident="7f")


def notification(*alerts):
    return Notification("team", "incident", list(alerts))


@pytest.fixture
def posted(monkeypatch):
    """Collect the bodies that would have been posted. No connection is made."""
    bodies = []

    def keep(_, request, **__):
        bodies.append(json.loads(request.body))
        reply = requests.Response()
        reply.status_code, reply._content = 200, b"ok"
        return reply

    monkeypatch.setattr(requests.Session, "send", keep)
    return bodies


def test_the_most_important_alert_comes_first():
    ordered = [alert("MetricDrop"), alert("MetricThreshold"), alert("MetricDrop", value="BR"), alert("FeatureDrift")]
    ordered.append(alert("MetricDrop", "warning"))
    assert by_importance(reversed(ordered)) == ordered
    assert sorted(ALERT_ORDER) == sorted(ALERT_NAMES)


def test_an_incident_of_hundreds_of_alerts_is_one_short_message():
    lead = replace(alert("MetricDrop"), suspects=(Suspect("country", "BR"), Suspect("device", "web")))
    many = notification(*(alert("MetricDrop", value=f"c{at}") for at in range(300)), lead)
    assert templates.title(many) == "[CRITICAL] fraud: MetricDrop and 300 more alerts"
    assert templates.text(many).splitlines() == [
        *("MetricDrop in all.", "Version: v1", f"Incident: {PAGE}", f"Runbook: {RUNBOOK}", "", "Also firing:"),
        *(f"- MetricDrop: MetricDrop in c{at}." for at in range(5)),
        "And 295 more alerts: `model-monitor report` lists them all.",
    ]
    body = webhook_body(many)
    assert (len(body["alerts"]), body["truncatedAlerts"]) == (50, 251)
    assert body["alerts"][0]["annotations"] == {
        "summary": "MetricDrop in all.",
        "suspects": "country=BR, device=web",
        "incident_url": PAGE,
        "runbook_url": RUNBOOK,
    }
    assert len(templates.text(notification(*[alert("MetricDrop", summary="x" * 5000)] * 9))) < 2000


@pytest.mark.parametrize("ending", sorted({*get_args(Ending), "accepted"}))
def test_each_ending_has_a_sentence(ending):
    over = notification(replace(alert("MetricDrop"), ended=1, ending=ending))
    assert templates.title(over) == f"[RESOLVED] fraud: MetricDrop{', not recovered' if ending == 'persisted' else ''}"
    assert ". The alert was: MetricDrop in all." in templates.text(over)


@pytest.mark.parametrize(
    "url",
    [
        "slack://T1/B2/c3",
        "workflows://127.0.0.1/flow/signature",
        f"discord://{'1' * 24}/{'t' * 64}",
        "mmost://127.0.0.1/t",
        "gchat://space/key/token",
    ],
)
def test_text_from_events_is_neither_markup_nor_a_mention(posted, url):
    slices = tuple(Slice((Suspect("a", MARKUP[:50]), Suspect("b", MARKUP[-50:])), 0.5, 0.9, 1) for _ in range(2))
    send(Receiver(apprise=url), notification(replace(alert("MetricDrop", summary=MARKUP), model=MARKUP, slices=slices)))
    sent = json.dumps(posted, ensure_ascii=False)
    assert PAGE in sent
    assert RUNBOOK in sent
    assert "everyone" in sent
    for live in ("<!channel", "<@U1", "@everyone", "<at>", "](http://x", "<b>", '"mention"', ">\\nsecond"):
        assert live not in sent


def test_pagerduty_closes_the_incident_that_it_opened(posted):
    pager, firing = Receiver(apprise="pagerduty://key@api"), alert("MetricDrop")
    send(pager, notification(firing))
    send(pager, notification(replace(firing, ended=1, ending="recovered")))
    assert [(body["event_action"], body["dedup_key"]) for body in posted] == [
        ("trigger", "incident"),
        ("resolve", "incident"),
    ]
    assert posted[0]["links"] == [{"href": PAGE}]


def test_every_receiver_gets_the_worst_slice_and_the_links_but_no_id():
    worst = Slice((Suspect("country", "BR"), Suspect("amount", "__missing__")), 0.63, 0.9, 0.97)
    other = Slice((Suspect("device", "web"),), 0.8, 0.9, 0.2)
    drop = replace(alert("MetricDrop"), key=AlertKey("MetricDrop", "v1", "recall"))
    drop, links = replace(drop, slices=(worst, other), examples=("payment-17",)), Links("https://ml.test/monitor")
    messages = [
        templates.text(notification(drop), links),
        webhook_body(notification(drop), links),
        alertmanager_firing(drop, 0, 1, links),
        alertmanager_ended(drop.as_ended(1, "recovered"), 2, links),
    ]
    for message in map(json.dumps, messages):
        assert "Where country is BR and amount is missing: recall 0.63, usually 0.9; 97% of the added loss." in message
        assert "https://ml.test/monitor/?incident=7f" in message
        assert "https://ml.test/monitor/runbook#metricdrop" in message
        assert "payment-17" not in message


def test_the_longest_message_keeps_its_links():
    long = "x" * 5000
    where = (Suspect(long, long), Suspect(long, long))
    lead = replace(alert("MetricDrop", summary=long), key=AlertKey("MetricDrop", long), slices=(Slice(where, 0, 1, 1),))
    message = notification(lead, *[replace(alert("EarlyDrop", summary=long), suspects=where)] * 9)
    assert len(templates.title(message) + templates.text(message)) < 2000
    assert f"{PAGE}\nRunbook: {RUNBOOK}\n" in templates.text(message)


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ({"listen": "[::1]:9"}, "http://[::1]:9"),
        ({"listen": "0.0.0.0:9"}, f"http://{socket.gethostname()}:9"),
        ({"listen": "0.0.0.0:9", "url": "https://ml.test/monitor/"}, "https://ml.test/monitor"),
    ],
)
def test_links_lead_to_where_people_reach_the_daemon(settings, url):
    assert Links.of(Settings(models=["m"], **settings)).url == url


def test_the_served_runbook_has_each_alert_and_no_dead_link():
    page = runbook_page()
    anchors = {f"#{anchor}" for anchor in re.findall(r'<h\d id="(.*?)"', page)}
    assert {f"#{name.lower()}" for name in ALERT_NAMES} <= anchors
    assert set(re.findall(r'<a [^>]*?href="(.*?)"', page)) <= {"./", *anchors}


def test_the_slice_that_most_metrics_agree_on_is_named():
    def drop(metric, *fields):
        slices = tuple(Slice((Suspect(field, "7"),), 0.6, 0.9, 1, 0.25, 0.004) for field in fields)
        return replace(alert("MetricDrop"), id=metric, key=AlertKey("MetricDrop", "v1", metric), slices=slices)

    message = notification(drop("precision"), drop("recall", "age"), drop("accuracy", "store"), drop("auc", "store"))
    figures = "accuracy 0.6, usually 0.9; 100% of the added loss, in 25% of the predictions (usually 0.4%)."
    assert f"Where store is 7: {figures}" in templates.text(message).splitlines()
