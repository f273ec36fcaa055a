"""Tests the sample that a day keeps beyond its budget, the limit on disk space, and the settings of both."""

import numpy as np
import pytest

from monitor.config.load import validated
from monitor.config.model import ModelSettings
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR
from monitor.join.records import mix
from monitor.onboarding.description import describe_settings
from monitor.rows import compaction
from monitor.rows.reader import CommittedRows
from monitor.rows.sampling import LEVELS, Sampler, inverse_rates, priorities
from monitor.rows.splitting import split_rows
from monitor.rows.store import limit_disk
from monitor.runtime.cluster.messages import split_by_shard
from monitor.store.rows import RowTables, delete_rows
from tests.driver import MODEL, START, Driver, records

SETTINGS = {"task": "binary", "bucket": "1d", "check_every": "1000d"}


def store(driver, model=MODEL):
    return driver.engine.models[model].rows


def traffic(numbers, **more):
    return [{"id": n, "score": (n * 0.618 % 1) ** 8, **more} for n in numbers]


def sample(driver):
    rows = store(driver).read(details=True)
    return sorted(zip(map(int, rows.id.tolist()), rows.label.tolist(), rows.inverse_rate.tolist(), strict=True))


def test_weights_are_unbiased_at_ten_times_the_budget_and_rare_flagged_cases_are_all_kept():
    random, task, size, budget = np.random.default_rng(0), ModelSettings(task="binary").ml_task, 3000, 300
    scored = np.zeros(size, [("id_hi", "u8"), ("id_lo", "u8"), ("served", "i2"), ("output", "f8", (1,))])
    stratum = np.repeat([0, 1, 2], [2770, 200, 30])
    scored["served"], scored["output"][:, 0] = stratum == 2, np.array([0.01, 0.3, 0.9])[stratum]
    times, estimates = np.zeros(size, np.int64), []
    for _ in range(1500):
        scored["id_hi"] = mix(random.integers(2**62, size=size).astype(np.uint64))
        sampler, priority = Sampler({}, budget, task.sampling_stratum_count), priorities(scored, task)
        sampler.count(times, priority)
        kept = sampler.keeps(times, priority)
        assert budget / 2 < kept.sum() == sampler.days[0].kept <= budget
        assert (priority // LEVELS == stratum).all()
        estimates.append(np.bincount(stratum, kept * inverse_rates(sampler.days[0])[priority]))
    errors = np.array(estimates) - [2770, 200, 30]
    assert (np.abs(errors.mean(axis=0)) <= 3 * errors.std(axis=0) / np.sqrt(len(errors))).all()
    assert not errors[:, 2].any()


def test_the_sample_depends_on_neither_batches_nor_order_nor_restarts(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_LOG_BYTES", 10_000)
    settings, numbers = SETTINGS | {"rows": {"per_day": 200}}, np.arange(2000)
    outcomes = [{"id": n, "label": n % 2} for n in numbers.tolist()]
    with Driver(tmp_path / "whole", settings) as whole, Driver(tmp_path / "parts", settings) as parts:
        whole.feed(traffic(numbers.tolist()), outcomes)
        for step, some in enumerate(np.array_split(numbers[::-1], 10)):
            parts.feed(traffic(some.tolist()), outcomes[step * 200 : step * 200 + 200])
            if step % 3 == 0:
                parts.restart()
        assert sample(parts) == sample(whole)
        assert all(label == n % 2 for n, label, _ in sample(parts))
        assert sum(rate for *_, rate in sample(parts)) == pytest.approx(2000, rel=0.25)
        assert store(parts).read().sampled
        assert parts.model()["stored_rows"] == len(sample(parts)) <= 200


def test_disk_levels_off_at_ten_times_the_budget_under_endless_corrections(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_LOG_BYTES", 10_000)
    with Driver(tmp_path, SETTINGS | {"rows": {"per_day": 100, "keep": "2d"}}) as driver:
        entries = []
        for step in range(32):
            numbers = range(step * 250, step * 250 + 250)
            corrections = [{"id": n, "label": step % 2} for n in range(max(step - 3, 0) * 250, numbers.stop)]
            driver.feed(traffic(numbers), corrections, at=START + step * 6 * HOUR)
            entries.append(sum(header.rows for header in RowTables(driver.database.connection, 0, MODEL).headers()))
    # Three days are kept, each with up to 100 predictions and 100 revisions. Today may hold what it no longer keeps.
    assert 300 < min(entries[12:]) <= max(entries) < 2 * 600


def test_beyond_the_disk_limit_the_oldest_days_of_any_model_go_first(tmp_path):
    with Driver(tmp_path, {"models": {"a": SETTINGS, "b": SETTINGS}}) as driver:
        for day, model in enumerate("abab"):
            driver.feed(traffic(range(day * 1000, day * 1000 + 1000), model=model), at=START + day * DAY)
        stores = [store(driver, "a"), store(driver, "b")]
        assert not [note for note in driver.report()["notes"] if "rows_disk" in note]
        limit = sum(each.stored_bytes for each in stores) * 3 // 4
        limit_disk(stores, limit)
        driver.feed(traffic([9999], model="a", ts=START))
        assert sum(each.stored_bytes for each in stores) <= limit
        assert set(stores[0].read().ts) == {START + 2 * DAY}
        [note] = [note for note in driver.report()["notes"] if note.startswith("a: ") and "rows_disk" in note]
        assert "rows from before 2026-01-02T00:00:00Z were deleted early" in note

        limit_disk(stores, 10_000)
        newest = stores[1].read()
        assert (len(stores[0].read()), set(newest.ts), newest.sampled) == (0, {START + 3 * DAY}, True)
        assert newest.inverse_rate.sum() == pytest.approx(1000, rel=0.3)


@pytest.mark.parametrize("join_on", ["id", "unit"])
def test_splitting_among_shards_keeps_the_sample_and_follows_the_join(tmp_path, join_on):
    settings = SETTINGS | {"rows": {"per_day": 200}, "labels": {"join_on": join_on, "wait": "1d"}}
    with Driver(tmp_path, settings) as driver:
        events = [event | {"unit": event["id"] % 50} for event in traffic(range(400))]
        driver.feed(events, [{"id": n, "unit": n % 50, "label": n % 2} for n in range(400)])
        before, connection = sample(driver), driver.database.connection
        shards = [RowTables(connection, number, MODEL) for number in (1, 2, 3)]
        split_rows(RowTables(connection, 0, MODEL), shards, by_unit=join_on == "unit")
        delete_rows(driver.database, MODEL)
        driver.database.commit()
        model = driver.engine.models[MODEL]
        model.rows = CommittedRows(driver.database, MODEL, model.settings)
        assert sample(driver) == before
        assert model.rows.summary().kept == len(before)

        [(_, decoded)] = driver.decoder.decode(records("prediction", events, START)).events
        numbered = np.rec.fromarrays([decoded.predictions["id_lo"].to_numpy(), np.arange(400)], names="id_lo,n")
        for shard, joined in zip(shards, split_by_shard(numbered, 3), strict=True):
            [block] = [header for header in shard.headers() if header.stream == "predictions"]
            assert set(map(int, shard.read(block, ["id"])["id"].to_pylist())) <= set(joined["n"])


@pytest.mark.parametrize(
    ("daemon", "model", "said"),
    [
        ({}, {}, "Keeps up to 100,000 rows a day, with their ids and fields, for 23d: at most about 153.6 MB"),
        ({"listen": "0.0.0.0:1"}, {}, "Keeps no rows, since the daemon listens beyond loopback with no `token`."),
        ({"listen": "0.0.0.0:1", "token": "t"}, {}, "Keeps up to 100,000 rows"),
        ({"listen": "0.0.0.0:1"}, {"rows": "on"}, "Keeps up to 100,000 rows"),
        ({"listen": "0.0.0.0:1"}, {"rows": {"per_day": 5}}, "Keeps up to 5 rows"),
        ({}, {"rows": "off"}, "Keeps no rows."),
    ],
)
def test_an_open_daemon_keeps_rows_only_if_told_to(daemon, model, said):
    settings = validated({"models": {"m": {"task": "binary", **model}}, **daemon}, "the test")
    assert said in " ".join(describe_settings(settings))
    assert bool(settings.daemon_models["m"].rows.per_day) == ("no rows" not in said)


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"rows_disk": "10"}, "rows_disk: should be a size of at least 1MB"),
        ({"rows_disk": "plenty"}, "rows_disk: should be a size"),
        ({"models": {"m": {"rows": "5000"}}}, "models.m.rows: should be on, off, or a mapping"),
    ],
)
def test_wrong_settings_are_explained(wrong, said):
    with pytest.raises(UserError, match=said):
        validated({"models": ["m"]} | wrong, "the test")
