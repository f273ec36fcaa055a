"""Manages all the experiments of one model. The model's pipeline talks to this module.

`configure_experiments` brings the stored experiments in line with the configuration. No edit destroys anything for 24
hours, so a typo cannot cost weeks of data. `ExperimentSet` then passes deltas and checks on to each experiment, and
turns their verdicts into findings for the alerts SampleRatioMismatch and ExperimentDecided.
"""

import logging
from collections.abc import Hashable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from itertools import count

from msgspec.structs import replace

from monitor.checks.findings import AlertKey, Breach, Finding, Firing, Recovered
from monitor.checks.isolation import CheckIsolation
from monitor.config.experiment import ExperimentSettings, model_problems
from monitor.config.model import ModelSettings
from monitor.core.times import HOUR, MAX_TIME
from monitor.experiments.aggregator import ModelContext
from monitor.experiments.experiment import Experiment
from monitor.experiments.state import (
    Announcement,
    EvidenceBeforeEdit,
    ExperimentSetState,
    ExperimentState,
    RemovedExperiment,
)
from monitor.join.delta import JoinDelta
from monitor.tasks.definitions import Definition, redefined
from monitor.windows.view import ModelView

log = logging.getLogger(__name__)

MISMATCH_ALERT, DECIDED_ALERT = "SampleRatioMismatch", "ExperimentDecided"
ANNOUNCEMENT_DURATION = HOUR
"""How long ExperimentDecided fires. A verdict is not a fault, so the alert ends before Alertmanager repeats it."""


def configure_experiments(
    state: ExperimentSetState,
    configured: Mapping[str, ExperimentSettings],
    model: ModelSettings,
    last_event: int,
    clock: int,
) -> list[ExperimentState]:
    """Updates `state` to the configured experiments, and returns those whose cells the caller must now delete.

    `last_event` is the arrival time of the model's last event, and `clock` is the model's confirmed clock.
    """
    # 1. Set aside each experiment that is gone, or whose cells do not fit its new settings.
    for name, stored in list(state.experiments.items()):
        if name not in configured or not _fits(stored, configured[name], model):
            change = "has a new definition, and starts again" if name in configured else "was removed"
            log.warning("The experiment %s %s. Undoing the edit within 24 hours restores its data", name, change)
            state.removed.append(RemovedExperiment(name, state.experiments.pop(name)))

    # 2. Bring back each experiment whose edit has been undone.
    for name, settings in configured.items():
        for removed in list(state.removed):
            if removed.name == name and _fits(removed.state, settings, model):
                state.removed.remove(removed)
                state.experiments[name] = removed.state

    # 3. Delete each removed experiment whose undo period is over, or that never counted a prediction (its `maturity`
    # is then empty).
    deleted = [removed for removed in state.removed if clock >= removed.undo.end or not removed.state.maturity]
    state.removed = [removed for removed in state.removed if removed not in deleted]
    for removed in state.removed:
        removed.can_count = _can_count(removed.state, model)
        removed.is_missing_outcomes &= not removed.can_count

    # 4. Apply the edits that keep the cells, and create the new experiments.
    for name, settings in configured.items():
        if name in state.experiments:
            _apply_edit(state.experiments[name], settings)
            continue
        state.last_serial += 1
        state.experiments[name] = ExperimentState(
            serial=state.last_serial,
            slot=next(slot for slot in count() if slot not in state.slots),
            definition=_definition(settings),
            created_after=last_event,
            arms=settings.named_arms or [settings.control],
            thresholds=dict(model.threshold),
            meanings=_meanings(settings, model),
            min_duration=settings.min_duration,
        )
    return [removed.state for removed in deleted]


def _definition(settings: ExperimentSettings) -> str:
    """Returns the settings as they are stored. Any change in this text is treated as an edit by the user."""
    return settings.model_dump_json(exclude_defaults=True)


def _fits(state: ExperimentState, settings: ExperimentSettings, model: ModelSettings) -> bool:
    """Says whether an experiment's cells can be continued under these settings."""
    is_same = _cells_key(settings) == _cells_key(state.settings)
    return is_same and not redefined(state.meanings, _meanings(settings, model))


def _can_count(state: ExperimentState, model: ModelSettings) -> bool:
    """Says whether a removed experiment can go on counting.

    An edit of a custom metric does not stop it, since the earlier predictions still have that metric's inputs. If it
    missed their outcomes, a correction after the edit is undone would subtract what was never added.
    """
    settings, custom = state.settings, state.custom_definitions
    of_custom = [place for name in custom for place in (("metrics", settings.metrics.index(name)), ("cap", name))]
    return (
        all(place in of_custom for place, _ in model_problems(settings, model))
        and redefined(state.meanings, _meanings(settings, model)) <= custom.keys()
        and state.values_of_custom_metrics <= model.values.keys()
    )


def _meanings(settings: ExperimentSettings, model: ModelSettings) -> dict[str, Definition | str]:
    return {name: meaning for name, meaning in model.ml_task.meanings.items() if name in settings.metrics}


def _cells_key(settings: ExperimentSettings) -> Hashable:
    """Returns the settings that decide what the cells hold. The others, such as `alpha`, only affect the test."""
    arms, cap = tuple(settings.named_arms), frozenset(settings.cap.items())
    covariates = frozenset(settings.covariates.items())
    return settings.control, settings.metrics, arms, settings.paired, cap, covariates, settings.start


def _apply_edit(state: ExperimentState, settings: ExperimentSettings) -> None:
    """Applies new settings that keep the cells, and drops the evidence that does not hold under them.

    The next analysis tests all the cells again. If the edit undoes an edit from the last 24 hours, the evidence from
    before that earlier edit comes back.
    """
    old, definition = state.settings, _definition(settings)
    if definition == state.definition:
        return
    restored = next((before for before in state.before_edits if before.definition == definition), None)
    current = EvidenceBeforeEdit(
        state.definition, deepcopy(state.evidence), state.mismatch, state.decision, state.min_duration
    )
    state.before_edits = [*(before for before in state.before_edits if before is not restored), current]
    state.definition = definition
    if restored:
        state.evidence, state.mismatch, state.decision = restored.evidence, restored.mismatch, restored.decision
        state.min_duration = restored.min_duration
    elif settings.min_effect != old.min_effect:
        # The test is tuned to `min_effect`, and the smaller p-value of two different tests is no valid p-value.
        state.evidence = {}
    elif settings.alpha != old.alpha:
        # A p-value does not depend on `alpha`. Equivalence was read from an interval, which does.
        state.evidence = {
            arm: {metric: replace(shown, equivalent=False) for metric, shown in by_metric.items()}
            for arm, by_metric in state.evidence.items()
        }


class ExperimentSet:
    """One model's experiments. `experiments` has the configured ones, by name.

    An experiment that was removed less than a day ago goes on counting, but is neither checked nor reported. Each
    argument `clock` is the model's clock.
    """

    def __init__(self, state: ExperimentSetState, context: ModelContext) -> None:
        def load(stored: ExperimentState) -> Experiment:
            return Experiment(stored.settings, stored, context)

        self._state = state
        self.experiments = {name: load(stored) for name, stored in state.experiments.items()}
        self.counting = [*self.experiments.items()]
        self.counting += [(removed.name, load(removed.state)) for removed in state.removed if removed.can_count]
        # A new prediction lacks the inputs of a definition that is not configured.
        configured = set(context.codebook.custom_codes.values())
        self._missing_predictions = [
            stored
            for stored in state.counting
            if not configured.issuperset(map(context.codebook.code_of, stored.custom_definitions.values()))
        ]

    def apply(self, delta: JoinDelta, clock: int) -> None:
        """Counts a join delta in each experiment."""
        for _, experiment in self.counting:
            experiment.apply(delta, clock)
        for removed in self._state.removed:
            if not removed.can_count:
                removed.miss(delta.predictions_read, delta.outcomes["arrival"])
        for stored in self._missing_predictions:
            stored.missed_events += delta.predictions_read

    def check(self, view: ModelView, isolation: CheckIsolation) -> None:
        for name, experiment in self.experiments.items():
            isolation.run(f"experiment {name}", partial(experiment.check, view))

    def findings(self, firing: Firing, clock: int, live: bool) -> list[Finding]:
        """Returns the findings for the experiments' alerts. `live` says whether this check can notify anyone."""
        breaches: list[Breach] = []
        for name, experiment in self.experiments.items():
            if experiment.state.mismatch:
                key = AlertKey(MISMATCH_ALERT, experiment=name, rule=_alert_rule(experiment))
                breaches.append(Breach(key, MAX_TIME, "warning", f"Experiment {name}: {experiment.summary}"))
            if announcement := _announce(name, experiment, clock, live):
                breaches.append(announcement)
        recoveries = []
        for key in firing.keys() - {breach.key for breach in breaches}:
            if key.name == DECIDED_ALERT:
                recoveries.append(Recovered(key, MAX_TIME, ending="announced"))
            elif key.name == MISMATCH_ALERT:
                current = self.experiments.get(key.experiment or "")
                is_same = current is not None and key.rule == _alert_rule(current)
                recoveries.append(Recovered(key, MAX_TIME, ending="recovered" if is_same else "removed"))
        return [*recoveries, *breaches]

    def note_time(self, wall: int, clock: int) -> None:
        """Starts the undo period of each new edit at the wall time, and forgets the edits whose period is over."""
        for removed in self._state.removed:
            removed.undo.begin(wall)
        for state in self._state.experiments.values():
            for before in state.before_edits:
                before.undo.begin(wall)
            state.before_edits = [before for before in state.before_edits if clock < before.undo.end]

    def is_deletion_due(self, clock: int) -> bool:
        """Says whether `configure_experiments` would now delete a removed experiment."""
        return any(clock >= removed.undo.end for removed in self._state.removed)

    def drop_idle(self) -> list[ExperimentState]:
        """Drops the removed experiments that cannot count, and so cannot forget. The caller deletes their cells."""
        idle = [removed.state for removed in self._state.removed if not removed.can_count]
        self._state.removed = [removed for removed in self._state.removed if removed.can_count]
        return idle

    def rewind(self, now: int) -> None:
        for _, experiment in self.counting:
            experiment.rewind(now)

    def notes(self) -> Iterator[str]:
        """Yields the report's notes on removed experiments, and on restored ones that missed events."""
        for removed in self._state.removed:
            yield (
                f"the experiment {removed.name} was removed or redefined. Its data is kept "
                f"{removed.undo.describe_end()}, so that the edit can still be undone."
            )
        for name, state in self._state.experiments.items():
            if state.missed_events:
                yield (
                    f"the experiment {name} lacks {state.missed_events:,} events. They were read while the "
                    "experiment and one of its metrics were missing from the configuration."
                )

    def save(self) -> None:
        """Writes each experiment's cells and units. The caller saves the `ExperimentSetState`."""
        for _, experiment in self.counting:
            experiment.save()


def _alert_rule(experiment: Experiment, *details: object) -> str:
    """Returns the `rule` of an alert's key, such as "3 winner v2". A new definition or verdict is thus a new alert."""
    return " ".join(map(str, (experiment.state.serial, *details)))


def _announce(name: str, experiment: Experiment, clock: int, live: bool) -> Breach | None:
    """Stores a new or withdrawn verdict as the experiment's announcement, and returns its breach while that lasts."""
    state, decision = experiment.state, experiment.state.decision
    if decision:
        rule, prefix = _alert_rule(experiment, decision.verdict, decision.winner), ""
    elif state.announcement:
        rule, prefix = _alert_rule(experiment, "withdrawn"), "its verdict is withdrawn. "
    else:
        return None
    if not state.announcement or state.announcement.rule != rule:
        state.announcement = Announcement(rule, f"Experiment {name}: {prefix}{experiment.summary}")
    announcement = state.announcement
    # The hour begins at the first live check, so a verdict that is reached on a backlog waits until it can be sent.
    if live and announcement.live_since is None:
        announcement.live_since = clock
    if announcement.live_since is not None and clock >= announcement.live_since + ANNOUNCEMENT_DURATION:
        return None
    return Breach(AlertKey(DECIDED_ALERT, experiment=name, rule=rule), MAX_TIME, "info", announcement.summary)
