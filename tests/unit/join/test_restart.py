"""Tests that a join which is loaded from its index files goes on as one does that never stopped."""

import numpy as np
import pytest

from monitor.core.times import HOUR, MINUTE
from monitor.engine import commands
from monitor.engine.forget.request import ForgetRequest
from monitor.join import index
from monitor.join.forgotten import summarise_periods
from monitor.join.scope import Scope
from monitor.store import journal
from tests.driver import START, Driver, alike
from tests.index_damage import index_files

LABELS = {"wait": "1h", "grace": "30m"}
STEP = 10 * MINUTE


def spill_early(patch):
    patch.setattr(index, "SPILL_BYTES", 8_000)
    patch.setattr(index, "SEAL_BYTES", 30_000)


def batch(step):
    """Returns 60 predictions, repeats of some from the last three hours, and outcomes that are early, due or late."""
    random = np.random.default_rng(step)

    def event(number):
        return {"id": number, "unit": number % 200, "ts": START + number // 60 * STEP - number % 60 * 1000}

    first = 60 * step
    numbers = [*range(first, first + 60), *random.integers(max(first - 1000, 0), first + 1, 10).tolist()]
    labelled = random.integers(max(first - 600, 0), first + 200, 50).tolist()
    predictions = [event(n) | {"version": f"v{n % 2}", "score": n % 7 / 7} for n in numbers]
    return predictions, [event(n) | {"ts": START + step * STEP, "label": n % 2} for n in labelled]


def figures(driver):
    model = driver.model()
    counts = {key: model[key] for key in ("stored_ids", "waiting_outcomes", "unmatched_outcomes", "irregular")}
    return counts, {name: version["total"] for name, version in model["versions"].items()}


@pytest.mark.parametrize("join", [{}, {"join_on": "unit", "applies_to": "latest"}], ids=["id", "unit"])
def test_restarts_from_files_change_no_status_and_no_figure(tmp_path, monkeypatch, join):
    settings = {"task": "binary", "labels": LABELS | join}
    with Driver(tmp_path / "plain", settings) as plain:
        statuses = [plain.feed(*batch(step), at=START + step * STEP) for step in range(16)]
        expected = figures(plain)
    assert min(statuses[-1][status] for status in ("accepted", "duplicate", "late")) > 0
    spill_early(monkeypatch)
    with Driver(tmp_path / "restarted", settings) as driver:
        for step in range(16):
            assert driver.feed(*batch(step), at=START + step * STEP) == statuses[step]
            if step % 3 == 0:
                driver.restart()
                assert not driver.database.index_folder.rebuilds
        assert (figures(driver), len(index_files(driver.folder)) >= 2) == (alike(expected), True)


def test_a_summary_counts_each_expiry_version_and_bucket():
    random = np.random.default_rng(0)
    records = np.zeros(500, [("ts", "<i8"), ("version_hash", "<u4"), ("expires", "<i8")])
    for name, limit in {"ts": 30, "version_hash": 2, "expires": 3}.items():
        records[name] = random.integers(limit, size=len(records))
    groups = {}
    for ts, version, expires in records.tolist():
        groups.setdefault((expires, version, ts // 10), []).append(ts)
    expected = [(key[1], min(times), max(times), key[0], len(times)) for key, times in sorted(groups.items())]
    assert summarise_periods(records, 10).tolist() == expected


@pytest.mark.parametrize("scope", [Scope(START - HOUR, START + 3 * STEP + MINUTE), None], ids=["period", "model"])
def test_forget_leaves_no_hash_of_a_forgotten_id_in_any_file(tmp_path, monkeypatch, scope):
    spill_early(monkeypatch)
    with Driver(tmp_path, {"task": "binary", "labels": LABELS}) as driver:
        for step in range(7):
            predictions = batch(step)[0][:60]
            driver.feed(predictions, [each | {"label": 1} for each in predictions], at=START + step * STEP)
        records = np.concatenate([*driver.engine.models["m"].joiner._predictions.journal.read()])
        gone = scope.holds(records) if scope else np.ones(len(records), bool)

        def in_files():
            content = b"".join(path.read_bytes() for path in index_files(tmp_path))
            return np.array([each.tobytes() in content for each in records["id_hi"]])

        assert in_files()[gone].mean() > 0.8
        commands.forget(driver.engine, ForgetRequest("m", scope, with_outcomes=True), confirm=True)
        driver.engine.commit()
        assert (in_files()[gone].any(), in_files()[~gone].all()) == (False, True)
        # A start needs no block of the journal for the records that are in files.
        monkeypatch.setattr(journal.Journal, "read_blocks", lambda _, ids: iter(()))
        driver.restart()
        assert driver.model()["stored_ids"] == np.count_nonzero(~gone)
