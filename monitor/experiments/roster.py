"""A model's running experiments."""

from collections.abc import Iterator
from functools import partial

from monitor.checks.guard import Guard
from monitor.experiments.counting import Host
from monitor.experiments.experiment import Experiment
from monitor.experiments.state import RosterState
from monitor.windows.view import View


class Roster:
    """`experiments` has the configured ones. `counting` also has those that were removed less than a day ago."""

    def __init__(self, state: RosterState, host: Host) -> None:
        self._state = state
        self.experiments = {name: Experiment(each.settings, each, host) for name, each in state.experiments.items()}
        removed = [Experiment(each.state.settings, each.state, host) for each in state.removed if each.can_count]
        self.counting = [*self.experiments.values(), *removed]

    def note_events(self, count: int) -> None:
        for each in self._state.removed:
            if not each.can_count:
                each.state.missed += count

    def note_outcomes(self, last_arrival: int) -> None:
        for experiment in self.counting:
            experiment.note_outcomes(last_arrival)

    def note_time(self, wall: int, clock: int) -> None:
        for each in self._state.removed:
            each.undo.begin(wall)
        for state in self._state.experiments.values():
            for earlier in state.before_edits:
                earlier.undo.begin(wall)
            state.before_edits = [earlier for earlier in state.before_edits if clock < earlier.undo.end]

    def is_deletion_due(self, clock: int) -> bool:
        return any(clock >= each.undo.end for each in self._state.removed)

    def count(self, clock: int) -> None:
        for experiment in self.counting:
            experiment.count(clock)

    def check(self, view: View, guard: Guard) -> None:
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
