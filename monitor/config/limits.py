"""Defines the fixed limits under a model's `alerts`, and validates them against the model's other settings.

The argument `validated` holds those of the model's settings that have passed validation so far.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from monitor.config.base import Duration, PeriodName, Problem, Section, crossed_name, period
from monitor.config.fairness import ratio_limit_problems
from monitor.config.spelling import canonical_segment_value
from monitor.config.task import defined_metrics, metric_names, metrics_are_known, task_of
from monitor.core.times import format_duration
from monitor.tasks.fairness import RATIOS

Severity = Literal["warning", "critical"]
AlertSeverity = Literal["info", Severity]
Basis = Literal["mature", "provisional"]

LIKELY_A_PERCENTAGE = 5
"""A limit of this or more on a metric that runs from 0 to 1 is refused as a mistaken percentage.

A limit just over 1 stays allowed, because it is the way to make an alert fire on purpose.
"""


def _parse_segment(value: object) -> object:
    """Parse a limit's `segment` into a mapping from the field to one value, or to None for all of its values.

    `country` selects every country. `country=BR` and `{country: BR}` select one.
    """
    if isinstance(value, list | tuple):
        return {crossed_name(value): None}
    if isinstance(value, dict):
        return {field: str(chosen) if isinstance(chosen, bool) else chosen for field, chosen in value.items()}
    if not isinstance(value, str):
        return value
    field, equals, chosen = value.partition("=")
    return {field: chosen if equals else None}


_SegmentFilter = dict[str, str | None]


def _canonicalize_segment(segment: _SegmentFilter) -> _SegmentFilter:
    return {field: None if value is None else canonical_segment_value(field, value) for field, value in segment.items()}


_Segment = Annotated[
    _SegmentFilter,
    BeforeValidator(_parse_segment, json_schema_input_type=str | list[str] | _SegmentFilter),
    AfterValidator(_canonicalize_segment),
]


class Limit(Section):
    metric: str
    """The name of a built-in metric, or of one of `values` or `metrics`."""
    below: float | None = None
    """The alert fires when the metric is under this."""
    above: float | None = None
    """The alert fires when the metric is over this. Give `below`, `above` or both."""
    window: PeriodName | None = None
    """The window to measure over. It may be any whole number of buckets. By default the shortest of `windows`. A
    fairness ratio is by default measured over all of `windows`."""
    segment: _Segment = Field({}, max_length=1)
    """`country` checks each value of that segment, and `country=BR` checks one value. Crossed segments are written
    `country/device` or `country/device=BR/iOS`. By default the limit applies to all traffic, or for a fairness ratio to
    every group under `fairness`."""
    basis: Basis = "mature"
    """Which window is measured: the latest `mature` one, or the `provisional` one that ends now and whose labels are
    incomplete. A metric that needs no labels is always measured up to now."""
    min_n: Annotated[int, Field(ge=1)] = 30
    """The minimum number of cases that the metric must be based on. For recall, the cases are the positives."""
    # The name `lasting` is stored, in the settings that the workers of a cluster compare.
    lasting: Duration = Field(0, alias="for")
    """How long the limit must stay breached before the alert fires."""
    severity: Severity = "critical"
    """The alert's severity: `critical` or `warning`."""

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.below is None and self.above is None:
            raise ValueError("give `below`, `above` or both")
        if self.below is not None and self.above is not None and self.below >= self.above:
            raise ValueError("`below` must be less than `above`, or every value raises the alert")
        return self

    def basis_for(self, needs_labels: bool) -> Basis:
        """Return the basis of the window to judge. A metric that needs no labels does not wait for them."""
        return self.basis if needs_labels else "provisional"

    def describe_breach(self, is_under: bool) -> str:
        return f"below the limit of {self.below:g}" if is_under else f"above the limit of {self.above:g}"


def window_problems(name: str, validated: dict[str, Any]) -> Iterator[str]:
    if period(name) % (validated.get("bucket") or 1):
        yield f"{name} is not a whole number of buckets of {format_duration(validated['bucket'])}"


def limit_problems(index: int, limit: Limit, validated: dict[str, Any]) -> Iterator[Problem]:
    """Yield what is wrong with the limit at `index` in `alerts`: its metric, bounds, segment or window."""
    if metrics_are_known(validated):
        names = [*metric_names(validated), *validated["values"]]
        if limit.metric not in names:
            remedy = f"it has {', '.join(names)}" if names else "give it a `task`"
            if limit.metric in RATIOS.values():
                remedy = "a binary model gets it from `fairness`, as in {sex: M}"
            yield (index, "metric"), f"this model has no metric {limit.metric!r}; {remedy}"
        shares = [metric.name for metric in defined_metrics(validated) if metric.unit == "share"]
        for side, bound in {"below": limit.below, "above": limit.above}.items():
            if limit.metric in shares and bound is not None and bound >= LIKELY_A_PERCENTAGE:
                yield (index, side), f"{limit.metric} runs from 0 to 1; for {bound:g}%, write {bound / 100:g}"
        if limit.metric in task_of(validated).ratio_metrics:
            yield from ratio_limit_problems(index, limit.metric, limit.segment, validated)
            if (bound := limit.below or 0) >= LIKELY_A_PERCENTAGE:
                yield (index, "below"), f"{limit.metric} is 1 at parity; for {bound:g}%, write {bound / 100:g}"
    for field in limit.segment:
        if "fairness" in validated and field not in validated.get("segments", limit.segment):
            yield (index, "segment"), f"{field!r} is not among this model's `segments`"
    if limit.window:
        yield from (((index, "window"), text) for text in window_problems(limit.window, validated))
