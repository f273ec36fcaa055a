"""What a web page on another site can do to the daemon, and who may read the contents of events."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
from playwright.sync_api import sync_playwright

from monitor.config.load import load
from monitor.core.errors import UserError
from tests.running import command
from tests.services.waiting import free_port, wait_for
from tests.system.cluster.workers import clustered, settle

CARD = "4111-1111-1111-1111"
MODELS = {"models": {"fraud": {"task": "binary"}}}
KEY = {"Authorization": "Bearer sesame"}
CHANGES = {
    ("POST", "/v1/silences"): {"for": "1000d"},
    ("POST", "/v1/baseline/reset"): {"model": "fraud"},
    ("POST", "/v1/baseline/undo"): {"model": "fraud"},
    ("POST", "/v1/predictions"): {"id": 1, "score": 0.5},
    ("POST", "/-/reload"): None,
    ("DELETE", "/v1/silences/1"): None,
}
READS = ("/", "/report.html", "/metrics", "/v1/report", "/v1/silences", "/-/ready", "/-/healthy", "/-/columns")


def ask(daemon, route, method="GET", body=None, **headers):
    """The request always goes to the daemon's own address, whatever its headers say."""
    return requests.request(method, daemon.url + route, json=body, headers=headers, timeout=30)


def reject_a_card(daemon, **headers):
    ask(daemon, "/v1/predictions", "POST", {"id": "bad", "score": CARD}, **headers).raise_for_status()
    wait_for(lambda: CARD in ask(daemon, "/v1/rejects", **headers).text, "the rejected event")


def test_a_page_of_another_origin_changes_nothing(start_inside):
    daemon = start_inside(MODELS)
    pages = [
        {"Origin": "http://other.test:8077", "Host": "other.test:8077"},
        {"Origin": "http://other.test"},
        {"Origin": "http://127.0.0.1:3000"},
        {"Origin": "null"},
        {"Origin": "", "Host": ""},
    ]
    for headers in pages:
        for (method, route), body in (CHANGES | {("GET", "/v1/rejects"): None}).items():
            assert ask(daemon, route, method, body, **headers).status_code == 403, (route, headers)
    assert daemon.get("/v1/silences").json() == {"silences": []}
    assert daemon.report()["events"]["read"] == 0
    assert daemon.series("http_refusals_total", reason="foreign_origin") == [len(pages) * (len(CHANGES) + 1)]
    assert ask(daemon, "/v1/silences", "POST", {"for": "1h"}, Origin=daemon.url).ok


def test_rejects_are_served_only_under_a_name_that_no_page_can_take(start_inside):
    daemon = start_inside(MODELS)
    reject_a_card(daemon)
    for host in ("localhost:8077", "LOCALHOST", "10.1.2.3:80", "[::1]:8077"):
        assert CARD in ask(daemon, "/v1/rejects", Host=host).text
    for host in ("other.test", "127.0.0.1.other.test:8077", "localhost.other.test", "[", "monitor:8077"):
        reply = ask(daemon, "/v1/rejects", Host=host)
        assert (reply.status_code, "set `url`" in reply.text, CARD in reply.text) == (403, True, False), host
    for route in ("//v1/rejects", "/v1/rejects/", "/v1/%72ejects", "/assets/..%2Fv1%2Frejects"):
        assert CARD not in ask(daemon, route, Host="other.test").text


def test_programs_reach_the_daemon_under_any_name(start_inside):
    daemon = start_inside(MODELS)
    reject_a_card(daemon)
    for route in READS:
        reply = ask(daemon, route, Host="monitor:8077")
        assert (reply.status_code, CARD in reply.text) == (200, False), route
    assert ask(daemon, "/v1/predictions", "POST", {"id": 1, "score": 0.5}, Host="monitor:8077").json()["accepted"] == 1


def test_url_names_the_host_and_origin_of_a_proxy(start_inside):
    daemon = start_inside(MODELS | {"url": "https://Mönitor.test:443/ml/"})
    host = "xn--mnitor-wxa.test"
    reject_a_card(daemon, Host=host)
    silence = partial(ask, daemon, "/v1/silences", "POST", {"for": "1h"})
    assert silence(Host=host, Origin=f"https://{host}").ok
    assert silence(Origin=f"https://{host}").ok
    assert silence(Host=host, Origin=f"https://{host}:8443").status_code == 403
    assert silence(Host=host, Origin=f"https://{host}.other.test").status_code == 403


@pytest.mark.parametrize("url", ["monitor.test", "ftp://monitor.test", "http://u:hush@monitor.test", "http://m.test?a"])
def test_a_wrong_url_is_refused(tmp_path, url):
    (tmp_path / "monitor.yml").write_text(f"models: [m]\nurl: '{url}'")
    with pytest.raises(UserError, match="url: should be like") as raised:
        load(tmp_path / "monitor.yml")
    assert "hush" not in str(raised.value).replace(str(tmp_path), "")


def test_with_a_token_rejects_need_it_under_every_name(start_inside):
    daemon = start_inside(MODELS | {"token": "sesame"})
    reject_a_card(daemon, Host="model-monitor.ml.svc:8077", **KEY)
    without = daemon.get("/v1/rejects")
    assert (without.status_code, without.headers["WWW-Authenticate"][:5]) == (401, "Basic")
    assert CARD in requests.get(f"{daemon.url}/v1/rejects", auth=("anyone", "sesame"), timeout=30).text
    assert [route for route in READS if not daemon.get(route).ok or CARD in daemon.get(route).text] == []
    assert daemon.get("/nothing").status_code == 404
    assert ask(daemon, "/-/reload", "POST", Origin="http://other.test", **KEY).status_code == 403


@pytest.mark.parametrize(
    ("settings", "stranger", "owner"), [({"token": "sesame"}, {}, KEY), ({}, {"Host": "other.test"}, {})]
)
def test_a_note_quotes_a_row_only_to_those_who_may_read_events(start_inside, tmp_path, settings, stranger, owner):
    (tmp_path / "held.csv").write_text(f"score,label\n0.9,1\n0.1,0\n{CARD},1\n")
    daemon = start_inside({"models": {"fraud": {"task": "binary", "reference": str(tmp_path / "held.csv")}}} | settings)
    for route in ("/v1/report", "/", "/report.html"):
        withheld = ask(daemon, route, **stranger).text
        assert ("1 rows of held.csv are left out" in withheld, CARD in withheld) == (True, False), route
        assert CARD in ask(daemon, route, **owner).text
    assert CARD in command("report", "--json", "--url", daemon.url, "--token", "sesame").stdout


def test_a_worker_that_relays_decides_as_the_evaluator_does(kafka, postgres, start_daemon, tmp_path):
    (tmp_path / "held.csv").write_text(f"score,label\n0.9,1\n0.1,0\n{CARD},1\n")
    models = {"fraud": {"task": "binary", "reference": str(tmp_path / "held.csv")}}
    topics = kafka.topic(), kafka.topic()
    settings = clustered(kafka, postgres.database(), topics, models=models) | {"url": "https://monitor.test"}
    workers = [start_daemon(settings) for _ in range(2)]
    evaluator = settle(workers)
    (relay,) = (worker for worker in workers if worker is not evaluator)
    reject_a_card(relay, Host="monitor.test")
    assert ask(relay, "/v1/rejects", Host="other.test").status_code == 403
    assert [CARD in ask(relay, "/v1/report", Host=host).text for host in ("other.test", "monitor.test")] == [
        False,
        True,
    ]
    silence = partial(ask, relay, "/v1/silences", "POST", {"for": "1h"})
    assert silence(Host="other.test", Origin="http://other.test").status_code == 403
    assert silence(Origin=relay.url).ok
    assert relay.get("/v1/history", model="fraud", metric=["auc", "recall"]).status_code == 400
    assert relay.post("/prometheus/api/v1/query", data={"query": "1+1", "time": 4}).json()["data"]["result"] == [4, "2"]
    assert len(evaluator.get("/v1/silences").json()["silences"]) == 1
    relay.predict([{"id": at, "score": at / 10, "label": 1} for at in range(10)])
    asked = {"model": "fraud", "where": ["score>=0.2", "label=1"]}
    wait_for(lambda: relay.get("/v1/rows", **asked).json()["matched"] == 8, "the rows of every shard")
    assert relay.get("/v1/slice", **asked).json()["groups"][0]["summary"]["metrics"]["recall"]["value"] == 5 / 8
    file = relay.get("/v1/rows", **asked, format="parquet")
    assert (file.content[:4], '"matched": 8' in file.headers["X-Model-Monitor-Rows"]) == (b"PAR1", True)
    assert ask(relay, "/v1/slice?model=fraud", Host="other.test").status_code == 403


SCRIPT = """async (base) => {
  const post = (route, options) => fetch(base + route, {method: "POST", ...options}).catch(() => null);
  await post("/-/reload", {mode: "no-cors"});
  await post("/v1/silences", {headers: {"Content-Type": "application/json"}, body: '{"for": "1000d"}'});
  return fetch(base + "/v1/rejects").then((reply) => reply.text(), () => "");
}"""


def test_a_script_in_a_real_browser_gets_nothing(start_inside, chromium, tmp_path):
    """Chromium resolves other.test to loopback, as it would after the page's owner has changed its address."""
    daemon = start_inside(MODELS)
    reject_a_card(daemon)
    daemon.configure({"models": ["reloaded"]})
    files = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", free_port()), files) as site, sync_playwright() as playwright:
        threading.Thread(target=site.serve_forever, args=(0.05,), daemon=True).start()
        flags = ["--host-resolver-rules=MAP other.test 127.0.0.1", "--no-proxy-server"]
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.goto(f"http://other.test:{site.server_port}/")
        assert CARD not in page.evaluate(SCRIPT, daemon.url)
        page.goto(daemon.url.replace("127.0.0.1", "other.test") + "/-/healthy")
        assert CARD not in page.evaluate(SCRIPT, "")
        site.shutdown()
    assert list(daemon.service.settings.models) == ["fraud"]
    assert daemon.get("/v1/silences").json() == {"silences": []}
