"""Tests the stage that pairs KServe's requests and responses, and its store."""

import copy
import math
import random
from collections import Counter
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import sqlalchemy as sql
import yaml

from monitor.config.load import load
from monitor.config.model import ModelSettings
from monitor.core.errors import UserError
from monitor.core.times import HOUR, MAX_TIME, MINUTE, SECOND, iso
from monitor.ingest.batch import WHOLE, Records, Share
from monitor.ingest.decoder import Decoder
from monitor.ingest.kserve.halves import REQUEST_WAIT, RESPONSE_WAIT
from monitor.ingest.kserve.pairing import Pairing, decode_pieces
from monitor.runtime.daemon.halves import DurableHalves
from monitor.store import schema
from monitor.store.database import Database
from monitor.store.state import StateStore
from tests.calls import KSERVE, Call, make_calls, of_service
from tests.driver import START
from tests.unit.ingest.kserve_logger import RECORDED, record, recorded

MODEL = ModelSettings.model_validate(KSERVE)
ROW = (12.5, "BR", 0.9, 1)


def new_pairing(**models):
    models = models or {"m": MODEL}
    return Pairing(models, Decoder(models), is_live=True)


def take(pairing, messages, arrival=START, share=WHOLE):
    records = Records("prediction", messages, np.arange(len(messages)), str, np.full(len(messages), arrival))
    rest, halves = pairing.split(records, share)
    paired = pairing.pair(halves, share)
    paired.batch.extend(decode_pieces([*rest, *pairing.pieces(paired.calls)]))
    return paired.batch


def rows(batch, *columns):
    tables = [(name, events.predictions) for name, events in batch.events if events.predictions]
    return [(name, *row.values()) for name, table in tables for row in table.select(columns).to_pylist()]


def open_halves(database):
    halves = DurableHalves(database, StateStore(database))
    halves.configure({"m": MODEL}, {})
    return halves


def commit(halves, database):
    StateStore(database).save(halves.save())
    database.commit()


@pytest.mark.parametrize("seed", range(3))
def test_any_delays_repeats_and_restarts_give_each_response_once_with_its_own_request(seed, tmp_path):
    rng, calls = random.Random(seed), make_calls(60, START, seed=seed)
    steps, expected = [[] for _ in range(45)], []
    for call in calls:
        # The clock moves after each step. A half that is lost has the step None.
        asked, answered = (rng.choice([None, *range(first, first + 30, 3)] + [first] * 9) for first in (3, 1))
        for step, half in ((asked, call.request), (answered, call.response)):
            for at in [] if step is None else [step, *rng.sample(range(step, 45), rng.choice([0, 0, 2]))]:
                steps[at].append(half)
        if answered is not None:
            meet = asked is not None and -REQUEST_WAIT <= (asked - answered) * MINUTE // 2 <= RESPONSE_WAIT
            countries = [row[1] if meet else "__missing__" for row in call.rows]
            expected += [("m", *each, call.time) for each in zip(call.ids, countries, strict=True)]
    found, counted = [], Counter()
    with Database(tmp_path, throwaway=True) as database:
        halves = open_halves(database)
        for number, step in enumerate([*steps, []]):
            now = START + number * MINUTE // 2 + (0 if number < len(steps) else HOUR)
            batch = take(halves.pairing, rng.sample(step, len(step)), now)
            batch.extend(decode_pieces(halves.release(now, {})))
            found += rows(batch, "id", "segment_0", "ts")
            counted["events"] += batch.count
            commit(halves, database)
            halves = open_halves(database) if rng.random() < 0.3 else halves
        assert not database.connection.execute(sql.select(schema.halves)).all()
    assert sorted(found) == sorted(expected)
    assert counted["events"] == sum(len(half["data"].get("predictions", [0])) for step in steps for half in step)


def test_a_caller_that_uses_an_id_again_makes_a_new_call():
    failed, retried, later = (Call("a", START + at * SECOND, ((1.0, each, 0.9, 1),)) for at, each in enumerate("xyz"))
    pairing = new_pairing()
    batch = take(pairing, [failed.request, retried.request, retried.response])
    assert rows(batch, "segment_0") == [("m", "y")]

    pairing = new_pairing()
    take(pairing, [retried.response])
    pairing.halves["m"].release(MAX_TIME // 2)
    assert rows(take(pairing, [later.request, later.response]), "segment_0") == [("m", "z")]


def test_a_catch_up_pairs_for_its_own_model_and_counts_no_request_again():
    pairing, call = new_pairing(m=MODEL, new=ModelSettings.model_validate(of_service())), Call("a", START, (ROW, ROW))
    first = take(pairing, [call.request, call.response], share=Share({"m"}))
    again = take(pairing, [call.response, call.request], share=Share({"new"}, is_reread=True))
    assert (rows(first, "segment_0"), first.half_statuses) == ([("m", "BR")] * 2, {"skipped": 1})
    assert (rows(again, "segment_0"), again.half_statuses) == ([("new", "BR")] * 2, {})


def test_a_model_of_another_format_still_gets_the_messages():
    source = {"format": "cloudevents", "where": {"$envelope.type": "org.kubeflow.serving.inference.response"}}
    old = ModelSettings.model_validate({"task": "binary", "fields": {"score": "predictions[0]"}, "predictions": source})
    call = Call("a", START, (ROW,))
    batch = take(new_pairing(m=MODEL, old=old), [call.request, call.response])
    assert (sorted(rows(batch, "id")), batch.count) == ([("m", "a"), ("old", "a")], 3)


def test_without_the_format_the_records_are_not_touched():
    records = Records("prediction", [b"{}"], np.arange(1), str)
    [piece], halves = new_pairing(m=ModelSettings()).split(records)
    assert piece.records is records
    assert not halves


def test_memory_and_the_store_are_bounded_and_a_commit_takes_few_statements(tmp_path, monkeypatch):
    monkeypatch.setattr("monitor.ingest.kserve.halves.MAX_WAITING_BYTES", 50_000)
    monkeypatch.setattr("monitor.ingest.kserve.halves.MAX_REMEMBERED", 100)
    monkeypatch.setattr("monitor.store.journal.SMALL_BLOCK_RECORDS", 0)
    calls, statements = make_calls(3000, START), []
    with Database(tmp_path, throwaway=True) as database:
        halves = open_halves(database)
        sql.event.listen(database.connection, "before_cursor_execute", lambda *given: statements.append(given[2]))
        for at in range(0, len(calls), 500):
            take(halves.pairing, [call.request for call in calls[at : at + 500]], START + at)
            halves.release(START, {})
            commit(halves, database)
        assert len(statements) <= 6 * 6
        counts, loaded = halves.counts["m"], open_halves(database).pairing.halves["m"]
        assert 45_000 < sum(len(half.body) for half in loaded.waiting.values()) <= 50_000
        assert counts.cut_short == counts.lone_requests == 3000 - len(loaded.waiting)
        assert database.connection.scalar(sql.select(sql.func.sum(schema.journal.c.size))) <= 200


def test_a_damaged_half_harms_no_other_call():
    rng, deep = random.Random(5), []
    for _ in range(5000):
        deep = [deep]
    values = [None, "", "\ud800", 10**30, math.nan, [], {}, [[]], {1: 2}, b"\xff", deep, True, -1, "x" * 5000]
    pairing = new_pairing()
    for number, good in enumerate(make_calls(120, START)):
        bad = replace(good, id=f"bad-{number}")
        halves = copy.deepcopy([bad.request, bad.response])
        target = rng.choice([*halves, *(half["data"] for half in halves)])
        target[rng.choice([*target, "extra", "$request", "$headers"])] = rng.choice(values)
        batch = take(pairing, [halves[0], good.response, halves[1], good.request])
        assert {(each, row[1]) for each, row in zip(good.ids, good.rows, strict=True)} <= {
            row[1:] for row in rows(batch, "id", "segment_0")
        }
    decode_pieces(pairing.pieces({"m": pairing.halves["m"].release_now(START)}))


@pytest.mark.parametrize("is_included", [False, True])
def test_a_cluster_refuses_the_format(is_included, tmp_path):
    models = {"models": {"m": KSERVE}}
    (tmp_path / "team.yml").write_text(yaml.safe_dump(models))
    kafka = {"bootstrap_servers": "127.0.0.1:9092", "predictions": "p", "outcomes": "o"}
    cluster = {"kafka": kafka, "state": "postgresql://127.0.0.1/monitor", "cluster": {}}
    cluster |= {"include": "team.yml"} if is_included else models
    (tmp_path / "monitor.yml").write_text(yaml.safe_dump(cluster))
    with pytest.raises(UserError, match="cannot run the model m, which has `format: kserve`"):
        load(tmp_path / "monitor.yml")


def test_a_response_never_gets_the_request_of_a_later_call_under_its_id():
    first, second = (Call("a", START + at * 5 * SECOND, ((1.0, each, 0.9, 1),)) for at, each in enumerate("xy"))
    expected = [("m", first.time, "x"), ("m", second.time, "y")]
    for halves in permutations([first.request, first.response, second.request, second.response]):
        # A request that waits alone may be one that the server is slow to answer, so nothing tells these orders apart.
        if max(map(halves.index, (first.request, second.response))) > min(
            map(halves.index, (first.response, second.request))
        ):
            assert sorted(rows(take(new_pairing(), [*halves]), "ts", "segment_0")) == expected
    assert (
        rows(take(new_pairing(), [first.response, second.request, second.response]), "ts", "segment_0") == expected[1:]
    )


def test_a_request_that_is_dated_just_after_its_response_still_pairs():
    call = Call("a", START, (ROW,))
    request = call.request | {"time": iso(START + SECOND // 10)}
    for halves in permutations([request, call.response]):
        assert rows(take(new_pairing(), [*halves]), "segment_0") == [("m", "BR")]


@pytest.mark.parametrize(
    ("reads", "is_kept"),
    [
        ({}, False),
        ({"segments": ["country"]}, True),
        ({"weight": "input[0]"}, True),
        ({"fields": {"id": "features.country"}}, True),
        ({"fields": {"unit": "$message.request.instances[0][1]"}}, True),
    ],
)
def test_a_waiting_request_keeps_its_values_only_if_a_model_reads_them(reads, is_kept):
    model = ModelSettings.model_validate({"task": "binary", "predictions": KSERVE["predictions"]} | reads)
    pairing, call = new_pairing(m=model), Call("a", START, ((12.5, "Brazil", 0.9, 1),))
    take(pairing, [call.request])
    [half] = pairing.halves["m"].waiting.values()
    assert (b"Brazil" in half.body) == is_kept
    assert take(pairing, [call.response]).rejects == []


def test_a_request_without_its_values_gives_the_same_rows_and_rejects():
    source = {"format": "kserve", "columns": ["amount", "age"], "fields": {"id": "$envelope.id"}}
    bare = {"task": "binary", "predictions": source}
    bodies = [recorded(name)[:2] for name in RECORDED]
    bodies += [({"instances": given}, {"predictions": [0.2, 0.8]}) for given in ([[1, 2]], [[1], [2, 3]])]
    messages = [
        record(half, body, id=str(number))
        for number, call in enumerate(bodies)
        for half, body in zip(("request", "response"), call, strict=True)
    ]
    blank, whole = (
        take(new_pairing(m=ModelSettings.model_validate(given)), messages)
        for given in (bare, bare | {"segments": ["age"]})
    )
    assert rows(blank, "id", "served") == rows(whole, "id", "served") != []
    assert [each.detail for each in blank.rejects] == [each.detail for each in whole.rejects] != []
