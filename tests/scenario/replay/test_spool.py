"""Tests that a spool sorts tables that are larger than its memory."""

from contextlib import closing

import numpy as np
import pyarrow as pa

from monitor.ingest.batch import Events
from monitor.runtime.replay import spool

ROWS, PARTS = 100_000, 12


def test_tables_that_are_each_larger_than_the_memory_come_out_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_LIMIT", "100MB")
    random = np.random.default_rng(0)
    with closing(spool.Spool(tmp_path / "spool")) as sorter:
        for _ in range(PARTS):
            wide = {f"feature_{at}": np.ones(ROWS) for at in range(16)} | {
                "arrival": random.integers(10**12, size=ROWS)
            }
            output = pa.FixedSizeListArray.from_arrays(np.ones(ROWS), 1)
            sorter.add(Events(pa.table(wide | {"output": output}), pa.table(wide | {"first": np.ones(ROWS, bool)})))
        parts = [events for events, _ in sorter.in_time_order()]
    for kind in ("predictions", "outcome_fields"):
        arrivals = np.concatenate([table["arrival"] for events in parts if (table := getattr(events, kind))])
        assert len(arrivals) == ROWS * PARTS
        assert (np.diff(arrivals) >= 0).all()
