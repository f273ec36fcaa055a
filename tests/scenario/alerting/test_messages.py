"""Tests what a notification says, and what Apprise makes of it for the services that people use."""

import json
from typing import get_args

import pytest
import requests
from msgspec.structs import replace

from monitor.alerting import templates
from monitor.alerting.alert import Alert
from monitor.alerting.incidents import ALERT_ORDER, Notification, by_importance
from monitor.alerting.notifier import send
from monitor.alerting.receivers.payloads import webhook_body
from monitor.checks.findings import AlertKey, Ending, Suspect
from monitor.config.receivers import ALERT_NAMES, Receiver

MARKUP = "<!channel> <@U1> @everyone <at>ann</at> [click](http://x) <b>bold</b>\nsecond line"


def alert(name, severity="critical", value=None, summary=None):
    key = AlertKey(name, "v1", segment=value and "country", value=value)
    return Alert(f"{name}{value}", "fraud", key, 0, severity, summary or f"{name} in {value or 'all'}.")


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
        *("MetricDrop in all.", "Version: v1", "", "Also firing:"),
        *(f"- MetricDrop: MetricDrop in c{at}." for at in range(5)),
        "And 295 more alerts: `model-monitor report` lists them all.",
    ]
    body = webhook_body(many)
    assert (len(body["alerts"]), body["truncatedAlerts"]) == (50, 251)
    assert body["alerts"][0]["annotations"] == {"summary": "MetricDrop in all.", "suspects": "country=BR, device=web"}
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
    ],
)
def test_text_from_events_is_neither_markup_nor_a_mention(posted, url):
    send(Receiver(apprise=url), notification(replace(alert("MetricDrop", summary=MARKUP), model=MARKUP)))
    sent = json.dumps(posted, ensure_ascii=False)
    assert "everyone" in sent
    for live in ("<!channel", "<@U1", "@everyone", "<at>", "](", "<b>", '"mention"', ">\\nsecond"):
        assert live not in sent


def test_pagerduty_closes_the_incident_that_it_opened(posted):
    pager, firing = Receiver(apprise="pagerduty://key@api"), alert("MetricDrop")
    send(pager, notification(firing))
    send(pager, notification(replace(firing, ended=1, ending="recovered")))
    assert [(body["event_action"], body["dedup_key"]) for body in posted] == [
        ("trigger", "incident"),
        ("resolve", "incident"),
    ]
