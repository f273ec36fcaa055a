"""What is stored of an experiment, besides its cells and its units."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from monitor.config.experiment import ExperimentSettings
from monitor.core.times import MAX_TIME, MIN_TIME, UndoPeriod
from monitor.windows.buckets import RetentionState
from monitor.windows.maturity import MaturityState

Verdict = Literal["collecting", "running", "winner", "equivalent", "invalid"]


@dataclass(frozen=True)
class Evidence:
    """All that the looks so far have shown of one comparison."""

    p: float = 1.0  # the smallest, uncorrected
    sign: int = 0  # of the difference that it is evidence for
    equivalent: bool = False
    until: int = MIN_TIME  # the horizon of the last look that added to it


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    winner: str | None
    time: int


@dataclass
class Announcement:
    subject: str
    summary: str
    heard: int | None = None  # when a live check first had it


@dataclass
class EarlierEvidence:
    """What the looks had shown before an edit that kept the sums. Undoing the edit brings it back."""

    definition: str
    evidence: dict[str, dict[str, Evidence]]
    mismatch: bool
    decision: Decision | None
    min_duration: int
    undo: UndoPeriod = field(default_factory=UndoPeriod)


@dataclass
class ExperimentState:
    serial: int  # never used again, so that an earlier definition's predictions are not mistaken for its own
    slot: int  # its column in a prediction's `arms`
    definition: str  # its settings, as JSON
    opened: int  # the model's last event before it
    arms: list[str]  # the control first
    thresholds: dict[str, float]  # the model's, then
    min_duration: int
    outside: int = 0  # predictions of other arms
    in_two_arms: int = 0  # units
    kept: RetentionState = field(default_factory=RetentionState)
    maturity: dict[int, MaturityState] = field(default_factory=dict)  # by arm
    horizon: int | None = None
    evidence: dict[str, dict[str, Evidence]] = field(default_factory=dict)  # by arm and metric
    halves: dict[str, Evidence] = field(default_factory=dict)  # of the A/A check, by metric
    mismatch: bool = False
    decision: Decision | None = None
    announcement: Announcement | None = None
    before_edits: list[EarlierEvidence] = field(default_factory=list)  # those of the last day
    missed: int = 0  # events that were read while it was removed and could not count

    @property
    def settings(self) -> ExperimentSettings:
        return _settings(self.definition)

    @property
    def counts_until(self) -> int:
        """Its `end`. While an edit can be undone, predictions are also summed up to the `end` from before the edit."""
        ends = [self.settings.end, *(_settings(each.definition).end for each in self.before_edits)]
        return max(MAX_TIME if end is None else end for end in ends)


def _settings(definition: str) -> ExperimentSettings:
    stored = msgspec.json.decode(definition)
    lists = {name: tuple(stored.get(name, ())) for name in ("metrics", "arms")}
    return ExperimentSettings.model_construct(**stored | lists)


@dataclass
class RemovedExperiment:
    """An experiment that was removed or redefined. It goes on counting out of sight, in case it is put back."""

    name: str
    state: ExperimentState
    can_count: bool = True  # False if the model has lost one of its metrics too
    undo: UndoPeriod = field(default_factory=UndoPeriod)


@dataclass
class ExperimentSetState:
    serials: int = 0
    experiments: dict[str, ExperimentState] = field(default_factory=dict)
    removed: list[RemovedExperiment] = field(default_factory=list)

    @property
    def counting(self) -> list[ExperimentState]:
        return [*self.experiments.values(), *(each.state for each in self.removed if each.can_count)]

    @property
    def slots(self) -> list[int]:
        return [each.slot for each in (*self.experiments.values(), *(each.state for each in self.removed))]
