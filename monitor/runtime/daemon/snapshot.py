"""Builds the snapshot that readers see: the report and the models' Prometheus series.

This is the last stage of a batch. The background thread builds the snapshot after a commit, so a scrape or a request
for the report computes no figure. A snapshot is the sum of one part for each model (see parts.py), and only the parts
that are outdated are built again.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from time import monotonic, thread_time

import msgspec

from monitor.alerting.alert import NO_MODEL, Alert
from monitor.alerting.routing import Silence
from monitor.checks.isolation import CheckIsolation
from monitor.config.model import ModelSettings
from monitor.core.times import SECOND, WallClock, iso
from monitor.engine.counts import KeptReject
from monitor.engine.engine import Engine
from monitor.engine.resets import Reset
from monitor.export.prometheus.report import engine_series, is_large_fleet
from monitor.export.prometheus.scrape import Exposition, Scrape
from monitor.export.prometheus.series import render
from monitor.report.build import ModelTimes, alert_report, assemble_report, event_counts
from monitor.report.schema import AlertReport, Report
from monitor.runtime.daemon.parts import FiringAlerts, ModelPart, PartBuilder

SHARE_OF_TIME = 0.1
"""The share of a core that snapshots may use. A snapshot that uses 2 s of CPU is followed by a pause of 20 s."""
BURST_SECONDS = 1.0
"""The limit on the time allowance for snapshots, which grows by SHARE_OF_TIME of each second between them."""
IDLE_SECONDS = 10
"""The clocks that the snapshot shows for idle models move on this often."""
SLICE_SECONDS = 0.1
"""The time that one snapshot spends on models that only time has changed. The next snapshots take the others."""


@dataclass(frozen=True)
class Snapshot:
    report: Report
    figures: Exposition  # the same object for as long as no model's figures change
    state: Exposition  # the series of events, alerts, clocks and joins
    rejects: list[KeptReject]
    settings: dict[str, ModelSettings]  # the settings that the report was built under
    times: dict[str, ModelTimes]  # the report's times as numbers
    alerts: dict[str, Alert]  # the report's alerts, by id
    taken: int  # by the wall clock
    silences: list[Silence]
    resets: dict[str, Reset]  # by model, the reset that can be undone next

    @cached_property
    def report_json(self) -> bytes:
        """The report, encoded by its first reader. Each model takes a call of its own, so other threads get a turn."""
        models = {name: msgspec.Raw(msgspec.json.encode(model)) for name, model in self.report["models"].items()}
        return msgspec.json.encode({**self.report, "models": models})

    def scrape(self) -> Scrape:
        return Scrape(self.figures, self.state.text)


class Snapshots:
    """Keeps the latest snapshot, and limits the time that is spent on taking new ones.

    A change gets a new snapshot at once while the time allowance lasts. When the allowance is used up, the change waits
    at most until the snapshot is half of the shortest `check_every` old.
    """

    def __init__(self, engine: Engine, clock: WallClock) -> None:
        self._engine = engine
        self._clock = clock
        self._max_age = _max_age(engine)
        self._allowance = BURST_SECONDS
        self._taken_at = monotonic()
        self._notes: list[str] = []
        self._stale = self._is_urgent = False
        self._removals = engine.removals
        self._isolation = CheckIsolation("the monitor")
        self._builders: dict[str, PartBuilder] = {}
        self._alert_reports: dict[str, tuple[Alert, bool, AlertReport]] = {}
        self._figures = Exposition(())
        self._clocks_moved_at = monotonic()
        self.is_behind = False
        """Whether the latest snapshot has left some outdated parts to the next."""
        self.latest = self._take(engine, self._notes)

    def note(self, changed: bool, notes: list[str]) -> None:
        """Records what a step has done. `notes` are the daemon's own, which go first in the report."""
        self._stale |= changed or notes != self._notes
        self._notes = notes
        self._show_silences()

    def hurry(self) -> None:
        """Makes a snapshot due, whatever time the last ones took."""
        self._is_urgent = True

    @property
    def is_due(self) -> bool:
        # Whoever has just silenced, accepted, undone or forgotten something sees the effect at once.
        if self._is_urgent or _resets(self._engine) != self.latest.resets or self._engine.removals != self._removals:
            return True
        is_stale = self._stale or self.is_behind or self._clocks_are_due
        return is_stale and (self._allowance_now() > 0 or monotonic() - self._taken_at >= self._max_age)

    def begin(self) -> Callable[[], Snapshot]:
        """Returns a function that takes a snapshot of this moment. It may run on a thread that has all the models."""
        engine, notes = self._engine.frozen(), self._notes
        self._removals, self._max_age = engine.removals, _max_age(engine)
        self._stale = self._is_urgent = False

        def take() -> Snapshot:
            began, allowance = thread_time(), self._allowance_now()
            snapshot = self._isolation.run("report", lambda: self._take(engine, notes)) or self._marked_stale(engine)
            self._taken_at = monotonic()
            self._allowance = max(allowance, 0) - (thread_time() - began)
            return snapshot

        return take

    def publish(self, snapshot: Snapshot) -> None:
        self.latest = snapshot
        self._show_silences()

    def _show_silences(self) -> None:
        if self._engine.silences.active != self.latest.silences:
            self.latest = replace(self.latest, silences=list(self._engine.silences.active))

    def _allowance_now(self) -> float:
        return min(self._allowance + (monotonic() - self._taken_at) * SHARE_OF_TIME, BURST_SECONDS)

    @property
    def _clocks_are_due(self) -> bool:
        return monotonic() - self._clocks_moved_at >= IDLE_SECONDS

    def _marked_stale(self, engine: Engine) -> Snapshot:
        """Returns the last snapshot with a note, for when the report as a whole could not be built."""
        latest = self.latest
        note = (
            f"This report is stale: no new report could be built since {iso(latest.taken)}. The log has the traceback."
        )
        report = latest.report | {"notes": [note, *(old for old in latest.report["notes"] if old != note)]}
        return replace(latest, report=report, resets=_resets(engine))

    def _take(self, engine: Engine, notes: list[str]) -> Snapshot:
        alerts = {alert.id: alert for alert in engine.alerts}
        firing: dict[str, FiringAlerts] = defaultdict(FiringAlerts)
        for alert in alerts.values():
            if alert.ended is None:
                firing[alert.model].add(alert, engine.silences.covers(alert))
        parts = self._parts(engine, firing)
        sections = {name: part.section for name, part in parts.items()}
        silenced = {identity for each in firing.values() for identity in each.silenced}
        report = assemble_report(engine, sections, self._report_alerts(alerts, silenced))
        report["notes"][:0] = notes
        first_counts = engine.counts.without(engine.recounts)  # A counter may never fall.
        own_series = render(engine_series(event_counts(first_counts), firing[NO_MODEL].alerts, silenced))
        if (figures := tuple(part.figures for part in parts.values())) != self._figures.parts:
            self._figures = Exposition(figures)
        return Snapshot(
            report,
            self._figures,
            Exposition((own_series, *(part.state for part in parts.values()))),
            rejects=list(engine.rejects.entries),
            settings={name: part.settings for name, part in parts.items()},
            times={name: part.times for name, part in parts.items()},
            alerts=alerts,
            taken=self._clock.now(),
            silences=list(engine.silences.active),
            resets=_resets(engine),
        )

    def _parts(self, engine: Engine, firing: dict[str, FiringAlerts]) -> dict[str, ModelPart]:
        """Brings the models' parts up to date, and returns them by name.

        A model that events or a command have changed is built at once. Time changes all the models at the same moment,
        so those are built a few at a time, the oldest part first.
        """
        models, move_clocks = engine.models, self._clocks_are_due
        if move_clocks:
            self._clocks_moved_at = monotonic()
        is_large = is_large_fleet(len(models))
        kept = {name: builder for name, builder in self._builders.items() if builder.in_large_fleet == is_large}
        self._builders = builders = {name: kept.get(name) or PartBuilder(name, is_large) for name in models}
        aged = []
        for name, model in models.items():
            builder = builders[name]
            if builder.is_edited(model, firing[name]):
                builder.build(model, firing[name])
            elif builder.has_aged(model):
                aged.append(name)
            elif move_clocks:
                builder.move_clock(model)
        aged.sort(key=lambda name: builders[name].built_at, reverse=True)
        deadline = monotonic() + SLICE_SECONDS
        while aged and monotonic() < deadline:
            name = aged.pop()
            builders[name].build(models[name], firing[name])
        self.is_behind = bool(aged)
        return {name: builder.part for name, builder in builders.items()}

    def _report_alerts(self, alerts: dict[str, Alert], silenced: set[str]) -> list[AlertReport]:
        """Returns the alerts' reports, reusing that of each alert that is unchanged."""
        known, self._alert_reports = self._alert_reports, {}
        for identity, alert in alerts.items():
            entry, is_silenced = known.get(identity), identity in silenced
            if not entry or entry[0] is not alert or entry[1] != is_silenced:
                entry = alert, is_silenced, alert_report(alert, is_silenced)
            self._alert_reports[identity] = entry
        return [report for _, _, report in self._alert_reports.values()]


def _resets(engine: Engine) -> dict[str, Reset]:
    return {name: model.resets.latest for name, model in engine.models.items() if model.resets.latest}


def _max_age(engine: Engine) -> float:
    return min(model.timing.check_every for model in engine.models.values()) / SECOND / 2
