"""Tests Grafana annotations: the daemon runs as a child process, and writes to the stand-in for Grafana."""

import html
import time
from datetime import datetime

import msgspec
import pytest

from monitor.alerting.receivers.grafana import GRAFANA, GrafanaNotifier
from monitor.alerting.receivers.payloads import Annotation
from monitor.config.load import load
from monitor.config.receivers import GrafanaSettings
from monitor.core.errors import UserError
from monitor.core.times import SECOND, WallClock
from monitor.store.logs import OutboxEntry
from tests.running import LIMITS_ONLY, WATCHED, positives, send_until
from tests.scenario.grafana.stand_in import HANG, HANG_UP, IN_A_URL, TOKEN
from tests.services.waiting import wait_for

QUICK = WATCHED | {"windows": ["2s"]}
MARKUP = '<img src="x"> & <br>'


def settings_with(grafana, **more):
    return {"models": {"fraud": QUICK}, "grafana": {"url": grafana.url, "token": TOKEN}} | more


def annotations_of(grafana, start="MetricThreshold"):
    return [each for each in grafana.annotations if each["text"].startswith(start)]


def alerts(daemon):
    return [alert for alert in daemon.report()["alerts"] if alert["name"] == "MetricThreshold"]


def milliseconds(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)


def wait_for_empty_outbox(daemon):
    wait_for(lambda: daemon.series("notifications_pending", receiver=GRAFANA) == [0], "an empty outbox")


def test_a_new_version_is_a_point_and_an_alert_becomes_a_region_across_a_crash(grafana, start_daemon):
    daemon = start_daemon(settings_with(grafana))
    began = int(time.time())
    daemon.predict(positives(0.9, version="v1", ts=began - 60))
    daemon.predict(positives(0.9, version=MARKUP, ts=began - 30))

    def send(events):
        daemon.predict([event | {"version": MARKUP} for event in events])

    (start,) = send_until(send, 0.1, lambda: annotations_of(grafana), "the alert's start")
    assert start["timeEnd"] == start["time"]
    daemon.process.kill()
    daemon.process.start()
    send_until(send, 0.9, lambda: "Back to normal" in start["text"], "the alert's end")
    wait_for_empty_outbox(daemon)

    (region,), (version,) = annotations_of(grafana), annotations_of(grafana, "Version")
    (alert,) = wait_for(lambda: [each for each in alerts(daemon) if each["ended"]], "the report")
    assert (region["time"], region["timeEnd"]) == (milliseconds(alert["started"]), milliseconds(alert["ended"]))
    assert region["tags"] == ["model-monitor", "alert", "model:fraud"]
    opening, closing = region["text"].split("<br>")
    assert "<" not in opening + closing
    assert html.unescape(opening).startswith(f"MetricThreshold (critical) on fraud {MARKUP}: {alert['summary']}")
    assert version == {
        "id": version["id"],
        "time": (began - 30) * 1000,
        "timeEnd": (began - 30) * 1000,
        "tags": ["model-monitor", "version", "model:fraud"],
        "text": "Version &lt;img src=&quot;x&quot;&gt; &amp; &lt;br&gt; of fraud began to serve.",
    }


def test_a_grafana_that_hangs_or_refuses_holds_up_nothing_and_gets_it_all_later(grafana, start_daemon, start_webhook):
    team = start_webhook()
    grafana.faults[""] = HANG
    daemon = start_daemon(settings_with(grafana, notify=[{"webhook": team.url, "match": LIMITS_ONLY}]))
    send_until(daemon.predict, 0.1, lambda: team.bodies and grafana.requests, "the notification")
    send_until(daemon.predict, 0.9, lambda: "resolved" in team.statuses, "the resolution")
    daemon.process.stop()
    assert daemon.process.exit_status == 0

    grafana.faults[""] = 401, {"message": f"{TOKEN} has expired"}
    daemon.process.start()
    wait_for(lambda: daemon.series("notification_failures_total", receiver=GRAFANA) > [0], "a counted failure")
    assert daemon.series("notifications_pending", receiver=GRAFANA) >= [2]
    exported = daemon.get("/metrics").text + daemon.get("/v1/report").text
    grafana.faults.clear()
    wait_for_empty_outbox(daemon)
    (region,) = annotations_of(grafana)
    assert region["timeEnd"] > region["time"]
    assert f"Cannot notify {GRAFANA}: it answered 401" in daemon.log
    assert "hunter2" not in daemon.log + exported


def test_reloads_begin_with_what_is_firing_and_end_what_ended_meanwhile(grafana, start_daemon):
    without = {"models": {"fraud": QUICK}}
    by_password = without | {"grafana": {"url": grafana.url.replace("://", f"://{IN_A_URL}@")}}
    daemon = start_daemon(without)

    def reload(settings):
        daemon.configure(settings)
        daemon.post("/-/reload").raise_for_status()

    send_until(daemon.predict, 0.1, lambda: alerts(daemon), "the alert")
    reload(by_password)
    (annotation,) = wait_for(lambda: annotations_of(grafana), "its start")
    reload(without)
    send_until(daemon.predict, 0.9, lambda: alerts(daemon)[0]["ended"], "its end")
    assert annotation["timeEnd"] == annotation["time"]
    reload(by_password)
    wait_for(lambda: annotation["timeEnd"] == milliseconds(alerts(daemon)[0]["ended"]), "the region")
    assert annotations_of(grafana) == [annotation]


def deliver(grafana, annotations):
    """Make one attempt with a new notifier, as after a crash, and return how many annotations are left."""
    notifier = GrafanaNotifier(GRAFANA, GrafanaSettings(url=grafana.url, token=TOKEN), lambda _: None, WallClock())
    notifier.accept([OutboxEntry(at, GRAFANA, msgspec.json.encode(each)) for at, each in enumerate(annotations, 1)])
    notifier.flush()
    notifier.wait(60)
    return notifier.pending


def test_neither_a_lost_answer_nor_a_second_delivery_doubles_one_of_many(grafana):
    starts = [Annotation("alert", "a&b #1", SECOND, f"Alert {at}") for at in range(120)]
    end = Annotation("alert", "a&b #1", SECOND, "Alert 119", 5 * SECOND, "Over.")
    again = Annotation("alert", "a&b #1", 2 * SECOND, "Alert 119")
    grafana.faults["POST"] = HANG_UP
    assert (deliver(grafana, starts), len(grafana.annotations)) == (120, 1)
    grafana.faults.clear()
    assert deliver(grafana, [*starts, end, again]) == deliver(grafana, [*starts, end, again]) == 0
    assert [(each["text"], each["time"], each["timeEnd"]) for each in grafana.annotations] == [
        *((f"Alert {at}", 1000, 1000) for at in range(119)),
        ("Alert 119<br>Over.", 1000, 5000),
        ("Alert 119", 2000, 2000),
    ]


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ("{token: hunter2}", "grafana.url: required"),
        ("{url: 'admin:hunter2@127.0.0.1'}", "grafana.url: should be like"),
        ("{url: 'http://127.0.0.1', token: ''}", "grafana.token: should be"),
        ("{url: 'http://admin:hunter2@127.0.0.1', token: hunter2}", "grafana: give a token or a user in the URL"),
    ],
)
def test_a_wrong_setting_is_named_and_its_secret_is_not(tmp_path, section, words):
    (tmp_path / "monitor.yml").write_text(f"models: [fraud]\ngrafana: {section}")
    with pytest.raises(UserError) as raised:
        load(tmp_path / "monitor.yml")
    assert words in str(raised.value)
    assert "hunter2" not in str(raised.value).replace(str(tmp_path), "")
