"""Builds the snapshot that readers see: the report and the models' Prometheus series.

This is the last stage of a batch. The writer builds the snapshot after a commit, so a scrape or a request for the
report computes nothing and never waits for the writer.
"""

from dataclasses import dataclass, replace
from time import monotonic

import msgspec

from monitor.alerting.alert import Alert
from monitor.alerting.routing import Silence
from monitor.checks.isolation import CheckIsolation
from monitor.config.model import ModelSettings
from monitor.core.times import SECOND, WallClock, iso
from monitor.engine.engine import Engine, KeptReject
from monitor.engine.resets import Reset
from monitor.export.prometheus.report import report_series
from monitor.export.prometheus.series import expose
from monitor.report.build import ModelTimes, build_report, report_times
from monitor.report.schema import Report

SHARE_OF_TIME = 0.1
"""The share of the writer's time that snapshots may take. A snapshot that takes 2 s is followed by a pause of 20 s."""
BURST_SECONDS = 1.0
"""The limit on the time allowance for snapshots, which grows by SHARE_OF_TIME of each second between them."""
IDLE_SECONDS = 10
"""An idle daemon takes a snapshot this often, since its clocks move on without events or checks."""


@dataclass(frozen=True)
class Snapshot:
    report: Report
    report_json: bytes
    metrics: bytes
    rejects: list[KeptReject]
    settings: dict[str, ModelSettings]  # the settings that the report was built under
    times: dict[str, ModelTimes]  # the report's times as numbers
    alerts: dict[str, Alert]  # the report's alerts, by id
    taken: int  # by the wall clock
    silences: list[Silence]
    resets: dict[str, Reset]  # by model, the reset that can be undone next


class Snapshots:
    """Keeps the latest snapshot, and limits the time that is spent on taking new ones.

    A change gets a new snapshot at once while the time allowance lasts. When the allowance is used up, the change waits
    at most until the snapshot is half of the shortest `check_every` old.
    """

    def __init__(self, engine: Engine, clock: WallClock) -> None:
        self._engine = engine
        self._clock = clock
        self._max_age = min(model.timing.check_every for model in engine.models.values()) / SECOND / 2
        self._allowance = BURST_SECONDS
        self._taken_at = monotonic()
        self._notes: list[str] = []
        self._stale = False
        self._removals = engine.removals
        self._isolation = CheckIsolation("the monitor")
        self.latest = self._take(None)

    def refresh(self, changed: bool, notes: list[str]) -> None:
        """Takes a new snapshot if one is due. `notes` are the daemon's own, which go first in the report."""
        began = monotonic()
        self._stale |= changed or notes != self._notes or began - self._taken_at >= IDLE_SECONDS
        self._notes = notes
        allowance = min(self._allowance + (began - self._taken_at) * SHARE_OF_TIME, BURST_SECONDS)
        # Whoever has just silenced, accepted, undone or forgotten something sees the effect at once.
        was_reset = self._resets() != self.latest.resets or self._engine.removals != self._removals
        self._removals = self._engine.removals
        if was_reset or (self._stale and (allowance > 0 or began - self._taken_at >= self._max_age)):
            self.latest = self._isolation.run("report", lambda: self._take(self.latest)) or self._marked_stale()
            self._taken_at, self._stale = monotonic(), False
            self._allowance = max(allowance, 0) - (self._taken_at - began)
        if was_reset or self._engine.silences.active != self.latest.silences:
            self.latest = replace(self.latest, silences=list(self._engine.silences.active), resets=self._resets())

    def _resets(self) -> dict[str, Reset]:
        return {name: model.resets.latest for name, model in self._engine.models.items() if model.resets.latest}

    def _marked_stale(self) -> Snapshot:
        """Returns the last snapshot with a note, for when the report as a whole could not be built."""
        latest = self.latest
        note = f"This report is stale: none could be made since {iso(latest.taken)}. The log has the traceback."
        report = latest.report | {"notes": [note, *(old for old in latest.report["notes"] if old != note)]}
        return replace(latest, report=report, report_json=msgspec.json.encode(report))

    def _take(self, previous: Snapshot | None) -> Snapshot:
        engine = self._engine
        report = build_report(engine, previous=previous.report if previous else None)
        times = report_times(engine, report, previous.times if previous else None)
        report["notes"][:0] = self._notes
        views = {name: model.view() for name, model in engine.models.items()}
        alerts = {alert.id: alert for alert in engine.alerts}
        firing = [alert for alert in alerts.values() if alert.ended is None]
        silenced = {alert.id for alert in firing if engine.silences.covers(alert)}
        isolations = {name: model.isolation for name, model in engine.models.items()}
        exposition = expose(report_series(report, views, firing, silenced, isolations, times))
        settings = {name: view.settings for name, view in views.items()}
        rejects = list(engine.rejects.entries)
        report_json = msgspec.json.encode(report)
        taken, silences = self._clock.now(), list(engine.silences.active)
        return Snapshot(
            report, report_json, exposition, rejects, settings, times, alerts, taken, silences, self._resets()
        )
