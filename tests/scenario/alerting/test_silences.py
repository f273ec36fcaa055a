"""Tests silences: in the engine on a simulated clock, and in the daemon through its command and routes."""

import json

import requests

from monitor.alerting.routing import Silence
from monitor.core.times import DAY, HOUR, MINUTE
from tests.driver import START, Driver
from tests.running import LIMITS_ONLY, WATCHED, command, positives, send_until
from tests.services.waiting import wait_for

RECALL = {"metric": "recall", "below": 0.5}
MODEL = {"task": "binary", "windows": ["1m"], "labels": {"mature_after": "0"}, "alerts": [RECALL]}
DAILY = MODEL | {"windows": ["1d"], "check_every": "1d"}
RECEIVER = {"all": LIMITS_ONLY}


def silence(driver, length, **labels):
    driver.engine.silences.add(Silence("id", labels, driver.now, driver.now + length))


def serve(driver, events, length=MINUTE):
    driver.feed(events)
    driver.advance(driver.now + length)


def notified(driver):
    """Return for each notification whether it is firing, and how many alerts it has."""
    return [(notification.is_firing, len(notification.alerts)) for notification in driver.notifications]


def threshold_alerts(driver):
    return [alert for alert in driver.engine.alerts if alert.key.name == "MetricThreshold"]


def test_an_alert_within_a_silence_is_recorded_and_sends_nothing(tmp_path):
    with Driver(tmp_path, MODEL, RECEIVER) as driver:
        silence(driver, 5 * MINUTE, model="m")
        serve(driver, positives(0.1))
        serve(driver, positives(0.9), 10 * MINUTE)
        assert [alert.ending for alert in threshold_alerts(driver)] == ["recovered"]
        assert (notified(driver), driver.engine.silences.active) == ([], [])


def test_the_end_of_a_silence_notifies_between_checks_but_not_in_a_backlog(tmp_path):
    with Driver(tmp_path, DAILY, RECEIVER) as driver:
        silence(driver, DAY + HOUR)
        serve(driver, positives(0.1), DAY)
        driver.restart()
        driver.advance(START + DAY + HOUR - 1)
        driver.feed(wall=START + DAY + 2 * HOUR)
        assert (len(threshold_alerts(driver)), notified(driver)) == (1, [])
        driver.advance(START + DAY + 2 * HOUR)
        assert notified(driver) == [(True, 1)]
        driver.restart()
        driver.advance(START + DAY + 3 * HOUR)
        assert notified(driver) == [(True, 1)]


def test_a_silence_is_no_resolution_and_hides_none(tmp_path):
    with Driver(tmp_path, MODEL, RECEIVER) as driver:
        serve(driver, positives(0.1))
        silence(driver, DAY)
        serve(driver, positives(0.1))
        assert notified(driver) == [(True, 1)]
        serve(driver, positives(0.9))
        assert notified(driver) == [(True, 1), (False, 1)]


def test_a_silence_covers_only_what_it_names(tmp_path):
    model = MODEL | {"segments": ["country"], "alerts": [RECALL | {"segment": "country"}]}
    with Driver(tmp_path, model, RECEIVER) as driver:
        silence(driver, DAY, segment="country", value="BR")
        serve(driver, positives(0.1, country="BR") + positives(0.1, country="IN"))
        assert [alert.key.value for notification in driver.notifications for alert in notification.alerts] == ["IN"]


def test_a_silence_holds_every_receiver_back_across_a_kill(start_daemon, start_webhook, start_alertmanager):
    hook, team = start_webhook(), start_webhook()
    alertmanager = start_alertmanager(team.url)
    notify = [{kind: at.url, "match": LIMITS_ONLY} for kind, at in (("webhook", hook), ("alertmanager", alertmanager))]
    daemon = start_daemon({"token": "t", "models": {"fraud": WATCHED | {"windows": ["2s"]}}, "notify": notify})
    connection, authorised = ("--url", daemon.url, "--token", "t"), {"Authorization": "Bearer t"}

    def send(events):
        daemon.post("/v1/predictions", events, headers=authorised).raise_for_status()

    def add(body):
        return daemon.post("/v1/silences", body, headers=authorised)

    added = command("silence", "add", "--for", "2h", "--model", "fraud", "--comment", "[b]retraining", *connection)
    silence_id = added.stdout.strip()
    daemon.process.kill()
    daemon.process.start()
    send_until(send, 0.1, lambda: daemon.series("alert_silenced", **LIMITS_ONLY), "the silenced alert")
    assert daemon.series("alert_active", **LIMITS_ONLY) == [1]
    listed = command("silence", "list", *connection[:2]).stdout
    assert listed.startswith(f"{silence_id}  model=fraud until ")
    assert listed.endswith(" [b]retraining\n")
    assert requests.delete(f"{daemon.url}/v1/silences/{silence_id}", timeout=30).status_code == 401
    assert daemon.post("/v1/silences", {"for": "1h"}).status_code == 401
    assert hook.bodies == alertmanager.alerts() == []

    assert command("silence", "remove", silence_id, *connection).returncode == 0
    wait_for(lambda: hook.bodies and team.bodies, "the notifications")
    assert add({"for": "1s", "metric": "recall", **LIMITS_ONLY}).json()["firing"] == 1
    wait_for(lambda: daemon.get("/v1/silences").json() == {"silences": []}, "the silence to expire")
    add({"for": "1h"}).raise_for_status()
    wait_for(lambda: daemon.series("alert_silenced", **LIMITS_ONLY), "the new silence")
    assert (hook.statuses, len(alertmanager.alerts())) == (["firing"], 1)
    send_until(send, 0.9, lambda: "resolved" in hook.statuses and "resolved" in team.statuses, "the resolutions")
    assert hook.statuses == team.statuses == ["firing", "resolved"]

    mistakes = {
        "the models are fraud": {"for": "1h", "model": "frod"},
        "the alerts are MetricThreshold, ": {"for": "1h", "alert": "Drift"},
        "no segment 'country'": {"for": "1h", "segment": "country=BR"},
        "for: 'soon' is not a duration": {"for": "soon"},
        "missing required field `for`": {},
        "unknown field `modle`": {"for": "1h", "modle": "fraud"},
        "length >= 1": {"for": "1h", "model": ""},
    }
    for words, body in mistakes.items():
        reply = add(body)
        assert (reply.status_code, words in reply.json()["detail"]) == (400, True), reply.text
    assert daemon.post("/v1/silences", data=json.dumps({"for": "1h"}), headers=authorised).status_code == 415
    assert requests.delete(f"{daemon.url}/v1/silences/{silence_id}", headers=authorised, timeout=30).status_code == 404
    assert len(daemon.get("/v1/silences").json()["silences"]) == 1
