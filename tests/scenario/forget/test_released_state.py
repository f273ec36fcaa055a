"""Tests `forget` on predictions that a release of format 1 has counted."""

import shutil

import pytest

from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.engine.forget.request import ForgetRequest
from monitor.join.scope import Scope
from monitor.store.sqlite import FILE_NAME
from tests.driver import MODEL, START, Driver
from tests.scenario.faults import fixture
from tests.scenario.forget.batches import carry_out


def test_a_removal_takes_only_what_the_release_had_added(tmp_path):
    def cells(start, end):
        return driver.engine.models[MODEL].view().buckets.read(start, end, segments=True)

    shutil.copy(fixture.STATES / "format_1" / FILE_NAME, tmp_path)
    edge = START + fixture.HEALTHY_STEPS * fixture.STEP
    with Driver(tmp_path, fixture.MODEL, fixture.RECEIVERS) as driver:
        driver.now = driver.engine.models[MODEL].clock.time
        healthy = cells(START, edge)
        carry_out(driver, ForgetRequest(MODEL, Scope(edge, edge + 10 * fixture.STEP)))
        for left in (cells(MIN_TIME, MAX_TIME), cells(START, MAX_TIME)):
            assert left.keys.tolist() == healthy.keys.tolist()
            assert left.sums == pytest.approx(healthy.sums, abs=1e-6)
        assert driver.total("v1")["metrics"]["selection_rate"]["value"] is None
