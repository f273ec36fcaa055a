"""A model's experiments. One whose definition has changed starts again, and one that is gone is deleted."""

import logging
from collections.abc import Mapping
from functools import partial
from itertools import count

from monitor.checks.guard import Guard
from monitor.config.experiment import ExperimentSettings
from monitor.experiments.counting import Host
from monitor.experiments.experiment import Experiment
from monitor.experiments.state import ExperimentState, RosterState
from monitor.store.parts import forget
from monitor.windows.view import View

log = logging.getLogger(__name__)


class Roster:
    def __init__(
        self, state: RosterState, host: Host, wanted: Mapping[str, ExperimentSettings], last_event: int
    ) -> None:
        stored, definitions = state.experiments, {name: _definition(settings) for name, settings in wanted.items()}
        for name in [name for name, each in stored.items() if definitions.get(name) != each.definition]:
            change = "has a new definition, and starts again" if name in wanted else "is gone, and its sums are deleted"
            log.warning("The experiment %s %s", name, change)
            forget(host.database, host.owner(stored.pop(name)))
        for name in [name for name in wanted if name not in stored]:
            state.serials += 1
            slot = next(free for free in count() if all(free != each.slot for each in stored.values()))
            its, thresholds = wanted[name], dict(host.settings.threshold)
            stored[name] = ExperimentState(
                serial=state.serials,
                slot=slot,
                definition=definitions[name],
                opened=last_event,
                arms=its.named_arms or [its.control],
                thresholds=thresholds,
                min_duration=its.min_duration,
            )
        self.experiments = {name: Experiment(settings, stored[name], host) for name, settings in wanted.items()}

    def note_outcomes(self, last_arrival: int) -> None:
        for experiment in self.experiments.values():
            experiment.note_outcomes(last_arrival)

    def count(self, clock: int) -> None:
        for experiment in self.experiments.values():
            experiment.count(clock)

    def check(self, view: View, guard: Guard) -> None:
        for name, experiment in self.experiments.items():
            guard.run(f"experiment {name}", partial(experiment.check, view))

    def save(self) -> None:
        for experiment in self.experiments.values():
            experiment.save()


def _definition(settings: ExperimentSettings) -> str:
    """All that the evidence rests on. When the experiment may stop is no part of that."""
    tidy = {"split": dict(sorted(settings.split.items())), "cap": dict(sorted(settings.cap.items()))}
    same = settings.model_copy(update=tidy | {"arms": tuple(sorted(settings.arms))})
    return same.model_dump_json(exclude={"end", "min_duration"}, exclude_defaults=True)
