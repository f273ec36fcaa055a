"""What readers see, made ahead of time so that a scrape computes nothing and never waits for the writer."""

from dataclasses import dataclass, replace
from time import monotonic

import msgspec

from monitor.checks.isolation import CheckIsolation
from monitor.config.model import ModelSettings
from monitor.core.times import SECOND, iso, now
from monitor.engine.engine import Engine, KeptReject
from monitor.export.prometheus.report import report_series
from monitor.export.prometheus.series import expose
from monitor.report.build import build_report
from monitor.report.schema import Report

SHARE_OF_TIME = 0.1
BURST_SECONDS = 1.0
IDLE_SECONDS = 10
"""The clocks move on without events or checks, and readers should see that they do."""


@dataclass(frozen=True)
class Snapshot:
    report: Report
    report_json: bytes
    metrics: bytes
    rejects: list[KeptReject]
    settings: dict[str, ModelSettings]  # those that the report was made under
    taken: int


class Snapshots:
    """Follows every commit while that takes a small share of the time, and each `check_every` in any case."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._oldest = min(model.timing.check_every for model in engine.models.values()) / SECOND
        self._allowance = BURST_SECONDS
        self._taken = monotonic()
        self._notes: list[str] = []
        self._stale = False
        self._guard = CheckIsolation("the monitor")
        self.latest = self._take(None)

    def refresh(self, changed: bool, notes: list[str]) -> None:
        began = monotonic()
        self._stale |= changed or notes != self._notes or began - self._taken >= IDLE_SECONDS
        self._notes = notes
        allowance = min(self._allowance + (began - self._taken) * SHARE_OF_TIME, BURST_SECONDS)
        if self._stale and (allowance > 0 or began - self._taken >= self._oldest / 2):
            self.latest = self._guard.run("report", lambda: self._take(self.latest.report)) or self._marked_stale()
            self._taken, self._stale = monotonic(), False
            self._allowance = max(allowance, 0) - (self._taken - began)

    def _marked_stale(self) -> Snapshot:
        """For an error outside any one model's part of the report."""
        latest = self.latest
        note = f"This report is stale: none could be made since {iso(latest.taken)}. The log has the traceback."
        report = latest.report | {"notes": [note, *(each for each in latest.report["notes"] if each != note)]}
        return replace(latest, report=report, report_json=msgspec.json.encode(report))

    def _take(self, previous: Report | None) -> Snapshot:
        engine = self._engine
        report = build_report(engine, previous=previous)
        report["notes"][:0] = self._notes
        views = {name: model.view() for name, model in engine.models.items()}
        firing = [alert for alert in engine.alerts if alert.ended is None]
        silenced = {alert.id for alert in firing if engine.silences.covers(alert)}
        guards = {name: model.watch.guard for name, model in engine.models.items()}
        exposition = expose(report_series(report, views, firing, silenced, guards))
        settings = {name: view.settings for name, view in views.items()}
        return Snapshot(report, msgspec.json.encode(report), exposition, list(engine.rejects.entries), settings, now())
