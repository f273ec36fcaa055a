"""Tests `POST /v1/forget` and the command `forget` on a running daemon."""

import json

import pytest
from typer.testing import CliRunner

from monitor.cli.app import create_app
from monitor.core.errors import UserError
from monitor.core.times import HOUR, floor, iso, now
from tests.scenario.forget.batches import steady

TOKEN = {"Authorization": "Bearer a-long-enough-token"}
START = floor(now(), HOUR) - 2 * HOUR
PERIOD = {"from": iso(START), "to": iso(START + HOUR)}


@pytest.fixture
def daemon(start_inside):
    daemon = start_inside({"models": {"m": {"task": "binary"}}, "token": "a-long-enough-token"})
    daemon.post(
        "/v1/predictions", steady(4, START, version=2) + steady(3, START + HOUR), headers=TOKEN
    ).raise_for_status()
    return daemon


def versions(daemon):
    return [*daemon.report()["models"]["m"]["versions"]]


def test_the_route_removes_only_with_the_token_and_a_confirmation(daemon):
    body = {"model": "m", "version": "2.0"}
    assert daemon.post("/v1/forget", body | {"confirm": True}).status_code == 401
    planned = daemon.post("/v1/forget", body, headers=TOKEN).json()
    assert [planned[key] for key in ("confirmed", "versions", "remembered", "rows")] == [False, {"2": 4}, 4, 4]
    assert daemon.post("/v1/forget", body | {"confirm": True}, headers=TOKEN).json() == planned | {"confirmed": True}
    assert versions(daemon) == ["default"]
    daemon.stop()
    daemon.start()
    assert versions(daemon) == ["default"]

    for wrong, words in [
        ({}, "Say what to forget"),
        (PERIOD | {"all": True}, "Say what to forget"),
        ({"ids": ["a"], "version": "2"}, "Say what to forget"),
        ({"from": PERIOD["from"]}, "to: a period needs both"),
        (PERIOD | {"from": ""}, "from: a period needs both"),
        (PERIOD | {"to": "soon"}, "to: "),
        ({"from": PERIOD["to"], "to": PERIOD["from"]}, "`from` must be before `to`"),
        ({"ids": []}, "the list is empty"),
        ({"version": ""}, "no version ''"),
        ({"version": "2"}, "the versions are default"),
        ({"model": "n", "all": True}, "There is no model 'n'"),
        ({"all": True, "until": 1}, "unknown field `until`"),
    ]:
        reply = daemon.post("/v1/forget", {"model": "m", "confirm": True} | wrong, headers=TOKEN)
        assert (reply.status_code, words in reply.json()["detail"]) == (400, True), reply.text
    assert versions(daemon) == ["default"]


def test_the_command_says_what_it_will_remove_and_asks(daemon):
    def run(*words, answer=""):
        options = "--url", daemon.url, "--token", "a-long-enough-token"
        return CliRunner().invoke(create_app(["forget"]), ["forget", "m", *words, *options], input=answer)

    period = "--from", PERIOD["from"], "--to", PERIOD["to"]
    for answer in ("n\n", ""):
        declined = run(*period, answer=answer)
        assert "4 predictions, from the metrics, the history and the totals (4 of 2)" in declined.stdout
        assert isinstance(declined.exception, UserError)
    assert json.loads(run(*period, "--dry-run", "--yes", "--json").stdout)["predictions"] == 4
    assert "Removed 4 predictions and 4 rows." in run(*period, answer="y\n").stdout
    assert "nothing to remove" in run(*period).stdout
    assert "Removed 0 predictions and 1 row." in run("--id", f"{START + HOUR}-0", "--yes").stdout
    assert versions(daemon) == ["default"]
    assert run("--all", "--yes").exit_code == 0
    assert versions(daemon) == []
