"""Tests `forget` on a cluster, whose shards own the join and the rows."""

import numpy as np
import pytest

from monitor.core.times import HOUR, floor, iso, now
from monitor.engine.forget.request import ForgetRequest
from monitor.join.scope import Scope
from monitor.store.cluster import Fenced
from tests.driver import Driver, alike
from tests.scenario.forget.batches import (
    BASE,
    EXPERIMENTS,
    JOINS,
    LABELS,
    hour_of_traffic,
    hours,
    is_in,
    steady,
    without_history,
)
from tests.system.cluster.test_parts import batch_of, start_cluster  # noqa: F401
from tests.system.cluster.workers import clustered, counts_of, report_after, settle


def figures(report):
    """Leaves out the counts of events, which a removal does not lower."""
    counts = {key: found for key, found in counts_of(report).items() if key not in ("events", "m")}
    arms = {name: result["traffic"] for name, result in report["experiments"].items()}
    values = {name: without_history(result["arms"]) for name, result in report["experiments"].items()}
    return {"counts": counts, "traffic": arms, "values": values, "stored_ids": report["models"]["m"]["stored_ids"]}


@pytest.mark.parametrize("join", ["id", "latest"])
def test_the_shards_forget_what_the_evaluator_has_yet_to_take(start_cluster, tmp_path, join):  # noqa: F811
    model, random, bad = BASE | {"labels": LABELS | JOINS[join]}, np.random.default_rng(0), Scope(hours(1), hours(3))
    experiments = {"ab": EXPERIMENTS["ab"], "shadow": EXPERIMENTS["shadow"] | {"arms": ["v2"]}}
    cluster = start_cluster(
        models={"m": model}, experiments={k: each | {"model": "m"} for k, each in experiments.items()}
    )

    def messages(at, predictions=(), outcomes=()):
        return cluster.messages(batch_of(cluster.config.settings.models, at, predictions, outcomes), at)

    def forget(request):
        forgotten = cluster.evaluator.forget(request, confirm=True)
        cluster.evaluator.commit()
        with pytest.raises(Fenced):
            cluster.shards[0].process([], None, [])
        cluster.database.rollback()
        cluster.shards = [cluster.claim(number + 1, "second") for number in range(len(cluster.shards))]
        return forgotten

    with Driver(tmp_path, model | {"experiments": experiments}) as clean:
        corrected = []
        for hour in range(4):
            predictions, outcomes = hour_of_traffic(random, hour, join)
            corrected += [each for each in predictions if is_in(bad, each)]
            sent = [each | {"score": 0.5} if is_in(bad, each) else each for each in predictions]
            clean.feed([each for each in predictions if not is_in(bad, each)], outcomes, at=hours(hour + 1))
            cluster.join(messages(hours(hour + 1), sent, outcomes))
        # One shard is ahead of the others, so its output is not ready. Only its part of this batch is ever joined.
        cluster.join(messages(hours(4.5), steady(30, hours(2), version="v1", arm="a", unit=0)), partitions=[0])
        assert sum(forget(ForgetRequest("m", bad)).predictions.values()) >= len(corrected)

        cluster.join(messages(hours(5), corrected))
        cluster.join(messages(hours(6)))
        clean.feed(corrected, at=hours(5))
        clean.advance(hours(6))
        assert figures(cluster.report()) == alike(figures(clean.report()))

    under_way = messages(hours(6), corrected)
    forget(ForgetRequest("m"))
    assert cluster.report()["models"]["m"]["versions"] == {}
    cluster.join(under_way)
    versions = cluster.report()["models"]["m"]["versions"].values()
    assert [sum(each["total"][key] for each in versions) for key in ("predictions", "labelled")] == [len(corrected), 0]


def test_a_worker_goes_on_after_a_removal(start_daemon, postgres, kafka):
    topics, start = (kafka.topic(), kafka.topic()), floor(now(), HOUR) - HOUR
    worker = start_daemon(clustered(kafka, postgres.database(), topics, models={"m": {"task": "binary"}}))
    settle([worker])
    worker.predict(steady(60, start, score=0.1))
    report_after(worker, 60)
    answer = worker.post(
        "/v1/forget", {"model": "m", "from": iso(start), "to": iso(start + HOUR), "confirm": True}
    ).json()
    assert (answer["predictions"], answer["remembered"]) == (60, 60)
    worker.predict(steady(60, start))
    total = report_after(worker, 120)["models"]["m"]["versions"]["default"]["total"]
    assert (total["predictions"], total["metrics"]["accuracy"]["value"]) == (60, 0.75)
