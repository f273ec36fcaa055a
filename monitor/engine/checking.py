"""Runs one model's checks and experiments once, and hands their findings to its alerts.

This is the work for which a daemon lends a model to its background thread, so nothing here writes to the database or
changes what other models share. `schedule` says when a check is due.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

from monitor.aggregates.statistics import Stat
from monitor.alerting.alert import Alert
from monitor.checks.findings import AlertKey, Breach, Finding, Recovered
from monitor.core.times import MIN_TIME, floor
from monitor.engine.slice_finder import SliceFinder
from monitor.engine.stages import ModelStages
from monitor.windows.maturity import max_maturity_lag
from monitor.windows.view import ModelView


def run_checks(model: ModelStages, is_live: bool) -> list[Alert]:
    """Checks the model at its clock, and returns the alerts that ended."""
    clock, ended = model.clock, list[Alert]()
    elapsed, mature_before = clock.time - clock.last_check, model.view().mature_until
    clock.last_check, clock.unchecked, clock.is_check_due = clock.time, 0, False
    model.isolation.run("maturity", partial(model.aggregator.update_maturity, clock))
    view = view_after_selection(model)
    if mature_before is None:
        oldest = max(model.aggregator.activity.first, clock.time - max_maturity_lag(model.settings))
        mature_before, elapsed = floor(oldest, model.timing.bucket), 0
    # Whole windows can become mature between two checks, so the skipped ones are checked first. Experiments have
    # no windows, and so miss nothing.
    ends = model.schedule.skipped_window_ends(mature_before, view.mature_until, elapsed, partial(count_records, model))
    for window_end in ends:
        skipped = replace(view, mature_until=window_end)
        ended += _apply_findings(model, model.checks.run(skipped, model.alerts.firing), skipped)
    findings = model.checks.run(view, model.alerts.firing)
    model.experiments.check(view, model.isolation)
    verdicts = partial(model.experiments.findings, model.alerts.firing, view.clock, is_live)
    findings += model.isolation.run("verdicts", verdicts) or []
    before = model.alerts.firing_alerts
    ended += _apply_findings(model, findings, view)
    _follow_alerts(model, findings, before)
    SliceFinder(view, model.rows, model.aggregator.baselines.outcomes).update(model.alerts, model.isolation)
    return ended


def view_after_selection(model: ModelStages) -> ModelView:
    """Updates which predictions can get a label, and returns a view. An unchanged view keeps its cached windows."""
    view, before = model.view(), copy(model.aggregator.selection.state)
    model.isolation.run("selection", partial(model.aggregator.update_selection, view))
    return view if model.aggregator.selection.state == before else model.view()


def count_records(model: ModelStages, start: int, end: int) -> int:
    """Counts the predictions of a range of event time, and their outcomes."""
    cells = model.aggregator.read_arrivals(start, end)
    return round(cells.total(Stat.PREDICTIONS) + cells.total(Stat.DELAY))


def _follow_alerts(model: ModelStages, findings: Sequence[Finding], before: Mapping[AlertKey, Alert]) -> None:
    """Tells the schedule which alerts the findings have left undecided. `before` has those that were firing."""
    pending_since, firing = dict(model.alert_state.pending), model.alerts.firing_alerts
    pending, recovering = [], []
    for finding in findings:
        key = finding.key
        if isinstance(finding, Breach) and key in pending_since:
            pending.append((pending_since[key], finding.for_duration))
        elif isinstance(finding, Recovered) and key in firing and before[key].recovering_since is None:
            recovering.append(finding.for_duration)
    model.schedule.follow_alerts(pending, recovering)


def _apply_findings(model: ModelStages, findings: Sequence[Finding], view: ModelView) -> list[Alert]:
    """Hands the findings to alerting, with the versions that have stopped serving. Returns the ended alerts."""
    names = {code: view.codebook.versions[code].text for code in view.retired}
    retired = {names[code]: since for code, since in view.retired.items()}
    withdrawn = {names[code] for code in model.aggregator.activity.withdrawn(view.retired)}
    mature_until = MIN_TIME if view.mature_until is None else view.mature_until
    return model.alerts.record(findings, view.clock, retired, mature_until, withdrawn)
