"""Runs an engine in the test's process, and feeds it events as the daemon would, on a clock that the test sets."""

import io
import json
from collections import Counter

import numpy as np
import pytest
from rich.console import Console

from monitor.config.experiment import ExperimentSettings, with_covariate_fields
from monitor.config.model import ModelSettings
from monitor.core.times import DAY
from monitor.engine.engine import Engine
from monitor.export.terminal.context import Context
from monitor.export.terminal.report import render
from monitor.ingest.batch import Records
from monitor.ingest.decoder import Decoder
from monitor.ingest.files.reference import read_references
from monitor.report.build import build_report
from monitor.store.database import Database

START = 20_454 * DAY
"""2026-01-01T00:00:00Z. Times are microseconds, which an event's `ts` may also be."""
MODEL = "m"


def records(kind, events, arrivals):
    """Returns events as Records. Bytes and None (a tombstone) are not encoded. `arrivals` is one time or many."""
    payloads = [event if event is None or isinstance(event, bytes) else json.dumps(event).encode() for event in events]
    if arrivals is not None:
        arrivals = np.full(len(payloads), arrivals, np.int64)
    return Records(kind, payloads, np.arange(len(payloads)), lambda position: f"record {position}", arrivals)


def values(summary):
    """Returns each metric's value, by name."""
    return {name: figure["value"] for name, figure in summary["metrics"].items()}


def version_of(report):
    return report["models"][MODEL]["versions"]["default"]


def column(batch, name, table="predictions"):
    """Returns one column of a decoded batch, as a list."""
    tables = [getattr(events, table) for _, events in batch.events]
    return [value for found in tables if found for value in found[name].to_pylist()]


def printed(report, brief=False, width=120):
    """Returns a daemon's report as `--full` shows it."""
    console = Console(file=io.StringIO(), width=width)
    console.print(render(report, Context(), brief))
    return console.file.getvalue()


class Driver:
    """Runs an engine and its decoder on a state in `folder`.

    `settings` is that of one model, called "m", or has the key `models`. Either may have `experiments`. `matches` has
    the labels that each receiver matches, by the receiver's name.
    """

    def __init__(self, folder, settings, matches=None):
        self.folder = folder
        self.now = START
        self.notifications = []
        self._matches = matches
        self._open(settings)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.database.close()

    def _open(self, settings):
        self._settings = settings
        own = {key: value for key, value in settings.items() if key != "experiments"}
        experiments = {
            name: ExperimentSettings.model_validate({"model": MODEL} | experiment)
            for name, experiment in settings.get("experiments", {}).items()
        }
        given = with_covariate_fields(settings.get("models", {MODEL: own}), experiments)
        models = {name: ModelSettings.model_validate(model) for name, model in given.items()}
        self.decoder = Decoder(models)
        self.database = Database(self.folder)
        try:
            self.engine = Engine(models, self.database, self._matches, read_references(models), experiments)
        except Exception:
            self.database.close()
            raise

    def feed(self, predictions=(), outcomes=(), at=None, wall=None, commit=True):
        """Feeds one batch, and returns the number of events with each status.

        The batch arrives at the time `at`, which defaults to the driver's current time. The wall clock reads the same,
        as in a daemon that has caught up. A later `wall` makes the batch part of a backlog.
        """
        self.now = self.now if at is None else at
        batch = self.decoder.decode(records("prediction", predictions, self.now))
        batch.extend(self.decoder.decode(records("outcome", outcomes, self.now)))
        return self.ingest(batch, self.now, wall, commit)

    def ingest(self, batch, watermark, wall=None, commit=True):
        """Feeds a decoded batch, whose events may each have their own arrival time."""
        self.now = max(self.now, watermark)
        result = self.engine.ingest(batch, watermark, self.now if wall is None else wall)
        self.notifications += result.notifications
        if commit:
            self.engine.commit()
        return dict(+Counter(result.statuses))

    def advance(self, to):
        """Lets time pass with no events."""
        self.feed(at=to)

    def restart(self, settings=None):
        """Loads the engine again, as after a kill: what was not committed is lost."""
        self.database.close()
        self._open(self._settings if settings is None else settings)

    def report(self):
        return build_report(self.engine)

    def model(self, name=MODEL):
        return self.report()["models"][name]

    def version(self, name="default"):
        return self.model()["versions"][name]

    def total(self, version="default"):
        return self.version(version)["total"]


def alike(document):
    """Returns a value that equals any report, or part of a report, that is within 1e-9 of `document`."""
    if isinstance(document, dict):
        return {key: alike(value) for key, value in document.items()}
    if isinstance(document, list):
        return [alike(value) for value in document]
    return pytest.approx(document, rel=1e-9, abs=1e-9) if isinstance(document, float) else document
