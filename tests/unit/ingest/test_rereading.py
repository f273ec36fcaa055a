"""Tests the bookkeeping by which a record that several readers come by counts once, and what a cluster reports."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from monitor.config.settings import Settings
from monitor.core.times import DAY
from monitor.engine.counts import Counts, Recounts
from monitor.engine.schedule import Clock
from monitor.ingest.batch import Records, Reject, Share
from monitor.ingest.decoder import Decoder
from monitor.ingest.kafka.connection import SourceCheckpoint
from monitor.runtime.daemon.bookmarks import Bookmarks, load_bookmarks
from monitor.store.database import Database
from monitor.store.state import StateStore
from monitor.store.unclaimed import BLOCK_SIZE, UnclaimedCodes
from tests.driver import START


def settings(**models):
    return Settings.model_validate({"kafka": {"bootstrap_servers": "127.0.0.1:1"}, "models": models})


def on_topic(topic):
    return {"task": "binary", "predictions": {"topics": topic}, "outcomes": {"topics": f"{topic}-labels"}}


def records(topic, *events):
    payloads = [each if each is None or isinstance(each, bytes) else json.dumps(each).encode() for each in events]
    return Records(None, payloads, np.arange(len(events)), str, np.full(len(events), START), topic)


def test_the_stored_codes_agree_with_a_dictionary(tmp_path):
    random, expected = np.random.default_rng(0), {}
    with Database(tmp_path) as database:
        codes = UnclaimedCodes(database)
        for step in range(40):
            partition, offsets = step % 2, np.unique(random.integers(0, 3 * BLOCK_SIZE, 3000))
            if step % 3:
                codes.set("t", partition, offsets, step)
                expected |= {(partition, offset): step for offset in offsets.tolist()}
            else:
                found = codes.pop("t", partition, offsets).tolist()
                assert found == [expected.pop((partition, offset), 0) for offset in offsets.tolist()]
            if step % 4 == 3:
                codes.save(wall=step)
                codes = UnclaimedCodes(database)
        codes.expire(before=40)
        assert not codes.pop("t", 0, np.arange(3 * BLOCK_SIZE)).any()


def test_recounted_events_move_in_the_report_and_stay_in_the_counters_whenever_they_are_counted():
    bad = Reject("prediction", "", "bad_score", "", "m", "")
    counts, recounts = Counts().add({"rejected": 6, "skipped": 4}), Recounts()
    counts.reasons = {"unknown_model": 6}
    first = Counts(dict(counts.statuses), dict(counts.reasons))
    recounts.expect({("m", "unknown_model"): 6, ("m", "skipped"): 4})
    for statuses, rejects in [({}, [bad]), ({"accepted": 3, "duplicate": 1}, []), ({"accepted": 5}, [])]:
        counts = counts.without(recounts.settle("m", statuses, rejects))
        counts.add(Counter(statuses) + Counter(rejected=len(rejects)), rejects)
        assert counts.without(recounts) == first
    assert (+Counter(counts.statuses), counts.reasons) == (
        {"accepted": 8, "duplicate": 1, "rejected": 1},
        {"bad_score": 1},
    )
    assert not recounts.owed


def test_a_reread_gives_only_the_events_of_its_share():
    decoder = Decoder(settings(a=on_topic("t"), b=on_topic("t")).models)
    events = records("t", {"model": "a", "id": 1, "score": 1}, {"model": "b", "id": 1, "score": 7}, b"{", None)
    assert decoder.decode(events, share=Share({"a"})).count == 3
    again = decoder.decode(events, share=Share({"b"}, is_reread=True))
    assert (again.count, [reject.reason for reject in again.rejects]) == (1, ["bad_score"])
    assert [(name, positions.tolist()) for name, positions in again.claimed] == [("b", [1])]


def test_a_record_whose_headers_cannot_be_read_is_rejected_by_its_first_reader_alone():
    def envelope(_):
        raise ValueError("the name of a Kafka header is not UTF-8")

    decoder = Decoder(settings(a=on_topic("t") | {"fields": {"id": "$key"}}).models)
    events = replace(records("t", {"score": 1}), envelope=envelope)
    assert [decoder.decode(events, share=Share(None, is_reread)).count for is_reread in (False, True)] == [1, 0]


@pytest.mark.parametrize(("beside", "taken"), [({"a"}, 0), (set(), 1)])
def test_a_renamed_model_takes_the_events_of_its_old_name_and_a_neighbour_does_not(beside, taken):
    decoder = Decoder(settings(a=on_topic("t")).models, {"gone": beside})
    batch = decoder.decode(records("t", {"model": "gone", "id": 1, "score": 1}))
    assert (len(batch.events), len(batch.rejects), len(batch.unclaimed)) == (taken, 1 - taken, 1 - taken)


@pytest.mark.parametrize("documents", [{"clock": Clock(time=START - DAY)}, {"alerts": {}}], ids=["events", "none"])
def test_a_model_that_was_renamed_before_the_upgrade_keeps_its_events_and_reads_nothing_again(tmp_path, documents):
    configured = settings(new=on_topic("t"), idle=on_topic("t2"))
    main = SourceCheckpoint({("t", 0): 9}, dict.fromkeys(configured.topics, "1"))
    with Database(tmp_path) as database:
        for name, own in {"old": documents, "new": {"clock": Clock(time=START)}, "idle": {"alerts": {}}}.items():
            StateStore(database, name).save(own)
        bookmarks = load_bookmarks(database, StateStore(database), configured, main)
    bookmarks.configure(configured, main, START)
    assert (sorted(bookmarks.current), bookmarks.catching_up) == (["idle", "new"], [])
    decoder = Decoder(configured.models, bookmarks.removed_beside)
    assert [name for name, _ in decoder.decode(records("t", {"model": "old", "id": 1, "score": 1})).events] == ["new"]


def test_a_cluster_says_what_each_model_has_missed():
    def configure(offset, **models):
        main = SourceCheckpoint({("shared", 0): offset, ("own", 0): 5}, {"shared": "1", "own": "2"})
        bookmarks.configure(settings(**models), main, START)
        bookmarks.give_up(settings(**models), main, START)

    bookmarks, shared = Bookmarks(["stays", "back", "alone"]), on_topic("shared")
    configure(10, stays=shared)
    configure(1210, stays=shared, back=shared, alone=on_topic("own"), new=shared, apart=on_topic("fresh"))
    back, new = bookmarks.notes(bookmarks.current, START)
    assert back.startswith("back: the cluster read about 1,200 records of its topics before")
    assert new.startswith("new: joined the cluster at 2026-01-01T00:00:00Z. A cluster does not catch up")
    assert [*bookmarks.notes(bookmarks.current, START + 15 * DAY)] == [back]
    assert (len(bookmarks.current), bookmarks.catching_up) == (5, [])
