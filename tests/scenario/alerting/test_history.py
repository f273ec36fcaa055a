"""Tests the report's `notifications`, against what a real webhook is sent and against incidents that are planned."""

import json

import pytest
import yaml

from monitor.alerting.routing import Silence
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, HOUR, MINUTE, SECOND, iso
from monitor.engine import alerting
from monitor.runtime.replay.run import replay
from tests.driver import START, Driver
from tests.running import WATCHED, command, positives, send_until
from tests.services.waiting import wait_for

LIMITS = [{"metric": "recall", "below": 0.7, "severity": "warning"}, {"metric": "recall", "below": 0.3}]
ONLY_LIMITS = {
    "alerts": LIMITS,
    "checks": {"disable": ["MetricDrop", "PredictionDrift", "EstimatedDrop", "NoPredictions"]},
}
MODEL = {"task": "binary", "bucket": "1m", "windows": ["1m"], "check_every": "1m", "labels": {"mature_after": "0"}}
MODEL |= ONLY_LIMITS
GOOD, POOR, BROKEN = (0.9, 0.9), (0.9, 0.1), (0.1, 0.1)
"""The scores of two equal halves of the positives. They give a recall of 1, 0.5 and 0."""


def events(scores, **fields):
    return [event for score in scores for event in positives(score, **fields)]


def serve(driver, *minutes, wall=None):
    for scores in minutes:
        driver.feed(events(scores), at=driver.now + SECOND, wall=wall)
        driver.feed(at=driver.now + MINUTE - SECOND, wall=wall)


def listed(report):
    return [(sent["time"], sent["status"], sent["severity"]) for sent in report["notifications"]]


def minute(number):
    return iso(START + number * MINUTE)


def replayed(folder, **minutes_by_model):
    rows = [
        event
        for model, minutes in minutes_by_model.items()
        for number, scores in enumerate(minutes)
        for event in events(scores, model=model, ts=START + number * MINUTE + SECOND)
    ]
    (path := folder / "events.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return replay(dict.fromkeys(minutes_by_model, ModelSettings.model_validate(MODEL)), [path])


def test_the_report_lists_what_a_webhook_is_sent_through_a_kill_and_a_silence(start_daemon, start_webhook):
    hook, pager = start_webhook(), start_webhook()
    notify = [{"webhook": hook.url, "name": "all"}, {"webhook": pager.url, "match": {"severity": "critical"}}]
    # The long window keeps both limits in one incident, however long the restart takes.
    limits = [limit | {"window": "2s"} for limit in LIMITS]
    model = WATCHED | ONLY_LIMITS | {"windows": ["2s", "10m"], "alerts": limits}
    daemon = start_daemon({"token": "t", "models": {"m": model}, "notify": notify})
    token = {"Authorization": "Bearer t"}

    def send(events):
        daemon.post("/v1/predictions", events, headers=token).raise_for_status()

    def of_model(sent):
        return [each for each in sent if each["model"] == "m"]

    def received():
        """Returns the webhook's bodies in the report's form. A kill may have had one delivered twice."""
        found = [
            {
                "incident": body["groupKey"],
                "model": body["groupLabels"].get("model"),
                "status": body["notification"]["status"],
                "reason": body["notification"]["reason"],
                "severity": body["alerts"][0]["labels"]["severity"],
                "alerts": [alert["fingerprint"] for alert in body["alerts"]],
            }
            for body in list(hook.bodies)
        ]
        return of_model(each for at, each in enumerate(found) if each not in found[:at])

    def firing():
        return [alert for alert in of_model(daemon.report()["alerts"]) if not alert["ended"]]

    wait_for(lambda: (send(events(POOR)), received())[1], "the warning")
    daemon.process.kill()
    daemon.process.start()
    send_until(send, 0.1, lambda: len(received()) == 2, "the critical alert")
    send_until(send, 0.9, lambda: len(received()) == 3 and not firing(), "the end")
    daemon.post("/v1/silences", {"for": "1h"}, headers=token).raise_for_status()
    send_until(send, 0.1, firing, "a silenced incident")
    send_until(send, 0.9, lambda: not firing(), "the silenced incident's end")

    report = daemon.report()  # read without the token
    history = of_model(report["notifications"])
    assert [sent["status"] for sent in history] == ["firing", "worse", "resolved"]
    assert len({alert["incident"] for alert in of_model(report["alerts"])}) == 2
    assert {body["status"] for body in hook.bodies} == {"firing", "resolved"}
    assert [{key: value for key, value in sent.items() if key != "time"} for sent in history] == received()


@pytest.mark.parametrize("receivers", [None, {"all": {}}, {"other": {"model": "other"}}])
def test_a_replay_lists_what_a_daemon_does_whatever_its_receivers(tmp_path, receivers):
    """The last incident is found by the replay's last check, and is still firing at the end."""
    minutes = GOOD, POOR, BROKEN, POOR, GOOD, GOOD, GOOD, BROKEN
    with Driver(tmp_path / "state", MODEL, receivers) as driver:
        for scores in minutes:
            serve(driver, scores)
            driver.restart()
        live = driver.report()
    expected = [("firing", "warning"), ("worse", "critical"), ("resolved", "critical"), ("firing", "critical")]
    assert listed(live) == [(minute(at), *sent) for at, sent in zip((2, 3, 5, 8), expected, strict=True)]
    report = replayed(tmp_path, m=minutes)
    assert report["notifications"][:3] == live["notifications"][:3]
    assert listed(report)[3:] == [(report["models"]["m"]["clock"], "firing", "critical")]


def test_a_replay_lists_the_notifications_of_all_models_in_order_of_time(tmp_path):
    report = replayed(tmp_path, a=[GOOD, GOOD, POOR, GOOD, GOOD, GOOD], b=[GOOD, POOR, POOR, POOR, GOOD, GOOD])
    assert [(sent["time"], sent["model"]) for sent in report["notifications"]] == [
        (minute(at), model) for at, model in ((2, "b"), (3, "a"), (4, "a"), (5, "b"))
    ]


def test_a_backlog_lists_only_what_still_fires_once_it_is_read(tmp_path):
    with Driver(tmp_path, MODEL) as driver:
        serve(driver, BROKEN, GOOD, GOOD, POOR, BROKEN, wall=START + HOUR)
        assert (len({alert["incident"] for alert in driver.report()["alerts"]}), listed(driver.report())) == (2, [])
        serve(driver, BROKEN)
        ((_, status, severity),) = listed(driver.report())
        assert (status, severity) == ("firing", "critical")


def test_a_silenced_incident_is_listed_when_the_silence_ends(tmp_path):
    with Driver(tmp_path, MODEL) as driver:
        driver.engine.silences.add(Silence("id", {}, START, START + 2 * MINUTE + SECOND))
        serve(driver, POOR, POOR, POOR)
        assert listed(driver.report()) == [(iso(START + 2 * MINUTE + SECOND), "firing", "warning")]


def test_a_removed_model_is_listed_as_resolved(tmp_path):
    with Driver(tmp_path, MODEL) as driver:
        serve(driver, POOR)
        driver.restart({"models": {"other": MODEL}})
        driver.advance(START + 2 * MINUTE)
        assert listed(driver.report()) == [(minute(1), "firing", "warning"), (minute(2), "resolved", "warning")]


def test_a_daemon_keeps_the_latest_and_a_replay_keeps_all(tmp_path, monkeypatch):
    monkeypatch.setattr(alerting, "NOTIFICATIONS_KEPT", 3)
    minutes = [POOR, GOOD, GOOD] * 3
    everything = listed(replayed(tmp_path, m=minutes))
    assert len(everything) == 6
    with Driver(tmp_path / "state", MODEL) as driver:
        serve(driver, *minutes)
        assert listed(driver.report()) == everything[-3:]
        driver.restart()
        assert listed(driver.report()) == everything[-3:]


def replay_days(folder, days, *options, timed=True):
    """Runs the command on one batch a day."""
    rows = [
        event | ({"ts": START + day * DAY + HOUR} if timed else {})
        for day, (first, second) in enumerate(days)
        for event in positives(first, country="IN") + positives(second, country="BR")
    ]
    model = MODEL | {"bucket": "1d", "windows": ["1d"], "check_every": "1d", "segments": ["country"]}
    model["checks"] = {"disable": [*MODEL["checks"]["disable"], "MetricDecay"]}
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "monitor.yml").write_text(yaml.safe_dump({"models": {"m": model}}))
    done = command("replay", "monitor.yml", "rows.jsonl", *options, cwd=folder)
    assert done.returncode == 0, done.stderr
    return " ".join(done.stdout.split())


def test_the_command_and_the_page_lead_with_the_incidents(tmp_path):
    days = [GOOD] * 61
    days[10], days[20:22], days[60] = POOR, (POOR, BROKEN), POOR
    text = replay_days(tmp_path, days, "--full", "--html", "page.html")
    count = "3 incidents in 60 days, 1 critical: 1.5 a month, 0.5 critical."
    lead = text[: text.index("m (binary)")]
    assert lead.startswith(count)
    expected = [
        "6 notifications would have been sent",
        "Warning on m, 2026-01-12T00:00:00Z to 2026-01-13T00:00:00Z",
        "MetricThreshold on m default, 2026-01-12T00:00:00Z to 2026-01-13T00:00:00Z recall is 0.5,",
        "Critical on m, 2026-01-22T00:00:00Z to 2026-01-24T00:00:00Z",
        "recall is 0,",
        "Sent 2026-01-22T00:00:00Z: firing (warning) Sent 2026-01-23T00:00:00Z: now critical",
        "Sent 2026-01-24T00:00:00Z: resolved",
        "still firing at the end",
    ]
    positions = [lead.index(part) for part in expected]
    assert positions == sorted(positions)
    assert count in (tmp_path / "page.html").read_text()

    # The overview starts with the most important incident, and gives the least important one line.
    overview = replay_days(tmp_path, days)
    expected = [count, "Critical on m", "recall is 0,", "still firing at the end", "2026-01-13T00:00:00Z: MetricThr"]
    positions = [overview.index(part) for part in expected]
    assert positions == sorted(positions)


def test_a_short_replay_gets_no_rate_and_one_that_could_not_alert_says_so(tmp_path):
    days = [GOOD, GOOD, POOR, GOOD, GOOD, GOOD]
    assert replay_days(tmp_path, days).startswith("1 incident in 5 days, 0 critical. ")
    assert replay_days(tmp_path, days, timed=False).startswith(
        "No incident would have notified. m: no alert could fire"
    )
