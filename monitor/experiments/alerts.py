"""SampleRatioMismatch and ExperimentDecided."""

from collections.abc import Iterator, Mapping

from monitor.checks.findings import AlertKey, Breach, Finding, Firing, Recovered
from monitor.core.times import HOUR, MAX_TIME
from monitor.experiments.experiment import Experiment
from monitor.experiments.state import Announcement

MISMATCH, DECIDED = "SampleRatioMismatch", "ExperimentDecided"
NEWS_LASTS = HOUR
"""A verdict is news and no fault, so its alert ends before an Alertmanager would repeat it."""
WITHDRAWN = "withdrawn"


def findings(experiments: Mapping[str, Experiment], firing: Firing, clock: int, live: bool) -> Iterator[Finding]:
    breaches = [breach for name, each in experiments.items() for breach in _breaches(name, each, clock, live)]
    for key in firing.keys() - {breach.key for breach in breaches}:
        if key.name == DECIDED:
            yield Recovered(key, MAX_TIME, ending="announced")
        elif key.name == MISMATCH:
            same = experiments.get(key.experiment or "")
            yield Recovered(key, MAX_TIME, ending="recovered" if same and key.rule == _rule(same) else "removed")
    yield from breaches


def _rule(experiment: Experiment, *details: object) -> str:
    return " ".join(map(str, (experiment.state.serial, *details)))


def _breaches(name: str, experiment: Experiment, clock: int, live: bool) -> Iterator[Breach]:
    state, decision = experiment.state, experiment.state.decision
    if state.mismatch:
        key = AlertKey(MISMATCH, experiment=name, rule=_rule(experiment))
        yield Breach(key, MAX_TIME, "warning", f"Experiment {name}: {experiment.summary}")
    if decision or state.announcement:
        rule = _rule(experiment, decision.verdict, decision.winner) if decision else _rule(experiment, WITHDRAWN)
        if not state.announcement or state.announcement.subject != rule:
            lead = "" if decision else "its verdict is withdrawn. "
            state.announcement = Announcement(rule, f"Experiment {name}: {lead}{experiment.summary}")
        news = state.announcement
        # A verdict reached on a backlog is kept until it can be sent.
        news.heard = clock if live and news.heard is None else news.heard
        if news.heard is None or clock < news.heard + NEWS_LASTS:
            yield Breach(AlertKey(DECIDED, experiment=name, rule=rule), MAX_TIME, "info", news.summary)
