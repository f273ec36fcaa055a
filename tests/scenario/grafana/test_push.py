"""Tests the command `grafana push` against the stand-in for Grafana."""

import json
import os
import ssl
import subprocess

import pytest
from typer.testing import CliRunner

from monitor.cli.app import create_app
from monitor.core.errors import UserError
from tests.running import command
from tests.scenario.grafana.stand_in import DENIED, HANG, IN_A_URL, TOKEN, source
from tests.services.packages import ROOT
from tests.services.waiting import free_port

COMMITTED = [json.loads(path.read_text()) for path in sorted((ROOT / "dashboards/json").glob("*.json"))]
FIRST = COMMITTED[0]["uid"]
BAD_GATEWAY = 502, f"<html><h1>502 Bad Gateway</h1>No message for Authorization: Bearer {TOKEN}</html>"


def push(url, *flags, token=TOKEN):
    """Run the command, and return what it did to each dashboard, such as "created"."""
    arguments = ["grafana", "push", "--url", url, *map(str, flags)]
    ran = CliRunner().invoke(create_app(["grafana"]), arguments, env={"GRAFANA_TOKEN": token}, catch_exceptions=False)
    assert ran.exit_code == 0, ran.output
    assert "hunter2" not in ran.output
    return [line.split()[0] for line in ran.stdout.splitlines() if "/d/" in line]


def refusal(url, *flags, **options):
    with pytest.raises(UserError) as raised:
        push(url, *flags, **options)
    assert "hunter2" not in str(raised.value)
    return str(raised.value)


def chosen(grafana, name="datasource"):
    """Return the pairs of folder and data source that the installed dashboards have."""
    return {
        (each["meta"]["folderTitle"], variable.get("current", {}).get("value"))
        for each in grafana.dashboards.values()
        for variable in each["dashboard"]["templating"]["list"]
        if variable["name"] == name
    }


def test_every_dashboard_is_installed_and_a_second_push_writes_nothing(grafana):
    assert push(grafana.url) == ["created"] * len(COMMITTED)
    assert [each["dashboard"]["panels"] for each in grafana.dashboards.values()] == [d["panels"] for d in COMMITTED]
    assert chosen(grafana) == {("Model monitor", "uid-Prometheus")}
    grafana.requests.clear()
    assert push(grafana.url) == ["unchanged"] * len(COMMITTED)
    assert grafana.writes == []


def test_the_history_is_added_once_and_is_never_taken_for_the_prometheus(grafana):
    push(grafana.url)
    assert len(grafana.sources) == 2
    push(grafana.url, "--daemon-url", "http://monitor:8077/")
    added = grafana.sources[-1]
    assert (added["type"], added["access"], added["url"]) == ("prometheus", "proxy", "http://monitor:8077/prometheus")
    assert not added["basicAuth"]
    assert chosen(grafana, "history") == {("Model monitor", added["uid"])}
    grafana.requests.clear()
    assert {*push(grafana.url), *push(grafana.url, "--daemon-url", "http://monitor:8077")} == {"unchanged"}
    assert grafana.writes == []
    grafana.dashboards.clear()
    push(grafana.url)
    assert chosen(grafana) == {("Model monitor", "uid-Prometheus")}


def test_the_daemons_token_is_a_password_and_does_not_follow_to_another_address(grafana):
    grafana.sources.append(source("Model monitor history (eu)") | {"jsonData": {"tlsAuthWithCACert": True}})
    push(grafana.url, "--daemon-url", "https://eu.test", "--daemon-token", "hunter2-daemon")
    push(grafana.url, "--daemon-url", "https://eu.test")
    _, _, saved = grafana.sources
    assert (saved["basicAuth"], saved["secureJsonData"]) == (True, {"basicAuthPassword": "hunter2-daemon"})
    assert saved["jsonData"] == {"tlsAuthWithCACert": True}
    assert chosen(grafana, "history") == {("Model monitor", "uid-Model monitor history (eu)")}
    push(grafana.url, "--daemon-url", "https://us.test")
    assert (grafana.sources[-1]["url"], grafana.sources[-1]["basicAuth"]) == ("https://us.test/prometheus", False)


def test_a_history_that_cannot_be_saved_changes_no_dashboard(grafana):
    assert "--daemon-url: should be like" in refusal(grafana.url, "--daemon-url", "http://me:hunter2@monitor:8077")
    assert "give --daemon-url too" in refusal(grafana.url, "--daemon-token", "hunter2")
    grafana.faults["POST /api/datasources"] = DENIED
    assert "needs the Admin role" in refusal(grafana.url, "--daemon-url", "http://monitor:8077")
    grafana.sources.append(source("Model monitor history") | {"readOnly": True})
    assert "from a file" in refusal(grafana.url, "--daemon-url", "http://monitor:8077")
    assert grafana.dashboards == {}


def test_a_dashboard_that_differs_is_replaced(grafana):
    push(grafana.url)
    grafana.dashboards[FIRST]["dashboard"]["panels"] = []
    assert push(grafana.url) == ["updated"] + ["unchanged"] * (len(COMMITTED) - 1)
    assert grafana.dashboards[FIRST]["dashboard"]["panels"] == COMMITTED[0]["panels"]


def test_a_push_that_failed_half_way_is_completed_in_the_same_folder(grafana):
    grafana.faults["POST /api/dashboards"] = BAD_GATEWAY
    assert f'Cannot save "{COMMITTED[0]["title"]}"' in refusal(grafana.url)
    grafana.faults.clear()
    assert push(grafana.url) == ["created"] * len(COMMITTED)
    assert len(grafana.folders) == 1


def test_the_choices_stay_until_others_are_given(grafana):
    grafana.sources = [source("A", default=True), source("B")]
    push(grafana.url)
    assert chosen(grafana) == {("Model monitor", "uid-A")}
    push(grafana.url, "--folder", "ML", "--datasource", "B")
    assert set(push(grafana.url)) == {"unchanged"}
    assert chosen(grafana) == {("ML", "uid-B")}
    push(grafana.url, "--datasource", "uid-A")
    assert chosen(grafana) == {("ML", "uid-A")}


@pytest.mark.parametrize(("name", "title"), [("Team 1200", "Team 1200"), ("inner", "Nested")])
def test_a_folder_is_found_past_the_first_page_or_inside_another(grafana, name, title):
    grafana.folders = [{"uid": f"f{at}", "title": f"Team {at}"} for at in range(1500)]
    grafana.folders.append({"uid": "inner", "title": "Nested", "parentUid": "f0"})
    push(grafana.url, "--folder", name)
    assert (chosen(grafana), len(grafana.folders)) == ({(title, "uid-Prometheus")}, 1501)


@pytest.mark.parametrize(
    ("flags", "words"),
    [((), "Use --datasource to choose"), (("--datasource", "Loki"), "no Prometheus data source 'Loki'")],
)
def test_no_data_source_is_guessed(grafana, flags, words):
    grafana.sources.append(source("Mimir"))
    message = refusal(grafana.url, *flags)
    assert words in message
    assert "has Prometheus, Mimir." in message
    assert grafana.writes == []


@pytest.mark.parametrize(("answer", "words"), [((200, []), "has no Prometheus"), (DENIED, "may not list")])
def test_with_no_data_source_in_sight_push_installs_and_warns(grafana, caplog, answer, words):
    grafana.faults["GET /api/datasources"] = answer
    assert set(push(grafana.url)) == {"created"}
    assert words in caplog.text


def test_provisioned_dashboards_are_left_alone(grafana):
    grafana.dashboards[FIRST] = {"dashboard": {"uid": FIRST}, "meta": {"provisioned": True}}
    assert "loads these dashboards from files" in refusal(grafana.url)
    assert grafana.writes == []


def test_push_signs_in_by_flag_by_password_or_not_at_all_and_under_a_sub_path(start_grafana):
    grafana = start_grafana(sub_path="/tools/grafana")
    assert push(f"{grafana.url}/", "--token", f"{TOKEN}\n", token="another")
    assert push(grafana.url.replace("://", f"://{IN_A_URL}@"), token=None)
    assert "with its sub-path" in refusal(grafana.url.removesuffix("/tools/grafana"))
    grafana.admitted = [None]
    assert push(grafana.url, token=None)


def test_a_private_ca_is_trusted_only_when_given(start_grafana, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "ca.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=grafana -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    grafana = start_grafana(tls=tls)
    assert "For a private CA, give --ca-file" in refusal(grafana.url)
    for wrong in (key, tmp_path / "absent.pem"):
        assert f"{wrong} cannot be read as certificates" in refusal(grafana.url, "--ca-file", wrong)
    assert grafana.requests == []
    assert push(grafana.url, "--ca-file", certificate)
    assert "the TLS handshake failed" in refusal(start_grafana().url.replace("http", "https"))


@pytest.mark.parametrize(
    ("call", "fault", "words"),
    [
        ("POST /api/folders", DENIED, "answered 403 (You'll need additional permissions to perform this action). The"),
        ("GET", (401, {"message": f"no such key:\n{TOKEN}"}), "answered 401 (no such key: ***). Check the token"),
        ("GET", (200, "<html>Sign in</html>"), "what answered is not Grafana's API"),
        ("GET", (200, {"hello": "world"}), "what answered is not Grafana's API"),
        ("POST /api/dashboards", (204, ""), "what answered is not Grafana's API"),
        ("POST /api/dashboards", (302, "", [("Location", "/api/datasources")]), "answered 302, a redirect"),
        ("POST /api/dashboards", (500, ["odd"]), "answered 500."),
    ],
)
def test_an_odd_answer_is_explained(grafana, call, fault, words):
    grafana.faults[call] = fault
    assert words in refusal(grafana.url)


@pytest.mark.parametrize(
    ("url", "token", "words"),
    [
        ("127.0.0.1:{port}", None, "--url: should be like"),
        ("http://admin:hunter2", None, "--url: should be like"),
        ("http://127.0.0.1:{port}/hunter2@127.0.0.1", None, "write / ? # as"),
        ("http://127.0.0.1:{port}/?auth_token=hunter2", None, "with no ? or #"),
        ("http://admin:hunter2@127.0.0.1:{port}", TOKEN, "not both"),
        ("http://127.0.0.1:{port}", "Bearer hunter2", "--token: should be a service account's token alone"),
        ("http://admin:hunter2@127.0.0.1:{port}", None, "the connection failed (Connection refused)"),
    ],
)
def test_a_wrong_call_is_explained(url, token, words):
    assert words in refusal(url.format(port=free_port()), token=token)


@pytest.mark.parametrize(
    ("token", "fault", "cause"),
    [
        (f"{TOKEN}x", None, "it answered 401 (Invalid API key). Check the token, or the user and password"),
        (TOKEN, BAD_GATEWAY, "it answered 502. Grafana may be down behind its proxy"),
        (TOKEN, HANG, "it did not answer within 1s"),
    ],
    ids=["401", "502", "timeout"],
)
def test_a_failure_is_one_line_and_exit_code_2(grafana, token, fault, cause):
    grafana.faults["GET"] = fault
    ran = command("grafana", "push", "--url", grafana.url, "--timeout", "1s", env=os.environ | {"GRAFANA_TOKEN": token})
    assert (ran.returncode, ran.stdout) == (2, "")
    assert ran.stderr == f"Cannot list the data sources at {grafana.url}: {cause}.\n"
