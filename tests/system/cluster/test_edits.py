"""A cluster delays destructive edits and recycles codes as one daemon does."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from monitor.core.times import DAY, HOUR
from tests.system.cluster.test_parts import SHARDS, START, Cluster, batch_of

MODEL = {"task": "binary", "bucket": "1h", "windows": ["1h"], "labels": {"wait": "3d", "mature_after": "0"}}
EXPERIMENT = {"e": {"model": "m", "control": "a", "arms": ["b"], "metrics": ["accuracy"]}}


@pytest.fixture
def site(postgres, kafka):
    """`configure` restarts the cluster on the same database and topics, and `feed` also sets the wall clock."""
    url, topics, site = postgres.database(), (kafka.topic(), kafka.topic()), SimpleNamespace(now=START)
    clock = SimpleNamespace(now=lambda: site.now)
    with ExitStack() as opened:

        def configure(model, experiments=None):
            opened.close()
            broker = SimpleNamespace(address=kafka.address, topic=iter(topics).__next__)
            site.cluster = Cluster(
                opened.enter_context, url, broker, clock, models={"m": model}, experiments=experiments or {}
            )

        def feed(at, predictions=(), outcomes=()):
            cluster, site.now = site.cluster, at
            messages = cluster.messages(batch_of(cluster.config.settings.models, at, predictions, outcomes), at)
            cluster.shards = [cluster.claim(number, "first") for number in range(1, SHARDS + 1)]
            cluster.join(messages)
            return cluster.report()

        site.configure, site.feed = configure, feed
        yield site


def scored(ids, **fields):
    return [{"id": each, "score": 0.9, "version": "ab"[each % 2]} | fields for each in ids]


def labelled(ids):
    return [{"id": each, "label": 1} for each in ids]


def test_a_shorter_wait_and_a_removed_experiment_can_be_undone(site):
    site.configure(MODEL, EXPERIMENT)
    site.feed(START, scored(range(20)))
    site.configure(MODEL | {"labels": {"wait": "3m", "grace": "1m"}})
    site.feed(START + HOUR, scored(range(20, 40)), labelled(range(10)))
    site.feed(START + 2 * HOUR)
    site.configure(MODEL, EXPERIMENT)
    site.feed(START + DAY, outcomes=labelled(range(10, 40)))
    report = site.feed(START + DAY + HOUR)
    assert (report["events"]["accepted"], report["events"]["late"]) == (80, 0)
    found = report["experiments"]["e"]["arms"]["b"]["accuracy"]
    assert (found["n"], found["control_n"]) == (20, 20)


def test_a_shorter_wait_that_stands_reaches_the_shards(site):
    site.configure(MODEL)
    site.feed(START, scored([0]))
    site.configure(MODEL | {"labels": {"wait": "1h", "mature_after": "0"}})
    for at in (START + HOUR, START + 26 * HOUR, START + 27 * HOUR):
        site.feed(at)
    site.feed(START + 28 * HOUR, scored([1]))
    assert site.feed(START + 30 * HOUR, outcomes=labelled([0, 1]))["events"]["late"] == 1


def test_junk_gives_way_and_is_merged_and_a_forgotten_period_counts_once(site):
    site.configure(MODEL | {"segments": {"country": {"max": 2}}})
    site.feed(START, first := scored([0], country="junk", ts=START) + scored([2], country="trash", ts=START))
    for step in range(4):
        site.feed(START + step * 5 * DAY + HOUR, scored(range(100 * step + 100, 100 * step + 200, 2), country="BR"))
    report = site.feed(START + 16 * DAY, first)
    countries = report["models"]["m"]["versions"]["a"]["segments"]["country"]
    totals = {name: each["total"]["predictions"] for name, each in countries.items()}
    assert (totals["BR"], totals["__other__"], sum(totals.values()), report["events"]["late"]) == (200, 1, 202, 2)


def test_the_evaluator_does_not_overwrite_a_value_that_a_forwarder_has_just_added(site):
    site.configure(MODEL | {"segments": ["country"]})
    cluster, models = site.cluster, site.cluster.config.settings.models
    cluster.join(cluster.messages(batch_of(models, START, scored([0], country="BR")), START))
    cluster.evaluator.catch_up()
    meanwhile = cluster.messages(batch_of(models, START, scored([2], country="DE")), START)
    cluster.evaluator.commit()
    cluster.join(meanwhile)
    assert cluster.report()["models"]["m"]["versions"]["a"]["segments"]["country"].keys() == {"BR", "DE"}
