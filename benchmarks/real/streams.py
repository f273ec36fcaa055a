"""Reads the real streams, configures a model for each with `init`, and replays them through the product."""

import csv
import gzip
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmarks.real.scoring import Period, micros
from monitor.config.load import load
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Ints
from monitor.core.times import DAY
from monitor.report.schema import Report
from monitor.runtime.replay.run import replay
from tests import data

SAMPLE = 60 * DAY
"""`init` sees this much of the start of a stream. No fault is injected there."""
CONFIGURATIONS = ("init", "unset")
"""What `init` drafts, unedited; and the same without `PERIODS`."""
PERIODS = ("bucket", "windows", "baseline")
UNUSED_COLUMNS = ("split", "score_weak")


@dataclass(frozen=True)
class Source:
    """The files of a stream, and what is known of its model."""

    files: tuple[str, ...]
    health: str

    @property
    def missing_files(self) -> list[str]:
        return [name for name in self.files if not (data.FOLDER / name).is_file()]


SOURCES = {
    "flights": Source(("streams/flights.csv.gz",), "healthy"),
    "metro": Source(("streams/metro.csv.gz",), "healthy"),
    "hotel": Source(("streams/hotel.csv.gz",), "mixed"),
    "bike": Source(("bike.csv.gz",), "decays"),
    "census": Source(data.CENSUS, "one incident"),
}


@dataclass(frozen=True)
class Stream:
    """The rows of one model. Cells are the files' text, and an empty cell is a missing value."""

    ts: Ints
    columns: dict[str, Array]

    @property
    def span(self) -> Period:
        return Period(int(self.ts.min()), int(self.ts.max()) + 1)

    def rows_in(self, period: Period) -> Ints:
        return np.flatnonzero((period.start <= self.ts) & (self.ts < period.end))

    def before(self, end: int) -> "Stream":
        """Returns the predictions made before `end`, with their labels, however late those come."""
        kept = self.ts < end
        return Stream(self.ts[kept], {name: cells[kept] for name, cells in self.columns.items()})

    def with_cells(self, column: str, rows: Ints, cells: object) -> "Stream":
        changed = self.columns[column].copy()
        changed[rows] = cells
        return replace(self, columns=self.columns | {column: changed})


@lru_cache(1)
def read_stream(name: str, days: int | None = None) -> Stream:
    """Returns a stream, or only its first `days`."""
    rows: list[list[str]] = []
    for file in SOURCES[name].files:
        with gzip.open(data.FOLDER / file, "rt", newline="") as text:
            header, *body = csv.reader(text)
        rows += body
    columns = dict(zip(header, np.array(rows, object).T, strict=True))
    if "score_strong" in columns:
        # The served class is left to the threshold, so that it follows a shuffled score.
        columns["score"] = columns.pop("score_strong")
        del columns["prediction"]
    columns = {column: cells for column, cells in columns.items() if column not in UNUSED_COLUMNS}
    stream = Stream(np.array([micros(text) for text in columns["ts"]]), columns)
    return stream if days is None else stream.before(stream.span.start + days * DAY)


def write_events(stream: Stream, folder: Path, until: int | None = None) -> tuple[Path, list[Path]]:
    """Writes the events that happened before `until`, and returns the file of predictions and those of outcomes.

    A label is an event of its own where the stream has its real time. Otherwise it comes with its prediction.
    """
    columns = dict((stream if until is None else stream.before(until)).columns)
    outcomes = []
    if "outcome_ts" in columns:
        times, labels = columns.pop("outcome_ts"), columns.pop("label")
        known = (times != "") & (labels != "")
        if until is not None:
            known[known] = [micros(time) < until for time in times[known]]
        events = {"id": columns["id"][known], "ts": times[known], "label": labels[known]}
        outcomes.append(_write_csv(folder / "outcomes.csv", events))
    return _write_csv(folder / "model.csv", columns), outcomes


def _write_csv(path: Path, columns: dict[str, Array]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def draft_configurations(stream: Stream) -> dict[str, str]:
    """Returns the text of each of `CONFIGURATIONS`. `init` sees only the labels that came within the sample."""
    with tempfile.TemporaryDirectory() as folder:
        predictions, outcomes = write_events(stream, Path(folder), stream.span.start + SAMPLE)
        command = [sys.executable, "-m", "monitor", "init", predictions, *(f"--outcomes={path}" for path in outcomes)]
        drafted = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
    unset = yaml.safe_load(drafted)
    for setting in PERIODS:
        unset["models"]["model"].pop(setting, None)
    return {"init": drafted, "unset": yaml.safe_dump(unset, sort_keys=False)}


def model_section(configuration: str) -> dict[str, Any]:
    return yaml.safe_load(configuration)["models"]["model"]


def label_wait(stream: Stream, configuration: str) -> int:
    """Returns how long the model waits for a label, or 0 if each label comes with its prediction."""
    settings = ModelSettings.model_validate(model_section(configuration))
    return settings.labels.wait if "outcome_ts" in stream.columns else 0


def replay_stream(stream: Stream, configuration: str, until: int | None = None) -> Report:
    """Returns the report of a replay of the events before `until`. Raises RuntimeError if a row was rejected."""
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "monitor.yml"
        path.write_text(configuration, encoding="utf-8")
        predictions, outcomes = write_events(stream, path.parent, until)
        report = replay(load(path).models, [predictions], outcomes)
    if report["events"]["rejected"]:
        raise RuntimeError(f"The replay rejected rows: {report['events']}")
    return report
