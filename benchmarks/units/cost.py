"""Measures what the sums by unit cost a busy model whose units are its users."""

import time
from contextlib import closing

import numpy as np
import pyarrow as pa

from benchmarks.streams import Run
from benchmarks.tables import heading, row
from benchmarks.traffic import Rows, Stream
from monitor.aggregates.cells import Cells
from monitor.core.times import HOUR, MINUTE
from monitor.ingest.batch import Events
from monitor.join.records import mix
from monitor.report.build import build_report
from monitor.store.blocks import pack_cells

RATE, USERS, HOURS = 60_000, 5000, 2


class _RunWithUsers(Run):
    """A user has rows that are alike: the user's number follows the first feature."""

    has_units = True

    def _events(self, rows: Rows) -> Events:
        events = super()._events(rows)
        assert events.predictions
        user = (USERS * (0.5 + np.tanh(rows.features[:, 0]) / 2)).astype(np.uint64)
        columns = {name: events.predictions[name] for name in events.predictions.column_names}
        return Events(pa.table(columns | {"unit": mix(user) * np.uint64(self.has_units)}), events.outcome_fields)


def measure(seed: int) -> None:
    """Prints each figure without `unit` and with it."""
    heading(
        "Task", "Cells of a minute", "Their stored size, KB", "CPU for a prediction and its label, µs", "Report, ms"
    )
    for task in ("binary", "multiclass", "regression"):
        pairs = zip(*(_measure(task, has_units, seed) for has_units in (False, True)), strict=True)
        row(
            task,
            *(
                f"{without:,.{digits}f} → {with_units:,.{digits}f}"
                for (without, with_units), digits in zip(pairs, (0, 0, 1, 0), strict=True)
            ),
        )


def _measure(task: str, has_units: bool, seed: int) -> tuple[float, float, float, float]:
    with closing(_RunWithUsers(Stream(RATE, task, features=10), seed, "1m")) as run:
        run.has_units = has_units
        run.hurry(10 * MINUTE, 5 * MINUTE)
        began = time.process_time()
        run.hurry(HOURS * HOUR, 5 * MINUTE)
        ingest = (time.process_time() - began) / (HOURS * RATE)
        build_report(run.engine)
        began = time.process_time()
        build_report(run.engine)
        report = time.process_time() - began
        minute: Cells = run.engine.models["m"].view().between(run.now - HOUR, run.now - HOUR + MINUTE)
        return len(minute), len(pack_cells(minute)) / 1e3, ingest * 1e6, report * 1e3
