"""The small sections of a model's settings.

The settings of a model's automatic checks.

A model's periods, whose defaults depend on each other.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from monitor.config.base import Duration, Name, Period, Section, duration, listed, period
from monitor.core.times import DAY, HOUR, MINUTE, format_duration
from monitor.tasks.catalogue import Better

Automatic = Literal[
    "MetricDrop",
    "EstimatedDrop",
    "FeatureDrift",
    "PredictionDrift",
    "LabelDrift",
    "LabelCoverageDrop",
    "NoPredictions",
    "NoOutcomes",
    "LateOutcomes",
    "RejectedEvents",
]

_SENSITIVITIES = {"low": (2.0, 5.5), "normal": (1.0, 4.5), "high": (0.5, 3.75)}

Names = Annotated[tuple[Name, ...], BeforeValidator(listed)]

DEFAULT_WINDOWS = {"15m": 15 * MINUTE, "1h": HOUR, "6h": 6 * HOUR, "24h": DAY}
DEFAULT_BASELINE = 7 * DAY


class Checks(Section):
    sensitivity: Literal["low", "normal", "high"] = "normal"
    """`low` doubles each tolerance and asks for more evidence; `high` halves them and asks for less. The tolerances of
    label coverage, and the limits on silence, stay as they are."""
    metrics: Names | None = None
    """Those whose drops raise an alert. By default the task's watched metrics, and each of `values`."""
    features: Names | None = None
    """Those whose drift raises an alert; by default all. The others are still reported, and can still be suspects."""
    disable: Annotated[tuple[Automatic, ...], BeforeValidator(listed)] = ()
    """Alerts to turn off, by name. Without `NoOutcomes` and `LabelCoverageDrop`, nothing holds the metric alerts."""
    resolve_after: Duration | None = None
    """How much data must be normal before an alert ends. By default 4 times the shortest window, up to `1h`, and at
    least that window."""

    @property
    def leniency(self) -> float:
        """Multiplies every tolerance."""
        return _SENSITIVITIES[self.sensitivity][0]

    @property
    def evidence(self) -> float:
        """The standard errors by which a single watched metric must fall."""
        return _SENSITIVITIES[self.sensitivity][1]


@dataclass(frozen=True)
class Timing:
    bucket: int
    check_every: int
    windows: dict[str, int]  # by name as configured, shortest first
    longest: int  # of those and the limits' own
    baseline: int
    resolve_after: int

    @property
    def shortest(self) -> int:
        return min(self.windows.values())


def filled_in(
    bucket: int | None,
    check_every: int | None,
    window_names: Iterable[str],
    windows_of_limits: Iterable[str],
    baseline: int | None,
    resolve_after: int | None,
) -> Timing:
    of_limits = [period(name) for name in windows_of_limits]
    windows = {name: period(name) for name in window_names}
    bucket = bucket or math.gcd(MINUTE, *windows.values(), *of_limits)
    if not windows:
        windows = {name: size for name, size in DEFAULT_WINDOWS.items() if size % bucket == 0 and size > bucket}
    if not windows:
        windows = {format_duration(count * bucket): count * bucket for count in (1, 7, 30)}
    windows = dict(sorted(windows.items(), key=lambda window: window[1]))
    shortest, longest = min(windows.values()), max([*windows.values(), *of_limits])
    if resolve_after is None:
        resolve_after = max(shortest, min(4 * shortest, HOUR))
    return Timing(bucket, check_every or bucket, windows, longest, baseline or DEFAULT_BASELINE, resolve_after)


class Labels(Section):
    wait: Period = 7 * DAY
    """How long after a prediction its outcome still counts."""
    grace: Duration = DAY
    """How much later than that such an outcome may still be delivered."""
    mature_after: int | None = None
    """The age, up to `wait`, at which labels are taken as complete. By default `auto`, which learns it."""
    absent: Literal["unknown", "negative"] = "unknown"
    """With `negative`, no outcome by `wait` means the negative class, or nothing relevant."""

    @field_validator("mature_after", mode="before", json_schema_input_type=Literal["auto"] | Duration | None)
    @classmethod
    def _within_wait(cls, value: object, info: ValidationInfo) -> int | None:
        if value in (None, "auto"):
            return None
        if duration(value) > info.data.get("wait", math.inf):
            raise ValueError(f"{value} is longer than `wait`, after which no outcome counts")
        return duration(value)


class Costs(Section):
    false_positive: Annotated[float, Field(gt=0, le=1e12)]
    """The cost of one, in any unit."""
    false_negative: Annotated[float, Field(gt=0, le=1e12)]
    """The cost of one, in the same unit."""


class Segment(Section):
    max: Annotated[int, Field(ge=1, le=5000)] = 100
    """How many values get metrics of their own. The rest are pooled as `__other__`."""


class Value(Section):
    combine: Literal["last", "sum"] = "last"
    """The newest outcome stands. `sum` adds a prediction's outcomes up."""
    absent: Literal["unknown", "zero"] = "unknown"
    """A value that never comes is left out. With `zero`, or under `sum`, it counts as 0 once the prediction is
    mature."""
    better: Better = "higher"
    """Or `lower`."""

    @property
    def zero_if_absent(self) -> bool:
        return self.combine == "sum" or self.absent == "zero"
