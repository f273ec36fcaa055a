"""Tests the checks under daily and weekly cycles and repeated rows, at the default settings.

`make bench-alerts` runs far more such streams.
"""

from contextlib import closing
from functools import partial

import pytest

from benchmarks.incidents import is_drop, lose_accuracy, shift
from benchmarks.streams import Run
from benchmarks.traffic import Stream
from monitor.core.times import DAY, HOUR


@pytest.mark.parametrize("stream", [Stream(cycles=True), Stream(repeats=5)], ids=["cycles", "repeats"])
def test_a_healthy_model_is_quiet_from_its_first_day_and_a_broken_one_is_not(stream):
    with closing(Run(stream, seed=0, every="15m")) as run:
        run.hurry(15 * DAY, 2 * HOUR)
        assert run.engine.alerts == []
        assert run.first_alert(partial(lose_accuracy, stream=stream, points=0.1), is_drop, 4 * HOUR)
        assert run.first_alert(shift, lambda key: key.name == "FeatureDrift", 4 * HOUR)
