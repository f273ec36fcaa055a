"""A secret of its own is planted in each place, errors are provoked, and all that comes out is searched."""

import json
import logging
import re
import signal

import pytest
import requests

from monitor.client.client import Client
from monitor.config.load import load
from monitor.config.secrets import Secrets
from monitor.core.errors import UserError
from tests.running import WATCHED, command, positives, produce
from tests.services.waiting import free_port, wait_for
from tests.settings import EVERY_SETTING, SETTINGS, changed

MARK = "hush"
"""This word is part of every secret, and must appear in no message."""


def leaks(text):
    return sorted(set(re.findall(f"(?i).{{0,60}}{MARK}.{{0,30}}", text)))


def test_no_output_of_a_daemon_in_trouble_has_a_secret(start_daemon, start_webhook, kafka, tmp_path, monkeypatch):
    refusing, nobody, topic = start_webhook(), f"127.0.0.1:{free_port()}", kafka.topic()
    refusing.status = 500
    at = f"127.0.0.1:{refusing.server.server_port}"
    for name, value in {"MONITOR_TOKEN": "hush-token", "MISPLACED": "hush-variable"}.items():
        monkeypatch.setenv(name, value)
    key = {"Authorization": "Bearer hush-token"}
    reading = {
        "bootstrap_servers": kafka.address,
        "predictions": topic,
        "schema_registry": f"http://user:hush-registry@{at}",
        "options": {"sasl_plain_password": "hush-sasl", "ssl_password": "hush-key"},
    }
    settings = {
        "token": "${MONITOR_TOKEN}",
        "models": {"m": WATCHED},
        "grafana": {"url": f"http://{nobody}", "token": "hush-grafana"},
        "notify": [
            {"webhook": f"http://user:hush-webhook@{at}/hush-path?key=hush-query"},
            {"alertmanager": f"http://user:hush-alertmanager@{nobody}"},
            {"apprise": f"json://user:hush-apprise@{at}/hush-channel"},
        ],
    }
    daemon, output = start_daemon(settings), []

    def read_routes():
        routes = ("/", "/report.html", "/metrics", "/v1/report", "/v1/rejects", "/-/ready", "/openapi.json")
        output.extend(requests.get(daemon.url + route, headers=key, timeout=30).text for route in routes)

    def every_receiver_failed():
        daemon.post("/v1/predictions", [*positives(0.1), {}], headers=key).raise_for_status()
        return sum(map(bool, daemon.series("notification_failures_total"))) == 4

    def run(*arguments):
        done = command(*arguments)
        output.append(done.stdout + done.stderr)
        return done.returncode

    wait_for(every_receiver_failed, "each receiver to fail")
    assert run("notify", "test", daemon.config) == 2
    read_routes()

    produce(kafka.address, topic, [b"\0\0\0\0\1"])
    unusable = {"bootstrap_servers": "127.0.0.1:${MISPLACED}"}
    oauth = {"token_url": f"http://{at}", "client_id": "monitor", "client_secret": "hush-oauth"}
    for change, cause in [({}, "schema registry"), ({"oauth": oauth}, "token server"), (unusable, "${MISPLACED}")]:
        grafana = {"url": f"http://user:hush-login@{nobody}"}
        daemon.configure(settings | {"kafka": reading | change, "grafana": grafana})
        assert daemon.post("/-/reload", headers=key).ok
        wait_for(lambda cause=cause: cause in daemon.get("/-/ready").text, cause)
        read_routes()
    assert run("check", daemon.config, "--topics") == 2

    for count, setting in enumerate(["models.*.bucket", "models.*.reference"], 1):
        receiver = {"notify": [{"apprise": "hush-unknown://hush"}]} if count == 1 else {}
        daemon.configure(changed(settings, {setting: "${MISPLACED}"} | receiver))
        output.append(daemon.post("/-/reload", headers=key).json()["detail"])
        assert "${MISPLACED}" in output[-1]
        daemon.process.signal(signal.SIGHUP)
        wait_for(lambda count=count: daemon.log.count("not reloaded") == count, "the refusal")
        assert run("check", daemon.config) == 2

    output.append(daemon.post("/-/reload", headers={"Authorization": "Bearer hush-wrong"}).text)
    assert run("report", "--url", f"http://user:hush-url@{nobody}") == 2
    assert run("silence", "list", "--url", daemon.url, "--token", "hush\nheader") == 2
    assert leaks("\n".join([*output, daemon.log])) == []


@pytest.mark.parametrize("secret", ["hush", 'hush\'s\\\t"secret"', "hush+base64==", "ftp://user:hush@host:port"])
def test_no_setting_quotes_a_value_from_the_environment(tmp_path, monkeypatch, secret):
    monkeypatch.setenv("SECRET", secret)
    messages, with_metric = [], changed(SETTINGS, {"models.*.metrics": {"own": {"mean": "score"}}})
    for setting in EVERY_SETTING:
        settings = with_metric if setting.startswith("models.*.metrics.") else SETTINGS
        for value in ("${SECRET}", ["${SECRET}"]):
            (tmp_path / "monitor.yml").write_text(json.dumps(changed(settings, {setting: value})))
            try:
                load(tmp_path / "monitor.yml")
            except UserError as error:
                messages.append(str(error).replace(str(tmp_path), ""))
    assert sum("${SECRET}" in message for message in messages) > 20
    assert leaks("\n".join(messages)) == []


@pytest.mark.parametrize(
    "line",
    [
        *(f"token: {start}hush" for start in ("*", "&", "#", "!", "!a!", "!!int ", "@", "%", "'", '"\\', "[", "a: ")),
        'token: "hush\\UFFFFFFFF"',
        'token: "hush\\ud800"',
        'token: "hush\\nhush"',
        "token: [hush]",
        "token:hush",
        "grafana: {token:hush}",
        "grafana: {url: 'http://u:hush/x@h', token: hush hush}",
        "grafana: {url:http://u:hush@h, url:http://u:hush@h}",
        "notify: [{slack://hush/hush}]",
        "notify: [{apprise: 'slack://hush'}]",
        "listen: u:hush@h:1",
        "kafka: {bootstrap_servers: 'u:hush@h:1'}",
        "kafka: {bootstrap_servers: 'h:1', schema_registry: 'http://u:hush/x@h'}",
        "kafka: {bootstrap_servers: 'h:1', options: {sasl_plain_password=hush}}",
        "kafka: {bootstrap_servers: 'h:1', oauth: {token_url: 'https://u:hush@h', client_secret:hush}}",
        "kafka: {bootstrap_servers: 'h:1', options: {sasl.password: hush}}",
        "kafka: {bootstrap_servers: 'h:1', options: {security_protocol: hush}}",
    ],
)
def test_a_secret_that_is_written_wrongly_is_refused_and_not_shown(tmp_path, line):
    (tmp_path / "monitor.yml").write_text(f"models: [m]\n{line}\n")
    with pytest.raises(UserError) as raised:
        load(tmp_path / "monitor.yml")
    assert leaks(str(raised.value)) == []


def test_a_short_value_is_hidden_only_as_a_whole_word():
    secrets = Secrets()
    secrets.add({"1": "${N}", "": "${EMPTY}"}, min_length=1)
    assert secrets.hide("'1' is not 1s, 0.1 or 1.5") == "'${N}' is not 1s, 0.1 or 1.5"


def test_the_client_shows_no_secret(start_daemon, caplog):
    daemon = start_daemon({"token": "another", "models": ["m"]})
    for url, token in [(f"http://user:hush@{daemon.address}", None), (daemon.url, "hush\nhush")]:
        with pytest.raises(ValueError, match="should") as raised:
            Client(url, token=token)
        assert leaks(str(raised.value)) == []
    with caplog.at_level(logging.WARNING), Client(daemon.url, token="hush\n") as client:
        client.log_prediction(1)
        wait_for(lambda: str(requests.codes.unauthorized) in caplog.text, "the refusal")
        client.close(0)
    assert leaks(caplog.text) == []
