"""The stored state of a model's experiments, apart from their cells and their units.

These classes make up the model's document "experiments". The stored names are part of the format, so a field that has
another name in the code gives its stored name with `field(name=...)`.
"""

from typing import Literal

import msgspec
from msgspec import Struct, field

from monitor.config.experiment import ExperimentSettings
from monitor.core.arrays import Ints
from monitor.core.times import MAX_TIME, MIN_TIME, UndoPeriod
from monitor.tasks.definitions import Definition
from monitor.windows.buckets import RetentionState
from monitor.windows.maturity import MaturityState

Verdict = Literal["collecting", "running", "winner", "equivalent", "invalid"]
ANY_VERSION = -1
"""In an arm's list of versions, this marks that the versions are unknown or too many."""
MAX_VERSIONS_OF_ARM = 50


class Evidence(Struct, frozen=True):
    """What all analyses so far have shown about one metric of one challenger."""

    p: float = 1.0  # the smallest p-value, before the correction for multiple tests
    sign: int = 0  # the sign of the difference that `p` is evidence for
    equivalent: bool = False  # whether the confidence interval has been inside ± `min_effect`
    # The exclusive end, in event time, of the data of the last analysis that changed this evidence.
    mature_until: int = field(default=MIN_TIME, name="until")


EvidenceByArm = dict[str, dict[str, Evidence]]
"""Evidence by the challenger's name, and then by the metric's name."""


class Decision(Struct, frozen=True):
    """A verdict of `winner` or `equivalent`."""

    verdict: Verdict
    winner: str | None
    time: int  # when it was reached, on the model's clock


class Announcement(Struct):
    """The latest ExperimentDecided alert. It is stored so that a restart does not send it again."""

    rule: str = field(name="subject")  # the `rule` of the alert's key
    summary: str
    # The model's clock at the first check that could notify. None while the daemon is reading a backlog.
    live_since: int | None = field(default=None, name="heard")


class EvidenceBeforeEdit(Struct):
    """What the analyses had shown before an edit that kept the cells. Undoing the edit within a day restores it."""

    definition: str
    evidence: EvidenceByArm
    mismatch: bool
    decision: Decision | None
    min_duration: int
    undo: UndoPeriod = field(default_factory=UndoPeriod)


class ExperimentState(Struct):
    """One experiment. An arm's number is its index in `arms`."""

    serial: int  # never reused, so that the predictions of an earlier definition are not mistaken for this one's
    slot: int  # the experiment's column in the field `arms` of a prediction's record
    definition: str  # the settings, as JSON
    created_after: int = field(name="opened")  # the arrival of the model's last event before the experiment existed
    arms: list[str]  # the names, with the control first
    thresholds: dict[str, float]  # the model's thresholds when the experiment was created
    min_duration: int  # the `min_duration` under which `evidence` was gathered
    # What the names in `metrics` measure: a custom metric's definition, or a built-in one's `Metric.meaning`, if any.
    meanings: dict[str, Definition | str] = field(default_factory=dict)
    outside: int = 0  # how many predictions belonged to none of `arms`
    units_in_two_arms: int = field(default=0, name="in_two_arms")
    retention: RetentionState = field(default_factory=RetentionState, name="kept")
    maturity: dict[int, MaturityState] = field(default_factory=dict)  # by the arm's number
    # Predictions with a timestamp before this are mature in every arm. None until the label delays are known.
    mature_until: int | None = field(default=None, name="horizon")
    evidence: EvidenceByArm = field(default_factory=dict)
    aa_evidence: dict[str, Evidence] = field(default_factory=dict, name="halves")  # from the A/A test, by metric
    mismatch: bool = False  # whether a sample-ratio mismatch is flagged
    decision: Decision | None = None
    announcement: Announcement | None = None
    before_edits: list[EvidenceBeforeEdit] = field(default_factory=list)  # one for each edit of the last day
    missed_events: int = field(default=0, name="missed")  # read while the experiment was removed and could not count
    # The first and the last arrival of the outcomes that it missed, for each such time. It never reads those outcomes.
    missed_arrivals: list[tuple[int, int]] = field(default_factory=list)
    incomparable: list[str] = field(default_factory=list)  # the metrics that selective labels would misstate
    versions_by_arm: dict[int, list[int]] = field(default_factory=dict)  # their hashes; see `versions_of`
    unbalanced: list[str] = field(default_factory=list)  # the metrics whose covariate differs between the arms

    def versions_of(self, arm: int) -> list[int]:
        """Returns the hashes of the versions that have served an arm. An earlier release did not record them."""
        return self.versions_by_arm.get(arm, [ANY_VERSION] if arm in self.maturity else [])

    def record_version(self, arm: int, version_hash: int) -> None:
        """Notes that a version serves an arm. Call it before the arm's `maturity` learns of the prediction."""
        known = self.versions_of(arm)
        if version_hash not in known and ANY_VERSION not in known:
            self.versions_by_arm[arm] = [*known, version_hash] if len(known) < MAX_VERSIONS_OF_ARM else [ANY_VERSION]

    @property
    def settings(self) -> ExperimentSettings:
        return _parse_settings(self.definition)

    @property
    def custom_definitions(self) -> dict[str, Definition]:
        """The definitions of its custom metrics. Those of a removed experiment may no longer be the model's."""
        return {name: meaning for name, meaning in self.meanings.items() if isinstance(meaning, Definition)}

    @property
    def values_of_custom_metrics(self) -> set[str]:
        return {column.name for definition in self.custom_definitions.values() for column in definition.values}

    @property
    def counts_until(self) -> int:
        """The exclusive end of the timestamps that are counted.

        This is normally the setting `end`. While an edit can be undone, it is the later of the old and the new `end`,
        so that undoing the edit leaves no gap.
        """
        ends = [self.settings.end, *(_parse_settings(before.definition).end for before in self.before_edits)]
        return max(MAX_TIME if end is None else end for end in ends)


def experiment_owner(model: str, state: ExperimentState) -> str:
    """Returns the name under which an experiment's cells and units are stored, in place of a model's name."""
    return f"{model}\x1fexperiment {state.serial}"


def _parse_settings(definition: str) -> ExperimentSettings:
    """Returns the settings in a stored definition.

    It skips validation, because the values are already parsed, such as times in microseconds.
    """
    stored = msgspec.json.decode(definition)
    tuples = {name: tuple(stored.get(name, ())) for name in ("metrics", "arms")}
    return ExperimentSettings.model_construct(**stored | tuples)


class RemovedExperiment(Struct):
    """An experiment that was removed or redefined. It goes on counting for a day, in case the edit is undone."""

    name: str
    state: ExperimentState
    can_count: bool = True  # False if the model has lost a built-in metric or a value that it needs
    undo: UndoPeriod = field(default_factory=UndoPeriod)
    is_missing_outcomes: bool = False  # whether the last of `state.missed_arrivals` is still growing

    def miss(self, predictions: int, outcome_arrivals: Ints) -> None:
        """Records events that the experiment cannot count."""
        self.state.missed_events += predictions + len(outcome_arrivals)
        if len(outcome_arrivals):
            first, last = int(outcome_arrivals.min()), int(outcome_arrivals.max())
            so_far = self.state.missed_arrivals.pop() if self.is_missing_outcomes else (first, last)
            self.state.missed_arrivals.append((min(first, so_far[0]), max(last, so_far[1])))
            self.is_missing_outcomes = True


class ExperimentSetState(Struct):
    """All the experiments of one model."""

    last_serial: int = field(default=0, name="serials")
    experiments: dict[str, ExperimentState] = field(default_factory=dict)  # the configured ones, by name
    removed: list[RemovedExperiment] = field(default_factory=list)

    @property
    def counting(self) -> list[ExperimentState]:
        """The experiments that count new predictions, whether configured or recently removed."""
        return [*self.experiments.values(), *(removed.state for removed in self.removed if removed.can_count)]

    @property
    def slots(self) -> list[int]:
        """The slots that are taken. A removed experiment keeps its slot until it is deleted."""
        return [state.slot for state in (*self.experiments.values(), *(removed.state for removed in self.removed))]
