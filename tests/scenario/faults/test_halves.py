"""Tests how a daemon pairs KServe's requests and responses: through a kill, waits, reloads and `forget`."""

import random
import threading
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from monitor.core import times
from monitor.core.times import DAY, HOUR, MINUTE, SECOND, iso
from monitor.engine.pipeline import ModelPipeline
from monitor.ingest.kserve.halves import REQUEST_WAIT, RESPONSE_WAIT
from monitor.store.backup import back_up
from monitor.store.database import Database
from monitor.store.halves import HalfBlocks
from tests.calls import (
    KSERVE,
    PLAIN,
    Call,
    binary_mode,
    by_country,
    half_counts,
    make_calls,
    of_service,
    statuses,
    totals,
)
from tests.services.waiting import wait_for

ROW = (12.5, "BR", 0.9, 1)


@pytest.fixture
def clock(monkeypatch):
    """Add to `clock.ahead` to let time pass at once."""
    clock = SimpleNamespace(ahead=0)
    clock.time_ns = lambda: time.time_ns() + clock.ahead * 1000
    clock.monotonic_ns = lambda: time.monotonic_ns() + clock.ahead * 1000
    monkeypatch.setattr(times, "time", clock)
    return clock


def post(daemon, half):
    """Posts a half as the logger does. Returns the answer's statuses, and how many responses wait."""
    body, headers = binary_mode(half)
    answer = daemon.post("/v1/predictions", body, headers=headers).json()
    return statuses(answer) | ({"waiting": answer["waiting"]} if "waiting" in answer else {})


def new_call(name, rows=1):
    return Call(name, times.now(), (ROW,) * rows)


def await_halves(daemon, model="m", **counts):
    wait_for(lambda: half_counts(daemon.report(), model) == counts, f"the halves {counts}")
    return daemon.report()


def stored(daemon, model="m"):
    """Returns the bytes of the halves in the last commit."""
    with daemon.service.writer.state.database.committed() as database:
        return b"".join(HalfBlocks(database, model).read())


def forget(daemon, **body):
    return daemon.post("/v1/forget", {"model": "m", "confirm": True} | body)


def test_halves_out_of_order_and_repeated_with_a_kill_between_them_give_the_plain_report(start_daemon):
    daemon = start_daemon({"models": {"m": KSERVE, "plain": PLAIN}})
    calls, rng = make_calls(24, times.now() - HOUR), random.Random(1)
    firsts, seconds = zip(*(rng.sample([call.request, call.response], 2) for call in calls), strict=True)
    repeats = [*rng.sample(firsts, 6), *rng.sample(firsts + seconds, 10)]
    rows, answered = sum(len(call.rows) for call in calls), Counter()
    for half in [*firsts, *seconds[:6], *repeats[:6]]:
        answered.update(post(daemon, half))
    outcomes = [outcome for call in calls for outcome in call.outcomes]
    answered.update(statuses(daemon.post("/v1/outcomes", [each | {"model": "m"} for each in outcomes]).json()))
    daemon.process.kill()
    daemon.process.start()
    for half in [*rng.sample(seconds[6:], 18), *repeats[6:]]:
        answered.update(post(daemon, half))

    # On a busy machine the report lags behind the answers, and the calls are all paired before the last repeats come.
    read = answered.total() - answered["waiting"]
    report = daemon.wait_until_read(read)
    assert half_counts(report) == {"paired": 24}
    repeated = sum(len(half["data"].get("predictions", [0])) for half in repeats)
    assert answered.pop("waiting") == sum("predictions" in half["data"] for half in firsts)
    assert statuses(report["events"]) == answered == {"accepted": 2 * rows, "skipped": 24, "duplicate": repeated}
    daemon.predict([event | {"model": "plain"} for call in calls for event in call.plain()])
    daemon.post("/v1/outcomes", [each | {"model": "plain"} for each in outcomes])
    report = daemon.wait_until_read(read + 2 * rows)
    assert totals(report) == totals(report, "plain")
    assert "halves" not in report["models"]["plain"]
    assert sum(by_country(report).values()) == rows


def test_lone_halves_leave_on_the_models_clock_and_are_counted(clock, start_inside):
    # The outcomes are remembered for less time than passes at once.
    daemon = start_inside({"models": {"m": KSERVE | {"labels": {"wait": "2m", "grace": "1m", "mature_after": "0"}}}})
    answered, failed = new_call("answered", rows=3), new_call("failed")
    assert (post(daemon, answered.response), post(daemon, failed.request)) == ({"waiting": 1}, {"skipped": 1})
    daemon.post("/v1/outcomes", answered.outcomes)
    await_halves(daemon, waiting_requests=1, waiting_responses=1)
    assert daemon.series("waiting_halves", half="response") == [1]

    daemon.stop()
    clock.ahead += REQUEST_WAIT // 2
    daemon.start()
    # The request that ends a wait by moving the clock is answered for itself alone.
    assert post(daemon, failed.request) == {"duplicate": 1}
    report = await_halves(daemon, waiting_requests=1, lone_responses=1)
    [(total, _)] = totals(report).values()
    assert (total["labelled"], by_country(report)) == (3, {"__missing__": 3})
    assert {row["ts"] for row in daemon.get("/v1/rows", model="m").json()["rows"]} == {iso(answered.time)}
    assert (post(daemon, answered.request), post(daemon, answered.request)) == ({"late": 1}, {"duplicate": 1})
    assert post(daemon, answered.response) == {"duplicate": 3}

    clock.ahead += REQUEST_WAIT // 2
    report = await_halves(daemon, lone_requests=1, lone_responses=1, late_requests=1)
    assert statuses(report["events"]) == {"accepted": 6, "duplicate": 5, "late": 1, "skipped": 1}
    assert daemon.series("lone_halves_total") == [1, 1]
    assert stored(daemon) == b""


def test_outcomes_outlast_a_release_that_takes_many_steps(clock, start_inside, monkeypatch):
    monkeypatch.setattr("monitor.ingest.kserve.halves.RELEASE_BYTES", 1)
    daemon = start_inside({"models": {"m": KSERVE | {"labels": {"wait": "2m", "grace": "1m", "mature_after": "0"}}}})
    calls = make_calls(8, times.now() - 10 * SECOND)
    daemon.predict([call.response for call in calls])
    daemon.post("/v1/outcomes", [outcome for call in calls for outcome in call.outcomes])
    clock.ahead += REQUEST_WAIT
    [(total, _)] = totals(await_halves(daemon, lone_responses=8)).values()
    assert total["labelled"] == sum(len(call.rows) for call in calls)


def test_a_half_waits_only_for_the_models_that_may_take_it(start_inside):
    brazil = of_service(**{"features.country": "BR"})
    daemon = start_inside({"models": {"m": KSERVE, "other": KSERVE, "brazil": brazil}})
    call = Call("a", times.now(), (ROW, (3.0, "DE", 0.2, 0)))
    assert post(daemon, call.response) == {"waiting": 1}
    assert stored(daemon)
    assert stored(daemon, "brazil")
    assert not stored(daemon, "other")
    assert post(daemon, call.request) == {"accepted": 3, "skipped": 1}
    report = daemon.report()
    assert (by_country(report), by_country(report, "brazil")) == ({"BR": 1, "DE": 1}, {"BR": 1})
    assert not stored(daemon)
    assert not stored(daemon, "brazil")


def test_halves_pair_while_their_model_is_lent(start_inside, monkeypatch):
    is_checking, may_end, check = threading.Event(), threading.Event(), ModelPipeline.check

    def held(model, is_live):
        is_checking.set()
        assert may_end.wait(60)
        return check(model, is_live)

    daemon = start_inside({"models": {"m": KSERVE | {"bucket": "1s", "windows": ["4s"]}}})
    first, second = new_call("first", rows=2), new_call("second")
    post(daemon, first.request)
    monkeypatch.setattr(ModelPipeline, "check", held)
    try:
        assert is_checking.wait(60)
        assert (post(daemon, first.response), post(daemon, second.response)) == ({"accepted": 2}, {"waiting": 1})
    finally:
        may_end.set()
    assert by_country(await_halves(daemon, paired=1, waiting_responses=1)) == {"BR": 2}


@pytest.mark.parametrize("restart", [False, True], ids=["reload", "restart"])
def test_halves_outlast_an_edit_and_a_removal_and_count_when_the_format_goes(start_inside, restart):
    def run(**models):
        daemon.configure({"models": models})
        if restart:
            daemon.stop()
            daemon.start()
        else:
            daemon.post("/-/reload").raise_for_status()

    daemon = start_inside({"models": {"m": PLAIN}})
    run(m=KSERVE)
    kept, alone, failed = new_call("kept"), new_call("alone", rows=2), new_call("failed")
    for half in (kept.request, alone.response, failed.request):
        post(daemon, half)
    run(other=PLAIN)
    run(m=KSERVE | {"tags": {"team": "risk"}})
    assert post(daemon, kept.response) == {"accepted": 1}
    run(m=PLAIN)
    report = daemon.wait_until_read(5)
    assert by_country(report) == {"BR": 1, "__missing__": 2}
    assert "halves" not in report["models"]["m"]
    assert statuses(report["events"]) == {"accepted": 3, "skipped": 2}
    assert stored(daemon) == b""


def test_forget_reaches_the_waiting_halves_and_spares_the_others(start_inside):
    daemon = start_inside({"models": {"m": KSERVE}})
    day = times.floor(times.now(), DAY) - 2 * DAY
    old, done = (Call(name, day + HOUR, (ROW,)) for name in ("ancient", "done"))
    asked, answered, spared = new_call("asked-1", rows=2), new_call("answered-1", rows=2), new_call("spared-1")
    for half in (old.response, done.request, done.response, asked.request, answered.response, spared.request):
        post(daemon, half)
    before = stored(daemon)
    assert forget(daemon, all=True, confirm=False).ok
    assert stored(daemon) == before
    assert not forget(daemon, **{"from": iso(day + SECOND), "to": iso(day + DAY)}).ok
    assert stored(daemon) == before

    assert forget(daemon, ids=["asked-1:1", "answered-1:0"]).json()["rows"] == 1
    assert [name in stored(daemon) for name in (b"asked", b"answered", b"ancient")] == [False, False, True]
    assert {row["id"] for row in daemon.get("/v1/rows", model="m").json()["rows"]} == {"done", "answered-1:1"}

    assert forget(daemon, **{"from": iso(day), "to": iso(day + DAY)}).json()["predictions"] == 2
    assert b"ancient" not in stored(daemon)
    assert b"spared" in stored(daemon)
    assert (post(daemon, done.response), post(daemon, done.request)) == ({"waiting": 1}, {"accepted": 1, "skipped": 1})

    assert forget(daemon, all=True).ok
    assert stored(daemon) == b""
    assert half_counts(daemon.report()) == {}
    assert post(daemon, spared.response) == {"waiting": 1}


def test_a_backup_has_the_waiting_halves(start_inside, tmp_path):
    daemon, call = start_inside({"models": {"m": KSERVE}}), new_call("a")
    post(daemon, call.request)
    back_up(daemon.state, tmp_path / "copy")
    with Database(tmp_path / "copy") as copy:
        assert b"".join(HalfBlocks(copy, "m").read()) == stored(daemon) != b""


def test_past_the_limit_the_oldest_halves_leave_and_the_report_says_so(start_inside, monkeypatch):
    monkeypatch.setattr("monitor.ingest.kserve.halves.MAX_WAITING", 5)
    daemon = start_inside({"models": {"m": KSERVE}})
    calls = make_calls(30, times.now() - MINUTE - RESPONSE_WAIT)
    daemon.predict([call.request for call in calls[:10]])
    daemon.predict([call.response for call in calls[10:25]])
    daemon.predict([call.response for call in calls[25:]])
    report = await_halves(daemon, lone_requests=10, lone_responses=15, cut_short=25, waiting_responses=5)
    assert by_country(report) == {"__missing__": sum(len(call.rows) for call in calls[10:25])}
    for words in (
        "15 of 15 KServe responses",
        "10 of 10 KServe requests",
        "25 KServe requests or",
    ):
        assert any(words in note for note in report["notes"])
