"""Defines the small sections of a model's settings, such as `checks` and `labels`.

It also derives the model's `Timing`: its bucket, windows and other periods, whose defaults depend on each other.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from monitor.config.base import Duration, Name, Period, Section, as_list, duration, period
from monitor.config.source import Filter
from monitor.core.times import DAY, HOUR, MINUTE, ceil, format_duration
from monitor.tasks.metric import Better

Automatic = Literal[
    "MetricDrop",
    "MetricDecay",
    "EarlyDrop",
    "EstimatedDrop",
    "FeatureBroken",
    "FeatureDrift",
    "PredictionDrift",
    "LabelDrift",
    "LabelCoverageDrop",
    "NoPredictions",
    "NoOutcomes",
    "LateOutcomes",
    "RejectedEvents",
]
"""The alerts that every model gets without configuring them."""

_SENSITIVITIES = {"low": (2.0, 5.5), "normal": (1.0, 4.5), "high": (0.5, 3.75)}
"""The tolerance factor and the z threshold of each sensitivity."""

Names = Annotated[tuple[Name, ...], BeforeValidator(as_list)]

DEFAULT_WINDOWS = {"15m": 15 * MINUTE, "1h": HOUR, "6h": 6 * HOUR, "24h": DAY}
DEFAULT_BASELINE = 7 * DAY


class Checks(Section):
    sensitivity: Literal["low", "normal", "high"] = "normal"
    """How readily the checks alert: `low`, `normal` or `high`. `low` doubles each tolerance and requires more evidence.
    `high` halves each tolerance and requires less evidence. It does not change the tolerances for label coverage, or
    how long events may be absent."""
    metrics: Names | None = None
    """The metrics whose drops raise an alert. By default the task's watched metrics, and each of `values`."""
    features: Names | None = None
    """The features that raise `FeatureDrift` for any drift from the baseline, even slow drift. If you set this, other
    features raise only `FeatureBroken`. By default every feature raises `FeatureDrift`, but only for a sudden
    change."""
    disable: Annotated[tuple[Automatic, ...], BeforeValidator(as_list)] = ()
    """The names of automatic alerts to turn off. If you turn off both `NoOutcomes` and `LabelCoverageDrop`, metric
    alerts are no longer put on hold while labels are missing."""
    resolve_after: Duration | None = None
    """How long the data must be normal before an alert resolves. By default 4 times the shortest window, up to `1h`. If
    the shortest window is longer than an hour, the default is its length, up to `24h`."""

    @property
    def tolerance_factor(self) -> float:
        """The factor by which every tolerance is multiplied."""
        return _SENSITIVITIES[self.sensitivity][0]

    @property
    def z_threshold(self) -> float:
        """The number of standard errors by which a metric must fall, if it is the only watched metric."""
        return _SENSITIVITIES[self.sensitivity][1]


BASELINE_STAGES = 7
"""A baseline is learned in this many equal stages, and is used once the first stage is complete."""


@dataclass(frozen=True)
class Timing:
    """A model's periods with their defaults filled in, in microseconds."""

    bucket: int
    check_every: int
    windows: dict[str, int]
    """The length of each window by its configured name, shortest first."""
    longest: int
    """The longest window, counting those that only a fixed limit uses."""
    baseline: int
    resolve_after: int

    @property
    def shortest(self) -> int:
        return min(self.windows.values())

    @cached_property
    def day(self) -> int:
        """The unit in which the checks remember the past. It is a day, or a seventh of a `baseline` of under a day."""
        return ceil(DAY if self.baseline >= DAY else max(self.baseline // BASELINE_STAGES, 1), self.bucket)

    @property
    def week(self) -> int:
        """Seven times `day`."""
        return BASELINE_STAGES * self.day

    @property
    def unit(self) -> int:
        """The resolution at which the checks read the past."""
        return HOUR if self.day >= DAY and HOUR % self.bucket == 0 else self.bucket

    @cached_property
    def judged_windows(self) -> dict[str, int]:
        """The configured windows, and a week if they are all shorter. Thin traffic can be judged only over a week."""
        if max(self.windows.values()) >= self.week:
            return self.windows
        return self.windows | {format_duration(self.week): self.week}


@cache
def derive_timing(
    bucket: int | None,
    check_every: int | None,
    window_names: tuple[str, ...],
    limit_window_names: tuple[str, ...],
    baseline: int | None,
    resolve_after: int | None,
) -> Timing:
    """Fill in the periods that the settings leave out.

    The default bucket is the longest that divides a minute and every window: a window of `90s` gives `30s`. The default
    windows are those of DEFAULT_WINDOWS that are a whole number of buckets, and more than one. If none qualifies, the
    windows are 1, 7 and 30 buckets, so a bucket of `1d` gives `1d`, `7d` and `30d`.
    """
    limit_windows = [period(name) for name in limit_window_names]
    windows = {name: period(name) for name in window_names}
    bucket = bucket or math.gcd(MINUTE, *windows.values(), *limit_windows)
    if not windows:
        windows = {name: size for name, size in DEFAULT_WINDOWS.items() if size % bucket == 0 and size > bucket}
    if not windows:
        windows = {format_duration(count * bucket): count * bucket for count in (1, 7, 30)}
    windows = dict(sorted(windows.items(), key=lambda window: window[1]))
    shortest, longest = min(windows.values()), max([*windows.values(), *limit_windows])
    if resolve_after is None:
        resolve_after = max(min(shortest, DAY), min(4 * shortest, HOUR))
    return Timing(bucket, check_every or bucket, windows, longest, baseline or DEFAULT_BASELINE, resolve_after)


class Labels(Section):
    wait: Period = 7 * DAY
    """How long after a prediction its outcome still counts."""
    grace: Duration = DAY
    """Extra time for delivery. An outcome that happened within `wait` still counts if it arrives up to this long after
    `wait` has ended."""
    mature_after: int | None = None
    """The age at which a prediction's labels are assumed to be complete. It cannot exceed `wait`. The default, `auto`,
    learns the age from the labels' delays."""
    absent: Literal["unknown", "negative"] = "unknown"
    """What it means if a prediction has no outcome after `wait`: its label is `unknown`, or is `negative`. For ranking,
    `negative` means that no item was relevant."""
    join_on: Literal["id", "unit"] = "id"
    """How outcomes are matched to predictions: by `id`, or by `unit` and time. With `unit`, an outcome needs no `id`,
    and applies to its unit's predictions from the preceding `wait`. You must then set `wait`."""
    applies_to: Literal["all", "latest"] = "all"
    """With `join_on: unit`, whether an outcome labels `all` of its unit's predictions from the preceding `wait`, or
    only the `latest` of each version."""
    possible_where: Filter = Field({})
    """A filter for the predictions that can get a label, such as `{action: [allow, holdout]}`. It has the syntax of
    `where`. Other predictions count in traffic and drift, but not as negatives or as missing labels."""

    @field_validator("mature_after", mode="before", json_schema_input_type=Literal["auto"] | Duration | None)
    @classmethod
    def _parse_mature_after(cls, value: object, info: ValidationInfo) -> int | None:
        if value in (None, "auto"):
            return None
        if duration(value) > info.data.get("wait", math.inf):
            raise ValueError(f"{value} is longer than `wait`, after which no outcome counts")
        return duration(value)

    @field_validator("applies_to")
    @classmethod
    def _require_join_on_unit(cls, value: str, info: ValidationInfo) -> str:
        if value == "latest" and info.data.get("join_on") == "id":
            raise ValueError("`latest` chooses among a unit's predictions, so it needs `join_on: unit`")
        return value

    @model_validator(mode="after")
    def _require_wait(self) -> Self:
        if self.join_on == "unit" and "wait" not in self.model_fields_set:
            raise ValueError("`join_on: unit` needs `wait`: how far ahead the model predicts, such as 30d")
        return self


class RowSettings(Section):
    per_day: Annotated[int, Field(ge=0, le=10**9)] = 100_000
    """The maximum number of rows stored per day of predictions. A busier day is sampled. 0 stores none."""
    keep: Period | None = None
    """How long a day's rows are kept after its end. By default `labels.wait` + `labels.grace` + the longest window +
    `14d`."""


class Costs(Section):
    false_positive: Annotated[float, Field(gt=0, le=1e12)]
    """The cost of one false positive, in any unit."""
    false_negative: Annotated[float, Field(gt=0, le=1e12)]
    """The cost of one false negative, in the same unit."""


class Segment(Section):
    max: Annotated[int, Field(ge=1, le=5000)] = 100
    """The maximum number of values that get their own metrics. Other values are pooled as `__other__`."""


class Value(Section):
    combine: Literal["last", "sum"] = "last"
    """How a prediction's outcomes combine: `last` keeps the newest, and `sum` adds them up."""
    absent: Literal["unknown", "zero"] = "unknown"
    """What it means if the value never comes. With `unknown`, the prediction is left out. With `zero`, or under
    `combine: sum`, the value counts as 0 once the prediction is mature."""
    better: Better = "higher"
    """Which direction is an improvement: `higher` or `lower`."""

    @property
    def zero_if_absent(self) -> bool:
        return self.combine == "sum" or self.absent == "zero"
