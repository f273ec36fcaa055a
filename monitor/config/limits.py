"""Fixed limits, and whether they suit the rest of a model's settings, of which `valid` has those read so far."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from monitor.aggregates.bins import Scale
from monitor.config.base import Duration, PeriodName, Problem, Section, crossed_name, period
from monitor.config.spelling import canonical_segment_value
from monitor.core.times import format_duration
from monitor.tasks.catalogue import task_class
from monitor.tasks.metric import Metric

Severity = Literal["warning", "critical"]
AlertSeverity = Literal["info", Severity]
Basis = Literal["mature", "provisional"]

LIKELY_A_PERCENTAGE = 5
"""A limit just over 1 stays allowed: it is how one makes an alert fire on purpose."""


def _segment_choice(value: object) -> object:
    """`country` is each of that field's values; `country=BR` and `{country: BR}` are one."""
    if isinstance(value, list | tuple):
        return {crossed_name(value): None}
    if isinstance(value, dict):
        return {field: str(chosen) if isinstance(chosen, bool) else chosen for field, chosen in value.items()}
    if not isinstance(value, str):
        return value
    field, equals, chosen = value.partition("=")
    return {field: chosen if equals else None}


_Choice = dict[str, str | None]


def _in_canonical_spelling(choice: _Choice) -> _Choice:
    return {field: None if value is None else canonical_segment_value(field, value) for field, value in choice.items()}


_Segment = Annotated[
    _Choice,
    BeforeValidator(_segment_choice, json_schema_input_type=str | list[str] | _Choice),
    AfterValidator(_in_canonical_spelling),
]


class Limit(Section):
    metric: str
    """A metric or a value."""
    below: float | None = None
    """The alert fires under this."""
    above: float | None = None
    """The alert fires over this. Give one side or both."""
    window: PeriodName | None = None
    """Any whole number of buckets. By default the shortest of `windows`."""
    segment: _Segment = Field({}, max_length=1)
    """`country` watches each of its values, and `country=BR` one; so do `country/device` and `country/device=BR/iOS`.
    By default all traffic."""
    basis: Basis = "mature"
    """Or `provisional`: the window that ends now, whose labels are incomplete."""
    min_n: Annotated[int, Field(ge=1)] = 30
    """The fewest cases that the metric must rest on. For recall, the cases are the positives."""
    lasting: Duration = Field(0, alias="for")
    """How long the limit must stay passed before the alert fires."""
    severity: Severity = "critical"
    """Or `warning`."""

    @model_validator(mode="after")
    def _has_a_side(self) -> Self:
        if self.below is None and self.above is None:
            raise ValueError("give `below`, `above` or both")
        if self.below is not None and self.above is not None and self.below >= self.above:
            raise ValueError("`below` must be less than `above`, or every value raises the alert")
        return self


def defined_metrics(valid: dict[str, Any]) -> list[Metric]:
    """Returns the metrics that a model can have, from those of its settings that have been validated so far."""
    scale = Scale(is_probability=valid.get("scores", "probability") == "probability")
    task = task_class(valid.get("task"))(
        cutoffs=valid.get("k", ()), scale=scale, value_names=tuple(valid.get("values", ()))
    )
    return task.defined_metrics


def metric_names(valid: dict[str, Any]) -> list[str]:
    return [metric.name for metric in defined_metrics(valid)]


def window_problems(name: str, valid: dict[str, Any]) -> Iterator[str]:
    if period(name) % (valid.get("bucket") or 1):
        yield f"{name} is not a whole number of buckets of {format_duration(valid['bucket'])}"


def limit_problems(at: int, limit: Limit, valid: dict[str, Any]) -> Iterator[Problem]:
    if {"task", "k", "values"} <= valid.keys():
        names = [*metric_names(valid), *valid["values"]]
        if limit.metric not in names:
            remedy = f"it has {', '.join(names)}" if names else "give it a `task`"
            yield (at, "metric"), f"this model has no metric {limit.metric!r}; {remedy}"
        shares = [metric.name for metric in defined_metrics(valid) if metric.unit == "share"]
        for side, bound in {"below": limit.below, "above": limit.above}.items():
            if limit.metric in shares and bound is not None and bound >= LIKELY_A_PERCENTAGE:
                yield (at, side), f"{limit.metric} runs from 0 to 1; for {bound:g}%, write {bound / 100:g}"
    for field in limit.segment:
        if field not in valid.get("segments", limit.segment):
            yield (at, "segment"), f"{field!r} is not among this model's `segments`"
    for text in window_problems(limit.window, valid) if limit.window else ():
        yield (at, "window"), text
