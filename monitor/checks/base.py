"""Defines what a check is: a function from a view, a baseline model and the firing alerts to a `CheckResult`.

A check keeps no state and changes nothing. Whatever must be remembered between two evaluations is returned in the
result, and comes back in the next `CheckContext`. The runner (runner.py) keeps it, and applies the result's exclusions
to the baseline. Alerting applies the result's findings, and the report shows its figures. In this package, a check's
*figures* are the outcome of comparing one window with its baseline.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from monitor.baseline.fits import NO_FITS, CheckFits
from monitor.baseline.model import BaselineModel
from monitor.baseline.period import Baseline, Exclusion
from monitor.baseline.placement import Baselines
from monitor.checks.findings import Finding, Firing
from monitor.config.limits import Basis
from monitor.config.model import ModelSettings
from monitor.core.arrays import Bools, Ints
from monitor.tasks.base import LabelEstimator
from monitor.windows.view import ModelView, Window

EVALS_PER_WINDOW, SLOW_EVALS_PER_WINDOW = 8, 2
"""How often, per window length, a window far from an alert is compared: a 24h window every 3 hours, or every 12."""


class WindowFigures(Protocol):
    """The result of comparing one window with its baseline."""

    @property
    def is_near(self) -> bool:
        """Whether anything in the window is close to an alert. Such figures are never reused."""


Model = TypeVar("Model", bound=BaselineModel[Any, Any])
Figures = TypeVar("Figures", bound=WindowFigures)


@dataclass(frozen=True)
class Inhibition:
    """Says which mature windows lack too many labels to be judged. Such a window neither raises nor ends an alert."""

    before: int  # inhibits the windows that start before this event time, where the outcomes' history starts
    everything: bool  # inhibits all mature windows, because the outcomes have stopped
    doubtful_versions: Callable[[], list[int]]  # the versions whose label coverage may have dropped
    awaits_correction: Callable[[Window], bool]  # whether a window's labels have just begun to depend on the score

    def covers(self, window: Window, versions: Ints) -> Bools:
        """Marks the versions that are inhibited in a window. This is expensive: call it only for a candidate alert."""
        if window.basis != "mature":
            return np.zeros(versions.shape, bool)
        is_whole_window = self.everything or window.start < self.before or self.awaits_correction(window)
        return np.isin(versions, self.doubtful_versions()) | is_whole_window


@dataclass(frozen=True)
class CheckContext(Generic[Figures]):
    """A check's inputs besides the view and its baseline."""

    firing: Firing
    inhibition: Inhibition
    reusable: Mapping[int, list[Figures]] = field(default_factory=dict)  # earlier figures that are still fresh enough
    could_fire: bool = False  # `could_fire` of the check's previous result


@dataclass(frozen=True)
class CheckResult(Generic[Figures]):
    """Everything that one evaluation of a check produces."""

    findings: Sequence[Finding] = ()
    exclusions: Sequence[Exclusion] = ()  # the incidents to leave out of the check's baseline
    figures: Mapping[int, list[Figures]] = field(default_factory=dict)  # by the window's length
    # Whether this evaluation or an earlier one had a window with enough data to raise an alert. The checks that can
    # gate a replay set it, so that the replay does not pass for lack of data.
    could_fire: bool = False


class BaselineSource(NamedTuple):
    """What a check's baseline model is made from. The model is kept for as long as this stays the same."""

    baseline: Baseline
    estimator: LabelEstimator | None = None
    stored: CheckFits = NO_FITS  # where the model keeps its fits; the runner supplies this


class BaselineCheck(ABC, Generic[Model, Figures]):
    """A check that compares each configured window with a baseline."""

    name: ClassVar[str]
    """The check's name in `failing_checks` and `check_failures_total`."""
    basis: ClassVar[Basis]
    evals_per_window: ClassVar[int] = EVALS_PER_WINDOW

    def is_enabled(self, settings: ModelSettings) -> bool:
        """Says whether to evaluate the check. The report shows a check's figures even if it is disabled."""
        return True

    def is_needed(self, view: ModelView, firing: Firing) -> bool:
        """Says whether an enabled check could find anything in this view that no other check finds."""
        return True

    def windows(self, view: ModelView) -> Mapping[str, int]:
        """Returns the length of each window that the check judges, by name."""
        return view.timing.windows

    def learn(self, view: ModelView, baseline: Model) -> bool:
        """Brings what is stored of the past up to the view, before `evaluate`. Returns whether that changed it."""
        return False

    @abstractmethod
    def source(self, view: ModelView, baselines: Baselines) -> BaselineSource | None:
        """Chooses the check's baseline, or returns None while what the check needs is not there."""

    @abstractmethod
    def new_model(self, view: ModelView, source: BaselineSource) -> Model: ...

    @abstractmethod
    def compare(self, view: ModelView, baseline: Model, firing: Firing, length: int) -> list[Figures]:
        """Compares the latest window of one length with the baseline. The list is empty if data is too scarce."""

    @abstractmethod
    def evaluate(self, view: ModelView, baseline: Model, context: CheckContext[Figures]) -> CheckResult[Figures]:
        """Judges each of `windows`."""

    def compare_all(self, view: ModelView, baseline: Model, context: CheckContext[Figures]) -> dict[int, list[Figures]]:
        """Returns the figures of each judged window by its length, computing those that cannot be reused."""
        figures = {}
        for length in self.windows(view).values():
            reused = context.reusable.get(length)
            figures[length] = self.compare(view, baseline, context.firing, length) if reused is None else reused
        return figures


def mature_source(view: ModelView, baseline: Baseline | None) -> BaselineSource | None:
    """Returns the source of a check that needs labels, once its baseline is usable and some window is mature."""
    return BaselineSource(baseline) if baseline and baseline.is_usable and view.mature_until is not None else None
