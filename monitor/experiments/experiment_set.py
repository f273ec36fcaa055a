"""A model's running experiments.

Brings a model's stored experiments in line with the configuration, losing nothing that an undo would need.
"""

import logging
from collections.abc import Hashable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import count

from monitor.checks.isolation import CheckIsolation
from monitor.config.experiment import ExperimentSettings, model_problems
from monitor.config.model import ModelSettings
from monitor.experiments.aggregator import ModelContext
from monitor.experiments.experiment import Experiment
from monitor.experiments.state import EarlierEvidence, ExperimentSetState, ExperimentState, RemovedExperiment
from monitor.join.delta import JoinDelta
from monitor.windows.view import ModelView

log = logging.getLogger(__name__)


def configure_experiments(
    state: ExperimentSetState,
    wanted: Mapping[str, ExperimentSettings],
    model: ModelSettings,
    last_event: int,
    clock: int,
) -> list[ExperimentState]:
    """Changes `state`. Returns the removed experiments whose sums are now to be deleted."""
    for name, stored in list(state.experiments.items()):
        if name not in wanted or _sums_key(wanted[name]) != _sums_key(stored.settings):
            change = "has a new definition, and starts again" if name in wanted else "was removed"
            log.warning("The experiment %s %s. Undoing the edit within 24 hours brings its sums back", name, change)
            state.removed.append(RemovedExperiment(name, state.experiments.pop(name)))
    for name, settings in wanted.items():
        for each in [each for each in state.removed if each.name == name]:
            if _sums_key(each.state.settings) == _sums_key(settings):
                state.removed.remove(each)
                state.experiments[name] = each.state

    # An experiment that has no arm's maturity has counted no prediction.
    deleted = [each for each in state.removed if clock >= each.undo.end or not each.state.maturity]
    state.removed = [each for each in state.removed if each not in deleted]
    for each in state.removed:
        each.can_count = not any(model_problems(each.state.settings, model))

    for name, settings in wanted.items():
        if name in state.experiments:
            _change_test(state.experiments[name], settings)
            continue
        state.serials += 1
        state.experiments[name] = ExperimentState(
            serial=state.serials,
            slot=next(free for free in count() if free not in state.slots),
            definition=_definition(settings),
            opened=last_event,
            arms=settings.named_arms or [settings.control],
            thresholds=dict(model.threshold),
            min_duration=settings.min_duration,
        )
    return [each.state for each in deleted]


def _definition(settings: ExperimentSettings) -> str:
    return settings.model_dump_json(exclude_defaults=True)


def _sums_key(settings: ExperimentSettings) -> Hashable:
    """The settings that decide what is summed. The others only decide how the sums are tested."""
    arms, cap = tuple(settings.named_arms), frozenset(settings.cap.items())
    return settings.control, settings.metrics, arms, settings.paired, cap, settings.start


def _change_test(state: ExperimentState, settings: ExperimentSettings) -> None:
    """Forgets the evidence that does not hold under the new settings. The next look tests all the sums again."""
    old, definition = state.settings, _definition(settings)
    if definition == state.definition:
        return
    earlier = next((each for each in state.before_edits if each.definition == definition), None)
    current = EarlierEvidence(
        state.definition, deepcopy(state.evidence), state.mismatch, state.decision, state.min_duration
    )
    state.before_edits = [*(each for each in state.before_edits if each is not earlier), current]
    state.definition = definition
    if earlier:
        state.evidence, state.mismatch, state.decision = earlier.evidence, earlier.mismatch, earlier.decision
        state.min_duration = earlier.min_duration
    elif settings.min_effect != old.min_effect:
        # The test is tuned to `min_effect`, and the best p-value of two tests is no valid p-value.
        state.evidence = {}
    elif settings.alpha != old.alpha:
        state.evidence = {
            arm: {metric: replace(each, equivalent=False) for metric, each in shown.items()}
            for arm, shown in state.evidence.items()
        }


class ExperimentSet:
    """`experiments` has the configured ones. `counting` also has those that were removed less than a day ago."""

    def __init__(self, state: ExperimentSetState, host: ModelContext) -> None:
        self._state = state
        self.experiments = {name: Experiment(each.settings, each, host) for name, each in state.experiments.items()}
        removed = [Experiment(each.state.settings, each.state, host) for each in state.removed if each.can_count]
        self.counting = [*self.experiments.values(), *removed]

    def apply(self, delta: JoinDelta, clock: int) -> None:
        """Counts a join delta in each experiment. `clock` is the model's clock."""
        for experiment in self.counting:
            experiment.apply(delta, clock)
        for removed in self._state.removed:
            if not removed.can_count:
                removed.state.missed += delta.predictions_read + len(delta.outcomes)

    def note_time(self, wall: int, clock: int) -> None:
        for each in self._state.removed:
            each.undo.begin(wall)
        for state in self._state.experiments.values():
            for earlier in state.before_edits:
                earlier.undo.begin(wall)
            state.before_edits = [earlier for earlier in state.before_edits if clock < earlier.undo.end]

    def is_deletion_due(self, clock: int) -> bool:
        return any(clock >= each.undo.end for each in self._state.removed)

    def check(self, view: ModelView, guard: CheckIsolation) -> None:
        for name, experiment in self.experiments.items():
            guard.run(f"experiment {name}", partial(experiment.check, view))

    def rewind(self, now: int) -> None:
        for experiment in self.counting:
            experiment.rewind(now)

    def notes(self) -> Iterator[str]:
        for each in self._state.removed:
            yield (
                f"the experiment {each.name} was removed or redefined. Its sums are kept {each.undo.describe_end()}, "
                "so that the edit can still be undone."
            )
        for name, state in self._state.experiments.items():
            if state.missed:
                yield (
                    f"the experiment {name} lacks {state.missed:,} events, which were read while it and one of its "
                    "metrics were out of the configuration."
                )

    def save(self) -> None:
        for experiment in self.counting:
            experiment.save()
