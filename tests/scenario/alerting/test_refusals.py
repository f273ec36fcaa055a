"""Tests that a notification that a receiver will not take holds up no other notification."""

import json
import threading
from contextlib import ExitStack
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import msgspec
import pytest

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.alerting.notifier import IncidentNotifier
from monitor.alerting.receivers.alertmanager import AlertmanagerNotifier
from monitor.alerting.receivers.grafana import GrafanaNotifier
from monitor.alerting.receivers.payloads import Annotation
from monitor.checks.findings import AlertKey
from monitor.config.receivers import GrafanaSettings, Receiver
from monitor.core.times import MINUTE, SECOND, WallClock
from monitor.store.logs import OutboxEntry
from tests.running import LIMITS_ONLY, WATCHED, send_until
from tests.scenario.grafana.stand_in import TOKEN, StandIn
from tests.services.waiting import wait_for

HANG_UP, ENDLESS = "no answer", "200, and a body that never ends"


class Picky(BaseHTTPRequestHandler):
    """Answers `server.status` to a body with the word "poison", and keeps all others."""

    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        status = self.server.status if "poison" in text else 200
        self.server.seen.append(text)
        if status == 200:
            self.server.taken.append(json.loads(text))
        if status != HANG_UP:
            self.send_response(200 if status == ENDLESS else status)
            self.end_headers()
        while status == ENDLESS and not self.server.closing.wait(0.1):
            self.wfile.write(b" ")

    def log_message(self, *_):
        pass


@pytest.fixture
def picky():
    with ThreadingHTTPServer(("127.0.0.1", 0), Picky) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.status, server.seen, server.taken, server.closing = 400, [], [], threading.Event()
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


class SkippingClock(WallClock):
    """Moves on by two minutes at each reading, so that every backoff has passed."""

    def __init__(self):
        super().__init__()
        self._times = count(super().now(), 2 * MINUTE)

    def now(self):
        return next(self._times)


def attempt(notifier, times=1):
    for _ in range(times):
        notifier.flush()
        notifier.wait(20)


def alert(word):
    return Alert(word, "fraud", AlertKey("MetricDrop", "v1"), SECOND, "critical", word)


def notification(word, ended=None):
    return Notification("team", word, [msgspec.structs.replace(alert(word), ended=ended, ending=ended and "recovered")])


def loaded(notifier, *bodies, firing=()):
    notifier.accept([OutboxEntry(at, "team", msgspec.json.encode(body)) for at, body in enumerate(bodies, 1)], firing)
    return notifier


def notifier_for(kind, server, *notifications):
    url = server.url.replace("http", "json") if kind == "apprise" else server.url
    return loaded(IncidentNotifier("team", Receiver(**{kind: url}), lambda _: None, SkippingClock()), *notifications)


def received(server):
    """Return for each accepted message the last word of its summary, and whether it announced an end."""
    texts = [body.get("message") or body["alerts"][0]["annotations"]["summary"] for body in server.taken]
    return [(text.splitlines()[0].split()[-1], text.startswith("Back to normal")) for text in texts]


@pytest.mark.parametrize("kind", ["webhook", "apprise"])
@pytest.mark.parametrize("status", [400, 413, 422])
def test_a_refused_notification_is_counted_logged_and_passed_over(picky, caplog, kind, status):
    picky.status = status
    notifier = notifier_for(kind, picky, notification("poison"), notification("next"), notification("next", ended=2))
    attempt(notifier, 3)
    assert received(picky) == [("next", False), ("next", True)]
    assert (notifier.pending, notifier.refused, len(picky.seen)) == (0, 1, 3)
    assert f"team refused the notification about incident poison of fraud: it answered {status}" in caplog.text


@pytest.mark.parametrize(
    ("kind", "status"), [("webhook", 403), ("webhook", 500), ("webhook", HANG_UP), ("apprise", 404), ("apprise", 500)]
)
def test_a_failing_notification_is_overtaken_by_other_incidents_and_still_delivered(picky, kind, status):
    picky.status = status
    stuck = [notification("poison"), replace(notification("over", ended=2), incident="poison"), notification("poison2")]
    notifier = notifier_for(kind, picky, *stuck, notification("next"))
    attempt(notifier, 5)
    assert (received(picky), notifier.pending) == ([("next", False)], 3)
    picky.status = 200
    attempt(notifier)
    assert received(picky)[1:] == [("poison", False), ("over", True), ("poison2", False)]


@pytest.mark.parametrize(
    ("kind", "status"), [("webhook", 429), ("webhook", 503), ("apprise", 503), ("apprise", HANG_UP)]
)
def test_a_receiver_that_is_down_gets_one_request_an_attempt_and_then_all_in_order(picky, kind, status):
    picky.status = status
    notifier = notifier_for(kind, picky, notification("poison"), notification("next"))
    attempt(notifier, 5)
    assert (len(picky.seen), received(picky)) == (5, [])
    picky.status = 200
    attempt(notifier)
    assert received(picky) == [("poison", False), ("next", False)]


def test_an_answer_that_never_ends_holds_up_nothing(picky):
    picky.status = ENDLESS
    notifier = notifier_for("webhook", picky, notification("poison"), notification("next"))
    attempt(notifier)
    assert (received(picky), notifier.pending) == ([("next", False)], 0)


def test_an_alert_that_alertmanager_refuses_keeps_no_other_from_it(picky):
    firing = [alert(word) for word in ("a", "b", "poison", "c")]
    notifier = AlertmanagerNotifier("team", Receiver(alertmanager=picky.url), lambda _: None, SkippingClock())
    attempt(loaded(notifier, Notification("team", "a", firing), firing=firing), 3)
    assert [each["labels"]["id"] for batch in picky.taken for each in batch] == ["a", "b", "c"] * 3
    assert (notifier.pending, notifier.refused) == (0, 1)


@pytest.mark.parametrize(("status", "pending"), [(400, 0), (500, 1)])
def test_an_annotation_that_grafana_does_not_take_holds_up_no_other(status, pending):
    class PickyGrafana(StandIn):
        def answer(self, method, route, query, body):
            return (status, {"message": "no"}) if "poison" in str(body) else super().answer(method, route, query, body)

    with ExitStack() as started:
        started.callback((grafana := PickyGrafana()).close)
        notifier = GrafanaNotifier(
            "team", GrafanaSettings(url=grafana.url, token=TOKEN), lambda _: None, SkippingClock()
        )
        attempt(loaded(notifier, *(Annotation("alert", "fraud", SECOND, word) for word in ("poison", "next"))), 3)
    assert ([each["text"] for each in grafana.annotations], notifier.pending) == (["next"], pending)


def test_the_daemon_counts_a_refusal_and_does_not_send_it_again_after_a_restart(start_inside, picky):
    models = dict.fromkeys(["poison", "fraud"], WATCHED | {"windows": ["2s"]})
    daemon = start_inside({"models": models, "notify": [{"webhook": picky.url, "match": LIMITS_ONLY}]})

    def break_model(name, condition):
        send_until(lambda events: daemon.predict([each | {"model": name} for each in events]), 0.1, condition, name)

    break_model("poison", lambda: picky.seen)
    wait_for(lambda: daemon.series("notifications_refused_total") == [1], "the count")
    daemon.stop()
    daemon.start()
    break_model("fraud", lambda: picky.taken)
    assert sum('"status": "firing"' in text for text in picky.seen if "poison" in text) == 1


STORED = (
    '{"receiver":"team","incident":"1f","alerts":[{"id":"1f","model":"fraud","subject":{"name":"MetricDrop","versio'
    'n":"v1","metric":null,"feature":null,"segment":null,"value":null,"window":null,"rule":null,"experiment":null},'
    '"started":1000000,"severity":"critical","summary":"stored","suspects":[],"ended":null,"ending":null,"clear_sin'
    'ce":null,"until":0,"size":0}]}'
)
"""An outbox entry as release 0.1.0 wrote it."""


def test_an_entry_in_the_stored_format_is_delivered(picky):
    notifier = notifier_for("webhook", picky)
    notifier.accept([OutboxEntry(1, "team", STORED.encode())])
    attempt(notifier)
    assert received(picky) == [("stored", False)]
