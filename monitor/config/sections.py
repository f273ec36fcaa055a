"""The small sections of a model's settings."""

import math
from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from monitor.config.base import Duration, Period, Section, duration
from monitor.metrics.catalogue import Better
from monitor.times import DAY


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
