"""Tags route, silence and label a model's alerts. Changing them neither repeats an alert nor loses it."""

from monitor.alerting.receivers.payloads import webhook_body
from monitor.alerting.routing import Silence
from monitor.core.times import HOUR, MINUTE
from tests.driver import Driver
from tests.running import LIMITS_ONLY, WATCHED, command, positives, send_until
from tests.scenario.alerting.test_silences import MODEL, serve
from tests.scenario.faults.conftest import start_inside  # noqa: F401

RISK, GROWTH = (MODEL | {"tags": {"team": team}} for team in ("risk", "growth"))


def told(driver):
    return [(notification.receiver, notification.status) for notification in driver.notifications]


def test_lists_and_wildcards(tmp_path):
    matches = {
        "tag": {"team": "risk"},
        "list": {"team": ("maps", "risk"), "model": ("x", "m")},
        "wildcard": {"team": "r*k", "metric": "*"},
        "no: one label differs": {"team": "risk", "severity": "info"},
        "no: a prefix": {"team": "ris"},
        "no: only * is special": {"team": ("ri?k*", "[r]isk*")},
        "no: the label is absent": {"feature": "*"},
    }
    with Driver(tmp_path, RISK, {name: LIMITS_ONLY | match for name, match in matches.items()}) as driver:
        serve(driver, positives(0.1))
        assert [receiver for receiver, _ in told(driver)] == ["tag", "list", "wildcard"]
        assert webhook_body(driver.notifications[0])["commonLabels"]["team"] == "risk"


def test_a_firing_alert_moves_to_its_new_team_and_ends_for_both(tmp_path):
    matches = {"all": LIMITS_ONLY, **{team: LIMITS_ONLY | {"team": team} for team in ("risk", "growth")}}
    with Driver(tmp_path, RISK, matches) as driver:

        def for_alertmanager():
            engine = driver.engine
            sent = engine.alerting.router.for_alertmanagers({"am": LIMITS_ONLY}, engine.alert_history, (), driver.now)
            engine.commit()
            return [(alert.is_firing, alert.labels) for notification in sent for alert in notification.alerts]

        serve(driver, positives(0.1))
        ((_, labels),) = for_alertmanager()
        driver.restart(GROWTH)
        serve(driver, positives(0.1))
        assert told(driver) == [("all", "firing"), ("risk", "firing"), ("growth", "firing")]
        assert (for_alertmanager(), [alert.fired_labels for alert in driver.engine.firing]) == ([], [labels])
        serve(driver, positives(0.9), 10 * MINUTE)
        assert told(driver)[3:] == [(name, "resolved") for name in matches]
        assert (for_alertmanager(), labels["team"]) == ([(False, labels)], "risk")


def test_the_old_teams_silence_does_not_hide_an_alert_from_the_new(tmp_path):
    with Driver(tmp_path, RISK, {"all": LIMITS_ONLY}) as driver:
        driver.engine.silences.add(Silence("id", {"team": "risk"}, driver.now, driver.now + HOUR))
        serve(driver, positives(0.1))
        assert told(driver) == []
        driver.restart(GROWTH)
        serve(driver, positives(0.1))
        assert told(driver) == [("all", "firing")]


def test_tags_in_the_report_the_series_and_the_silence_command(start_inside):  # noqa: F811
    tags = {"team": 'r"isk', "tier": "1"}
    daemon = start_inside({"models": {"m": WATCHED | {"tags": tags}}})
    refused = command("silence", "add", "--for", "1h", "--tag", "tier=2", "--url", daemon.url)
    assert (refused.returncode, "the tags are tier=1" in refused.stderr) == (2, True)
    assert command("silence", "add", "--for", "1h", "--tag", "tier=1", "--url", daemon.url).returncode == 0
    send_until(daemon.predict, 0.1, lambda: daemon.series("alert_silenced", **tags), "a silenced alert")
    report = daemon.report()
    assert report["models"]["m"]["tags"] == report["alerts"][0]["tags"] == tags
    assert daemon.series("model_tags_info", model="m", **tags) == daemon.series("tagged_info", tag="tier=1") == [1]
