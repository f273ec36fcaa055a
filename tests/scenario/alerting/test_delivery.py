"""Tests delivery end to end: the daemon runs as a child process, with a real Alertmanager and the real Apprise."""

import socket
from datetime import datetime

from tests.running import LIMITS_ONLY, WATCHED, command, positives, send_until
from tests.services.alertmanager import RESOLVE_TIMEOUT_SECONDS
from tests.services.waiting import free_port, wait_for

QUICK = WATCHED | {"windows": ["2s"]}


def settings_with(*receivers, **models):
    return {"models": models or {"fraud": QUICK}, "notify": [{"match": LIMITS_ONLY} | each for each in receivers]}


def types(chat):
    return [body["type"] for body in chat.bodies]


def test_an_incident_stays_firing_in_alertmanager_through_restarts_and_then_resolves(
    start_daemon, start_webhook, start_alertmanager
):
    team = start_webhook()
    alertmanager = start_alertmanager(team.url)
    daemon = start_daemon(settings_with({"alertmanager": alertmanager.url}))
    send_until(daemon.predict, 0.1, lambda: team.bodies, "the notification")
    (first,) = alertmanager.alerts()
    assert {"alertname": "MetricThreshold", "model": "fraud", "severity": "critical"}.items() <= first["labels"].items()
    assert "below the limit of 0.7" in first["annotations"]["summary"]

    def renewed_after():
        (alert,) = alertmanager.alerts()
        return datetime.fromisoformat(alert["updatedAt"]) - datetime.fromisoformat(first["updatedAt"])

    wait_for(lambda: renewed_after().total_seconds() > 2 * RESOLVE_TIMEOUT_SECONDS, "the alert to be sent again")
    daemon.process.kill()
    alertmanager.process.stop()
    alertmanager.process.start()
    assert alertmanager.alerts() == []
    daemon.process.start()
    (again,) = wait_for(alertmanager.alerts, "the alert to come back")
    assert again["labels"] == first["labels"]

    send_until(daemon.predict, 0.9, lambda: "resolved" in team.statuses, "the resolution")
    assert team.statuses == ["firing", "resolved"]
    assert alertmanager.alerts() == []


def test_receivers_that_are_down_across_a_restart_are_sent_each_incident_and_its_end(
    start_daemon, start_webhook, start_alertmanager
):
    """One incident ends before the receivers are back, and one after. The restart also reorders the receivers."""
    hook, chat, team, alive = (start_webhook() for _ in range(4))
    alertmanager = start_alertmanager(team.url)
    alertmanager.process.stop()
    hook.status = chat.status = 500
    secret = "?key=hunter2"
    down = [{"webhook": hook.url + secret}, {"apprise": chat.apprise_url + secret}]
    down.append({"alertmanager": alertmanager.url + secret})
    models = {"brief": QUICK, "long": QUICK}
    daemon = start_daemon(settings_with(*down, {"webhook": alive.url, "name": "alive"}, **models))

    def serve(condition, what, **scores):
        def step():
            daemon.predict([event for model, score in scores.items() for event in positives(score, model=model)])
            return condition()

        wait_for(step, what)

    def statuses_by_model(webhook):
        return {m: [body["status"] for body in webhook.bodies if body["groupLabels"]["model"] == m] for m in models}

    def chat_types(model):
        return [body["type"] for body in chat.bodies if f" {model}: " in body["title"]]

    serve(lambda: len(alive.bodies) == 2, "both incidents", brief=0.1, long=0.1)
    serve(lambda: len(alive.bodies) == 3, "the end of one", brief=0.9, long=0.1)
    wait_for(lambda: daemon.series("notifications_pending", receiver="alive") == [0], "the last delivery")
    assert [count > 0 for count in daemon.series("notifications_pending")] == [True, True, True, False]
    assert [count > 0 for count in daemon.series("notification_failures_total")] == [True, True, True, False]
    exported = daemon.get("/metrics").text + daemon.get("/v1/report").text
    daemon.process.stop()
    daemon.configure(settings_with({"webhook": alive.url, "name": "alive"}, *reversed(down), **models))
    daemon.process.start()

    hook.status = chat.status = 200
    alertmanager.process.start()
    wait_for(lambda: len(hook.bodies) == len(chat.bodies) == len(team.bodies) == 3, "the late deliveries")
    assert statuses_by_model(hook) == statuses_by_model(team) == {"brief": ["firing", "resolved"], "long": ["firing"]}
    serve(lambda: all(len(each.bodies) == 4 for each in (hook, chat, team, alive)), "the other's end", long=0.9)
    assert (
        statuses_by_model(hook)
        == statuses_by_model(team)
        == statuses_by_model(alive)
        == {m: ["firing", "resolved"] for m in models}
    )
    assert chat_types("brief") == chat_types("long") == ["failure", "success"]
    wait_for(lambda: daemon.series("notifications_pending") == [0] * 4, "an empty outbox")
    assert daemon.log.count("Cannot notify") >= 3
    assert not any(text in daemon.log + exported for text in ("hunter2", "/hook", alertmanager.address))


def test_a_receiver_that_hangs_delays_neither_the_others_nor_a_stop(start_daemon, start_webhook):
    alive, other = start_webhook(), start_webhook()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        hanging = [{"apprise": f"json://{address}/{at}?rto=600"} for at in range(40)]
        elsewhere = {"webhook": other.url, "match": {"segment": "country", "value": "BR"}}
        daemon = start_daemon(settings_with(*hanging, {"apprise": alive.apprise_url}, elsewhere))
        send_until(daemon.predict, 0.1, lambda: alive.bodies, "the notification")
        assert daemon.series("notifications_pending")[:40] == [1] * 40
        daemon.process.stop()
    assert daemon.process.exit_status == 0
    assert (types(alive), other.bodies) == (["failure"], [])


def test_with_prometheus_beside_it_an_incident_of_many_segments_notifies_once(
    start_daemon, start_webhook, start_alertmanager, start_prometheus
):
    team = start_webhook()
    alertmanager = start_alertmanager(team.url, only="MetricThreshold")
    limits = [*QUICK["alerts"], QUICK["alerts"][0] | {"segment": "country"}]
    model = QUICK | {"segments": ["country"], "alerts": limits}
    daemon = start_daemon(settings_with({"alertmanager": alertmanager.url}, fraud=model))
    start_prometheus(daemon.address, alertmanager)

    def send_from(*countries):
        return lambda events: daemon.predict(
            [e | {"id": f"{e['id']}{c}", "country": c} for c in countries for e in events]
        )

    def alerts():
        return [alert for alert in alertmanager.alerts() if alert["labels"]["alertname"] == "MetricThreshold"]

    send_until(send_from("BR"), 0.1, lambda: team.bodies, "the notification")
    both = send_from("BR", "IN")
    # Only Prometheus's copies link to one of its graphs.
    send_until(both, 0.1, lambda: sum("/graph?" in each["generatorURL"] for each in alerts()) == 3, "their copies")
    assert len(alerts()) == 3
    assert team.statuses == ["firing"]


def test_the_test_command_says_what_became_of_each(start_webhook, start_alertmanager, tmp_path):
    hook, chat, team, broken = (start_webhook() for _ in range(4))
    broken.status = 403
    config = tmp_path / "monitor.yml"
    config.write_text(f"""
        models: [fraud]
        notify:
          - {{name: hook, webhook: "{hook.url}"}}
          - {{name: chat, apprise: "{chat.apprise_url}", match: {{model: fraud}}}}
          - {{name: team, alertmanager: "{start_alertmanager(team.url).url}/"}}
          - {{name: refusing, apprise: "{broken.apprise_url}/hunter2"}}
          - {{name: gone, webhook: "http://127.0.0.1:{free_port()}/hunter2"}}
    """)
    ran = command("notify", "test", config)
    assert (ran.returncode, ran.stderr) == (2, "2 of 5 test notifications failed.\n")
    assert ran.stdout.splitlines() == [
        "hook (notify[0]): delivered",
        "chat (notify[1]): delivered",
        "team (notify[2]): delivered",
        "refusing (notify[3]): not delivered: it answered 403",
        "gone (notify[4]): not delivered: the connection failed (ConnectionError)",
    ]
    assert [body["title"] for body in chat.bodies] == ["[WARNING] fraud: TestNotification"]

    assert command("notify", "test", config, "--receiver", "hook").returncode == 0
    assert (len(hook.bodies), len(chat.bodies)) == (2, 1)
    unknown = command("notify", "test", config, "--receiver", "hok")
    assert (unknown.returncode, "they are hook, chat" in unknown.stderr) == (2, True)
    wait_for(lambda: "resolved" in team.statuses, "the test alert to end by itself")
    assert team.statuses == ["firing", "resolved"]
    assert not (tmp_path / "state").exists()
