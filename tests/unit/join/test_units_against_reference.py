"""The join by unit equals the plain model under any order, batching, repeats, restarts, expiry and sharding."""

from collections import Counter
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor.aggregates.deltas import combine
from monitor.config.model import ModelSettings
from monitor.core.times import HOUR, MAX_TIME
from monitor.engine.counts import STATUSES
from monitor.engine.encoder import Encoder
from monitor.experiments.state import ExperimentSetState
from monitor.ingest.decoder import Decoder
from monitor.join import unit_limits
from monitor.join.codebook import Codebook
from monitor.join.joiner import Joiner, JoinStats
from monitor.join.queues import EventQueue
from monitor.join.records import EncodedEvents
from monitor.runtime.cluster.messages import split_by_shard
from monitor.store.database import Database
from monitor.store.state import StateStore
from tests.driver import START, Driver, alike, records, values
from tests.unit.join import test_against_reference as by_id
from tests.unit.join.unit_reference import UnitReference

both_rules = pytest.mark.parametrize("applies_to", ["all", "latest"])


def by_unit(applies_to, **labels):
    return by_id.SETTINGS | {
        "labels": by_id.SETTINGS["labels"] | {"join_on": "unit", "applies_to": applies_to} | labels
    }


def with_unit(events):
    return st.builds(lambda event, unit: event | {"id": str(event["id"]), "unit": unit}, events, st.sampled_from("uuv"))


@both_rules
@settings(max_examples=25)
@given(st.lists(with_unit(by_id.predictions | by_id.outcomes), min_size=10, max_size=30).flatmap(by_id.deliveries))
def test_the_join_equals_the_reference(applies_to, batches):
    reference = UnitReference(by_id.WAIT, applies_to)
    with TemporaryDirectory() as folder, Driver(Path(folder), by_unit(applies_to)) as driver:
        counts = by_id.check_deliveries(driver, batches, reference)
        driver.advance(START + 30 * HOUR)
        report = driver.report()

    assert {status: report["events"][status] for status in STATUSES} == {status: counts[status] for status in STATUSES}
    for name, version in report["models"]["m"]["versions"].items():
        by_id.check_periods(version, [pair for pair in reference.joined() if pair[0]["version"] == name])


def stream(seed, max_delay, hours=30):
    """Yields batches, each with its arrival time. An event arrives up to `max_delay` hours late, and some twice."""
    random, batches = Random(seed), {}
    for number in range(12 * hours):
        hour = random.randrange(hours)
        event = {"unit": random.choice("abcde"), "ts": START + hour * HOUR + random.choice([0, 0, 1])}
        if number % 2:
            event |= {"id": f"{event['ts']} {random.randrange(2)}", "version": random.choice(["v1", "v2"])}
            event |= {"score": random.random(), "country": "BR", "w": random.choice([1, 3])}
            event |= random.choice([{}] * 8 + [{"label": random.randrange(2)}])
        else:
            extras = [{}, {"revenue": number}, {"revenue": number}, {"w": 7}, {"retract": True}]
            event |= {"label": random.randrange(2)} | random.choice(extras)
        for _ in range(random.choice([1, 1, 1, 2])):
            batches.setdefault(hour + random.randint(0, max_delay), []).append(event)
    for hour, events in sorted(batches.items()):
        yield [e for e in events if "score" in e], [e for e in events if "score" not in e], START + hour * HOUR + 1


@both_rules
@pytest.mark.parametrize("seed", range(2))
def test_a_stream_that_outlasts_its_records_equals_the_reference(tmp_path, applies_to, seed):
    reference = UnitReference(by_id.WAIT, applies_to)
    with Driver(tmp_path, by_unit(applies_to, grace="5h", absent="negative") | {"weight": "w"}) as driver:
        for number, (scored, observed, at) in enumerate(stream(seed, max_delay=4)):
            expected = Counter([*map(reference.predict, scored), *map(reference.observe, observed)])
            assert driver.feed(scored, observed, at) == expected
            if number % 7 == 6:
                driver.restart()
        driver.advance(START + 60 * HOUR)
        model = driver.model()

    assert (model["stored_ids"], model["waiting_outcomes"], model["unmatched_outcomes"]) == (0, 0, reference.waiting)
    for name, version in model["versions"].items():
        rows = [(scored, effective) for scored, effective in reference.joined() if scored["version"] == name]
        weights = [effective.get("w", scored["w"]) for scored, effective in rows]
        briers = [(scored["score"] - effective.get("label", 0)) ** 2 for scored, effective in rows]
        revenues = [effective.get("revenue", 0) for _, effective in rows]
        # In this stream, an outcome's weight never comes with a revenue.
        own_weights = [scored["w"] for scored, _ in rows]
        assert (values(version["total"])["brier"], values(version["total"])["revenue"]) == pytest.approx(
            (np.average(briers, weights=weights), np.average(revenues, weights=own_weights))
        )


def join_in_shards(folder, applies_to, shards, restart_every):
    """Joins a stream whose events may come long after `grace`. Returns the summed cells, statuses and gauges."""
    model = ModelSettings.model_validate(by_unit(applies_to, grace="1h"))
    cells, statuses, joiners = [], Counter(), {}
    with Database(folder) as database:
        decoder, codebook = Decoder({"m": model}), Codebook("m", model, StateStore(database, "m"), 0)
        encoder = Encoder("m", codebook, database, ExperimentSetState())
        for number, (scored, observed, at) in enumerate(stream(seed=5, max_delay=12)):
            batch = decoder.decode(records("prediction", scored, at))
            batch.extend(decoder.decode(records("outcome", observed, at)))
            encoded = encoder.encode([events for _, events in batch.events], at)
            parts = (split_by_shard(each, shards) for each in (encoded.predictions, encoded.outcome_fields))
            for shard, part in enumerate(zip(*parts, strict=True), 1):
                own = database.for_shard(shard)
                if number % restart_every == 0:
                    joiners[shard] = Joiner("m", codebook, own, StateStore(own, "m"), at)
                joiners[shard].advance(at)
                for delta in EventQueue(EncodedEvents(*part), joiners[shard], at).deltas_before(MAX_TIME):
                    cells += delta.cells
                    statuses.update(delta.statuses)
                StateStore(own, "m").save(joiners[shard].save(at))
    return combine(cells), statuses, sum((joiner.stats for joiner in joiners.values()), JoinStats())


@both_rules
def test_shards_parts_and_restarts_change_nothing(tmp_path, monkeypatch, applies_to):
    # Which periods are forgotten depends on the shard, so no prediction is turned away as late here.
    monkeypatch.setattr("monitor.join.forgotten.ForgottenPeriods.covers", lambda _, new: np.zeros(len(new), bool))
    cells, *counts = join_in_shards(tmp_path / "one", applies_to, shards=1, restart_every=1000)
    monkeypatch.setattr(unit_limits, "RECORDS_PER_PART", 20)
    sharded_cells, *sharded_counts = join_in_shards(tmp_path / "three", applies_to, shards=3, restart_every=4)
    assert sharded_counts == counts
    assert (sharded_cells.starts.tolist(), sharded_cells.keys.tolist()) == (cells.starts.tolist(), cells.keys.tolist())
    assert sharded_cells.sums == pytest.approx(cells.sums)
    # A negative count would mean that a cell was subtracted which had never been added. A cell whose rows have
    # all been taken back may keep a rounding error.
    assert cells.count.min() >= 0
    assert cells.sums[:, cells.count == 0] == pytest.approx(0, abs=1e-12)


TASKS = {
    "regression": ({}, "mae", lambda r: {"prediction": r.random()}, lambda r: {"label": r.random()}),
    "ranking": (
        {"k": [2]},
        "ndcg_at_2",
        lambda r: {"items": r.sample("abcd", 2)},
        lambda r: {"item": r.choice("abcd")},
    ),
}


@both_rules
@pytest.mark.parametrize(("task", "paired"), [("regression", True), ("ranking", False)])
def test_metrics_and_experiments_equal_those_of_outcomes_copied_to_each_id(tmp_path, applies_to, task, paired):
    own, metric, output, outcome = TASKS[task]
    random, reference = Random(0), UnitReference(by_id.WAIT, applies_to)
    predictions = [
        {"id": f"{unit} {hour}", "unit": unit, "ts": START + hour * HOUR, "version": version, **output(random)}
        for unit in range(100)
        for hour in random.sample(range(6), 3)
        for version in (("a", "b") if paired else ("ab"[unit % 2],))
    ]
    outcomes = [{"unit": n % 100, "ts": START + random.randrange(8 * HOUR), **outcome(random)} for n in range(400)]
    list(map(reference.predict, predictions))
    copies = [each | {"id": id_} for each in outcomes for id_ in {target["id"] for target in reference.targets(each)}]
    random.shuffle(predictions)

    reports = []
    for join, given_outcomes in [({"join_on": "unit", "applies_to": applies_to}, outcomes), ({}, copies)]:
        model = {"task": task, "bucket": "1h", "labels": by_id.SETTINGS["labels"] | join, **own}
        experiment = {"control": "a", "arms": ["b"], "metrics": [metric], "paired": paired}
        with Driver(tmp_path / str(len(reports)), model | {"experiments": {"e": experiment}}) as driver:
            for part in range(3):
                at = by_id.FIRST_ARRIVAL + part * HOUR
                driver.feed(predictions[part::3], [each for each in given_outcomes if each["ts"] % 3 == part], at)
            driver.advance(START + 30 * HOUR)
            report = driver.report()
        versions = {name: values(version["total"]) for name, version in report["models"]["m"]["versions"].items()}
        contrast = report["experiments"]["e"]["arms"]["b"][metric]
        reports.append({"versions": versions, "contrast": [float(contrast[key]) for key in ("difference", "fixed_p")]})
    assert reports[0] == alike(reports[1])
