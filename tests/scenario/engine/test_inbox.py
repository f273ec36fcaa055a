"""Lends a model for each check while events go on arriving, and expects the results of an engine that never waits."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from monitor.aggregates.statistics import Stat
from monitor.core.times import MAX_TIME, MIN_TIME, MINUTE
from monitor.engine.pipeline import ModelPipeline
from monitor.ingest.batch import Batch
from monitor.store.inbox import read_inbox
from tests.driver import MODEL, START, Driver, alike, records

SETTINGS = {
    "task": "binary",
    "windows": ["10m"],
    "check_every": "5m",
    "baseline": "35m",
    "labels": {"mature_after": "2m"},
    "segments": ["country"],
    "features": {"amount": "numeric", "device": "categorical"},
    "alerts": [{"metric": "accuracy", "below": 0.6, "min_n": 20}],
    "experiments": {"e": {"control": "v1", "metrics": ["accuracy"]}},
}
MINUTES, PER_MINUTE = 32, 30


def minute_of_events(minute):
    """Returns predictions and outcomes. Versions, countries and devices keep appearing, and the labels turn wrong."""
    rng, first = np.random.default_rng(minute), minute * PER_MINUTE
    predictions = [
        {
            "id": number,
            "score": 0.9,
            "version": f"v{1 + number % (1 + minute // 11)}",
            "country": f"c{rng.integers(1 + minute // 3)}",
            "device": f"d{rng.integers(1 + minute // 3)}",
            "amount": rng.normal(),
        }
        for number in range(max(first - 2, 0), first + PER_MINUTE)
    ]
    earlier = range(max(first - PER_MINUTE - 3, 0), first)  # The first three are corrections.
    return predictions, [
        {"id": number, "label": int(rng.random() < (0.9 if minute < 12 else 0.2))} for number in earlier
    ]


class Lender:
    """Feeds a driver as a daemon would. With a `delay`, each check is finished only after that many further batches."""

    def __init__(self, driver, as_requests, delay=None, killed_at=()):
        self.driver, self.answers, self.most_waiting = driver, [], 0
        self._as_requests, self._delay, self._killed_at = as_requests, delay, killed_at
        self._lent_for = 0

    def feed(self, minutes, wall=None):
        """Feeds the events of some minutes as one batch."""
        driver, batch = self.driver, Batch()
        for minute in minutes:
            at = START + minute * MINUTE + 1
            for kind, events in zip(("prediction", "outcome"), minute_of_events(minute), strict=True):
                batch.extend(driver.decoder.decode(records(kind, events, at)))
        self._ingest(batch, at, wall or at)
        model = driver.engine.models[MODEL]
        self.most_waiting = max(self.most_waiting, len(read_inbox(driver.database, MODEL)))
        self._lent_for += bool(model.loan)
        if minutes[0] in self._killed_at:
            assert model.loan
            self._check(model)  # What the check has done in memory must not count.
            driver.engine.commit()
            driver.restart()
        elif model.loan and self._lent_for > self._delay:
            self.end_loan()

    def end_loan(self):
        engine, self._lent_for = self.driver.engine, 0
        result = self._check(model := engine.models[MODEL])
        model.take_back()
        engine.end_check(MODEL, result)
        self._ingest(Batch(), *self._times)

    def finish(self):
        while self.driver.engine.models[MODEL].loan:
            self.end_loan()
        assert not read_inbox(self.driver.database, MODEL)
        rows = self.driver.engine.models[MODEL].rows.read(details=True)
        kept = sorted(zip(rows.id.tolist(), rows.version.tolist(), np.nan_to_num(rows.label, nan=-1), strict=True))
        return self.driver.report(), kept, [(each.receiver, each.status) for each in self.driver.notifications]

    def _ingest(self, batch, watermark, wall):
        engine, self._times = self.driver.engine, (watermark, wall)
        engine.checks_in_place = lambda *_: self._delay is None
        request = len(self.answers) + 1 if self._as_requests and batch.events else None
        result = engine.ingest(batch, watermark, wall, request=request)
        self.driver.notifications += result.notifications
        if request:
            self.answers.append(+result.answer)
        engine.commit()
        if (model := engine.models[MODEL]).due_check and not model.loan:
            model.lend()

    def _check(self, model):
        def work():
            with self.driver.database.reading_on_this_thread():
                return model.check(model.due_check.is_live)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(work).result()


@pytest.fixture
def seen_by_checks(monkeypatch):
    """Records the clock of each check, with the predictions and labels that it could see."""
    seen, check = [], ModelPipeline.check

    def recording(model, is_live):
        total = model.view().total()
        seen.append((model.clock.time, total.predictions.sum(), total.labelled.sum(), model.rows.summary().kept))
        return check(model, is_live)

    monkeypatch.setattr(ModelPipeline, "check", recording)
    return seen


def run(folder, seen, batches, wall=None, **how):
    with Driver(folder, SETTINGS, {"team": {}}) as driver:
        lender = Lender(driver, **how)
        for minutes in batches:
            lender.feed(minutes, wall)
        outcome, checks = lender.finish(), list(dict.fromkeys(seen))
        seen.clear()
        return lender, list(outcome), checks


@pytest.mark.parametrize("as_requests", [True, False])
def test_events_that_come_during_a_check_change_nothing_but_wait(tmp_path, seen_by_checks, as_requests):
    batches = [[minute] for minute in range(MINUTES)]
    plain, expected, checks = run(tmp_path / "plain", seen_by_checks, batches, as_requests=as_requests)
    assert ("team", "firing") in expected[2]
    lent, outcome, lent_checks = run(
        tmp_path / "lent", seen_by_checks, batches, as_requests=as_requests, delay=3, killed_at=(7, 22)
    )
    assert lent.most_waiting >= 4
    assert lent_checks == checks
    assert outcome == alike(expected)
    assert lent.answers == plain.answers
    if as_requests:
        assert lent.answers[1] == Counter(accepted=2 * PER_MINUTE, duplicate=2)


def test_a_backlog_goes_on_from_the_middle_of_a_stored_batch(tmp_path, seen_by_checks):
    batches, wall = [range(0, 24), range(24, 28), range(28, MINUTES)], START + 1000 * MINUTE
    _, expected, checks = run(tmp_path / "plain", seen_by_checks, batches, wall, as_requests=False)
    _, outcome, lent_checks = run(
        tmp_path / "lent", seen_by_checks, batches, wall, as_requests=False, delay=0, killed_at=(24,)
    )
    assert len(checks) >= 4
    assert lent_checks == checks
    assert outcome == alike(expected)


def test_a_model_that_has_only_had_rejects_during_a_loan_may_still_change_its_task(tmp_path):
    with Driver(tmp_path, {"task": "binary"}) as driver:
        driver.engine.models[MODEL].lend()
        assert driver.feed([{"id": 1, "prediction": "many"}]) == {"rejected": 1}
        driver.restart({"task": "regression"})
        assert driver.feed([{"id": 1, "prediction": 3}]) == {"accepted": 1}


def test_a_kill_between_merged_batches_counts_the_sample_of_the_features_once(tmp_path):
    """The sampling period ends in minute 12, which waits behind the checks of minutes 5 and 10."""

    def feature_counts(folder, **how):
        with Driver(folder, SETTINGS | {"baseline": "84m"}) as driver:
            lender = Lender(driver, as_requests=False, **how)
            for minute in range(16):
                lender.feed([minute])
            lender.finish()
            return driver.engine.models[MODEL].view().buckets.read(MIN_TIME, MAX_TIME).total(Stat.FEATURE)

    assert feature_counts(tmp_path / "killed", delay=8, killed_at=(14,)) == feature_counts(tmp_path / "plain")
