"""What the token guards."""

import os
import re
import signal

import pytest
import requests
import yaml

from monitor.api.access import warn_if_open
from monitor.api.app import create_app
from monitor.client.client import Client
from monitor.config.settings import Settings
from monitor.runtime.daemon.service import Service
from tests.running import command
from tests.services.prometheus import Prometheus
from tests.services.waiting import free_port, wait_for

TOKEN = "sésame:打开"
KEY = {"Authorization": f"Bearer {TOKEN}".encode()}
PASSWORD = (b"anyone", TOKEN.encode())
GUARDED = {"token": TOKEN, "models": {"fraud": {"task": "binary"}}}
PRIVATE = GUARDED | {"token_guards": "everything"}
QUERIES = {("POST", f"/prometheus/api/v1/{name}") for name in ("query", "query_range", "series", "labels")}
EVENTS = {("GET", route) for route in ("/v1/rejects", "/v1/rows", "/v1/slice", "/-/drilldown")}


@pytest.fixture(scope="module")
def routes(tmp_path_factory):
    """Each method and path of the app."""
    settings = Settings.model_validate(GUARDED | {"state": tmp_path_factory.mktemp("state")})
    with Service(lambda: settings) as service:
        found = create_app(service).routes
    return {(method, re.sub(r"\{\w+\}", "page.css", route.path)) for route in found for method in route.methods}


def refused(daemon, routes, **options):
    with requests.Session() as session:
        # Compressing the page as a file would take longer than all else.
        session.headers["Accept-Encoding"] = "identity"
        replies = {(method, path): session.request(method, daemon.url + path, **options) for method, path in routes}
    assert all(reply.status_code < 500 for reply in replies.values())
    return {route for route, reply in replies.items() if reply.status_code == 401}


@pytest.mark.parametrize("settings", [GUARDED, PRIVATE], ids=["changes", "everything"])
def test_each_route_is_guarded(start_daemon, routes, settings):
    daemon = start_daemon(settings)
    changes = {route for route in routes if route[0] not in ("GET", "HEAD")} - QUERIES
    assert routes > QUERIES
    assert {("POST", "/-/reload"), ("DELETE", "/v1/silences/page.css")} < changes
    guarded = routes - {("GET", "/-/healthy"), ("GET", "/-/ready")} if settings is PRIVATE else changes | EVENTS
    wrong = ["", "Bearer", "Bearer other", f"Bearer {TOKEN}x", TOKEN, "Basic", "Basic =é", f"Basic {TOKEN}"]
    for text in wrong:
        assert refused(daemon, routes, headers={"Authorization": text.encode() or None}) == guarded, text
    assert refused(daemon, routes, headers=KEY) == set()
    # A browser would send the password along with another site's form.
    assert refused(daemon, routes, auth=PASSWORD) == changes
    counted = requests.get(f"{daemon.url}/metrics", headers=KEY).text
    assert f'refusals_total{{reason="no_token"}} {len(wrong) * len(guarded) + len(changes)}.0' in counted


def test_a_probe_gives_its_reason_only_for_the_token(start_daemon):
    broker = f"127.0.0.1:{free_port()}"
    daemon = start_daemon(PRIVATE | {"kafka": {"bootstrap_servers": broker}})
    open_to_all, authorized = daemon.get("/-/ready"), requests.get(f"{daemon.url}/-/ready", headers=KEY)
    assert (open_to_all.status_code, open_to_all.text) == (503, "Not OK. Send the daemon's token to see why\n")
    assert (authorized.status_code, broker in authorized.text) == (503, True)


def test_the_commands_and_the_client_send_the_token(start_daemon, tmp_path):
    daemon = start_daemon(PRIVATE)
    (tmp_path / "scores.csv").write_text("id,score\n1,0.9\n")
    # As when it is read from a file.
    with Client(daemon.url, token=f"{TOKEN}\n") as client:
        client.log_prediction(2, score=0.1)
        assert client.flush(30)
    calls = [("send", tmp_path / "scores.csv"), ("report", "--html", tmp_path / "page.html"), ("silence", "list")]
    for call in calls:
        done = command(*call, "--url", daemon.url, env=os.environ | {"MONITOR_TOKEN": f"{TOKEN}\n"})
        assert done.returncode == 0, done.stderr
    assert requests.get(f"{daemon.url}/v1/report", headers=KEY).json()["events"]["accepted"] == 2
    without = command("report", "--url", daemon.url)
    assert (without.returncode, "--token, or in MONITOR_TOKEN" in without.stderr) == (2, True)


def test_prometheus_sends_the_token_from_a_file(start_daemon, promtool, tmp_path):
    daemon = start_daemon(PRIVATE | {"token": "sesame"})
    prometheus = Prometheus(tmp_path, daemon.url)
    (tmp_path / "token").write_text("sesame\n")
    config = yaml.safe_load((tmp_path / "prometheus.yml").read_text())
    config["scrape_configs"][0]["authorization"] = {"credentials_file": str(tmp_path / "token")}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    prometheus.process.start()
    try:
        assert wait_for(lambda: prometheus.query("model_monitor_build_info"), "a scrape")
    finally:
        prometheus.process.kill()


def test_a_new_token_takes_over_at_a_reload(start_daemon):
    daemon = start_daemon(GUARDED)
    daemon.configure(PRIVATE | {"token": "another"})
    daemon.process.signal(signal.SIGHUP)
    wait_for(lambda: daemon.get("/metrics").status_code == 401, "the reload")
    assert daemon.post("/-/reload", headers=KEY).status_code == 401
    assert daemon.post("/-/reload", headers={"Authorization": "Bearer another"}).ok


@pytest.mark.parametrize(
    ("host", "is_open"),
    [("0.0.0.0", 1), ("[::]", 1), ("monitor.example", 1), ("", 0), ("127.0.0.2", 0), ("[::1]", 0), ("localhost", 0)],
)
def test_listening_beyond_loopback_without_a_token_is_warned_about(caplog, host, is_open):
    warn_if_open(Settings.model_validate(GUARDED | {"listen": f"{host}:8077"}))
    assert not caplog.messages
    warn_if_open(Settings.model_validate({"listen": f"{host}:8077", "models": ["m"]}))
    assert len(caplog.messages) == is_open


def test_check_and_run_give_that_warning(tmp_path):
    """A state that cannot be opened ends the run before anything listens."""
    (tmp_path / "monitor.yml").write_text("{listen: '0.0.0.0:8077', state: monitor.yml, models: [m]}")
    for name, status in {"check": 0, "run": 2}.items():
        done = command(name, tmp_path / "monitor.yml")
        assert (done.returncode, "there is no `token`" in done.stderr) == (status, True)
