"""Tests that the end of an incident closes the page that its start opened, at each paging service.

No request leaves the process. `Pager` keeps the incidents that a service would have open, by the rules of its API.
"""

import json
import re
import uuid
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
import requests
from msgspec.structs import replace

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.alerting.notifier import send
from monitor.checks.findings import AlertKey
from monitor.config.receivers import Receiver
from tests.running import LIMITS_ONLY, WATCHED, send_until

# For each service: its URL, the field that identifies an incident, and the field and value that close one.
SERVICES = {
    "pagerduty": ("pagerduty://key@api", "dedup_key", "event_action", "resolve"),
    "opsgenie": ("opsgenie://key", "alias", None, None),
    "opsgenie in the EU": ("opsgenie://key/?region=eu&alias=ml/team", "alias", None, None),
    "jira": ("jira://key", "alias", None, None),
    "incident.io": ("incidentio://SOURCE/token", "deduplication_key", "status", "resolved"),
    "pagertree": ("pagertree://int_abcdefgh", "id", "event_type", "resolve"),
    "splunk": ("splunk://route@key", "entity_id", "message_type", "RECOVERY"),
    "victorops with an entity": ("victorops://route@key/ml?action=critical", "entity_id", "message_type", "RECOVERY"),
    "firehydrant": ("firehydrant://token", "idempotency_key", "status", "CLOSED"),
    "goalert": ("goalert://goalert.invalid/ab12cd34-ab12-4c5d-8e9f-0123456789ab", "dedup", "action", "close"),
    "ilert": ("ilert://key", "alertKey", "eventType", "RESOLVE"),
    "opsimate": ("opsimate://key@opsimate.invalid", "id", "status", "resolved"),
    "signl4": ("signl4://secret", "X-S4-ExternalID", "X-S4-Status", "resolved"),
    "squadcast": ("squadcast://key", "event_id", "status", "resolve"),
}


class Pager:
    def __init__(self, url, key, field, closing):
        self.url, self._key, self._field, self._closing = url, key, field, closing
        self.open, self.requests = {}, []

    @property
    def models(self):
        """The models that the open incidents are about."""
        return sorted(re.search("fraud|churn", json.dumps(body))[0] for body in self.open.values())

    def take(self, request):
        target, is_json = urlsplit(request.url), "json" in request.headers["Content-Type"]
        body = json.loads(request.body) if is_json else dict(parse_qsl(request.body))
        self.requests.append((target.netloc, request.headers.get("Authorization")))
        if closed := re.fullmatch(".*/v2/alerts/([^/]+)/close", target.path):
            if target.query == "identifierType=alias":
                self.open.pop(unquote(closed[1]), None)
        elif self._field and body.get(self._field) == self._closing:
            self.open.pop(body.get(self._key), None)
        else:
            self.open.setdefault(body.get(self._key) or uuid.uuid4(), body)


@pytest.fixture
def start_pager(monkeypatch):
    """Every request goes to the pager, except those to loopback."""
    really_send = requests.Session.send

    def start(*service):
        pager = Pager(*service)

        def intercept(session, request, **options):
            if urlsplit(request.url).hostname == "127.0.0.1":
                return really_send(session, request, **options)
            pager.take(request)
            reply = requests.Response()
            reply.status_code, reply._content = 200, json.dumps({"requestId": str(uuid.uuid4())}).encode()
            return reply

        monkeypatch.setattr(requests.Session, "send", intercept)
        return pager

    return start


def notify_pager(pager, model, severity="critical", ended=None, **details):
    alert = Alert(f"{model}-1", model, AlertKey("MetricDrop", "v1"), 0, severity, f"{model} is worse.")
    alert = replace(alert, ended=ended, ending=ended and "recovered")
    send(Receiver(apprise=pager.url), Notification("pager", alert.id, [alert], **details))


@pytest.mark.parametrize("service", SERVICES)
def test_each_end_closes_its_own_incident(start_pager, service):
    pager = start_pager(*SERVICES[service])
    notify_pager(pager, "fraud", "warning")
    notify_pager(pager, "churn")
    notify_pager(pager, "fraud")
    assert pager.models == ["churn", "fraud"]
    notify_pager(pager, "fraud", ended=1)
    assert pager.models == ["churn"]
    notify_pager(pager, "churn", ended=1)
    assert pager.open == {}
    assert len(set(pager.requests)) == 1


@pytest.mark.parametrize("service", SERVICES)
def test_a_drop_that_doubles_pages_again_and_its_end_closes_both_pages(start_pager, service):
    pager = start_pager(*SERVICES[service])
    notify_pager(pager, "fraud")
    notify_pager(pager, "fraud", reason="doubled", pages=2)
    assert ["uch worse" in json.dumps(body) for body in pager.open.values()] == [False, True]
    notify_pager(pager, "fraud", ended=1, pages=2)
    assert pager.open == {}


@pytest.mark.parametrize(("match", "opened"), [({}, []), ({"alert": "MetricDecay"}, ["info"])])
def test_decay_reaches_a_pager_only_if_its_match_asks_for_it(start_pager, match, opened):
    pager = start_pager(*SERVICES["pagerduty"])
    decay = Alert("id", "fraud", AlertKey("MetricDecay", "v1"), 0, "info", "It has decayed.")
    send(Receiver(apprise=pager.url, match=match), Notification("pager", decay.id, [decay]))
    assert [body["payload"]["severity"] for body in pager.open.values()] == opened


def test_opsgenie_is_sent_news_too_and_gets_all_responders_in_one_alert(start_pager):
    pager = start_pager("opsgenie://key/@ann/@bob", *SERVICES["opsgenie"][1:])
    notify_pager(pager, "fraud", "info")
    (opened,) = pager.open.values()
    assert [each["username"] for each in opened["responders"]] == ["ann", "bob"]


@pytest.mark.parametrize("url", [f"spike://{'a' * 32}", "betterstack://token/ann@example.invalid"])
def test_an_end_pages_nobody_where_apprise_cannot_close(start_pager, url):
    pager = start_pager(url, None, None, None)
    notify_pager(pager, "fraud")
    notify_pager(pager, "fraud", ended=1)
    assert pager.models == ["fraud"]


def test_an_incident_is_closed_after_a_restart_of_the_daemon(start_pager, start_inside):
    pager = start_pager(*SERVICES["opsgenie"])
    notify = [{"apprise": pager.url, "match": LIMITS_ONLY}]
    daemon = start_inside({"models": {"fraud": WATCHED | {"windows": ["2s"]}}, "notify": notify})
    send_until(daemon.predict, 0.1, lambda: pager.open, "the incident")
    daemon.stop()
    daemon.start()
    assert pager.models == ["fraud"]
    send_until(daemon.predict, 0.9, lambda: not pager.open, "its end")
