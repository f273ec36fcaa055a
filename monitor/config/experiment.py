"""Defines the settings of one experiment, and validates them against the experiment's model.

A stored experiment is identified by its dumped settings, so the field names here are part of stored state.
"""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from monitor.aggregates.bins import MAX_MAGNITUDE
from monitor.config.base import Duration, Name, Problem, Section, as_list, as_mapping, raise_problems
from monitor.config.model import ModelSettings
from monitor.core.times import from_datetime

MAX_ARMS = 32
MAX_METRICS = 20
MAX_COVARIATES = 10
MAX_CLASSES_WITH_COVARIATE = 64
"""A covariate of a metric that is no mean, such as MCC, is summed by pair of classes. Its cells hold this many."""
_OUTCOME_FIELDS = ("label", "relevance", "item", "grade", "retract", "outcome_ts")


def _parse_timestamp(value: object) -> int:
    try:
        return from_datetime(datetime.fromisoformat(str(value)))
    except ValueError:
        raise ValueError(f"{value!r} is not a time like 2026-03-01 or 2026-03-01T12:00:00Z") from None


Timestamp = Annotated[int, BeforeValidator(_parse_timestamp, json_schema_input_type=str)]
Positive = Annotated[float, Field(ge=1 / MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
Covariates = Annotated[dict[Name, Name], Field(max_length=MAX_COVARIATES)]
_COVARIATES: TypeAdapter[dict[str, str]] = TypeAdapter(Covariates, config={"coerce_numbers_to_str": True})


class ExperimentSettings(Section):
    model: Name
    """The model whose traffic is compared."""
    control: Name
    """The arm that the others are compared with."""
    metrics: Annotated[tuple[Name, ...], BeforeValidator(as_list), Field(min_length=1, max_length=MAX_METRICS)]
    """The metrics to compare. The first metric decides the experiment, and the others are guardrails."""
    split: dict[Name, Positive] = Field({}, max_length=MAX_ARMS)
    """Each arm's planned share of the traffic, on any scale, such as `{a: 90, b: 10}`. This names the arms, and turns
    on the sample-ratio check."""
    arms: Annotated[tuple[Name, ...], BeforeValidator(as_list), Field(max_length=MAX_ARMS - 1)] = ()
    """The arms to compare with the control. Use this instead of `split` if you want no sample-ratio check. By default,
    every arm that appears in the traffic."""
    paired: bool = False
    """Whether every version scores the same ids, as in a shadow deployment."""
    alpha: Annotated[float, Field(ge=1e-9, le=0.5)] = 0.05
    """The maximum chance of any false verdict, over all arms, metrics and interim analyses."""
    min_effect: Positive | None = None
    """The smallest difference in the first metric that matters to you, in the metric's unit. It enables the verdict
    `equivalent`, and tunes the test to decide fastest for effects of about this size."""
    min_duration: Duration = 0
    """The minimum time that the arms must run side by side before there is a verdict. Only mature traffic counts, and
    the time is measured to within 1%. Use whole weeks."""
    cap: dict[Name, Positive] = Field({})
    """Clips each case's value before a metric is averaged. With `{revenue: 500}`, an order of 2,000 counts as 500. It
    works for `values`, `mse`, `mae`, `mape`, `log_loss` and numeric custom metrics."""
    covariates: Covariates = Field({})
    """For a metric, a numeric field of the prediction that was known before the experiment, as in `{revenue:
    prior_revenue}`. The test removes the variance that the field explains, and so decides sooner."""
    start: Timestamp | None = None
    """Only predictions whose `ts` is at or after this time count. Write it in ISO 8601."""
    end: Timestamp | None = None
    """Only predictions whose `ts` is before this time count."""

    @property
    def named_arms(self) -> list[str]:
        """The configured arms, the control first. Empty if every other arm that turns up is compared with the
        control."""
        challengers = sorted({*self.split, *self.arms} - {self.control})
        return [self.control, *challengers] if challengers else []

    @property
    def adjusted_metrics(self) -> list[str]:
        """The metrics that have a covariate, in the order of `metrics`."""
        return [name for name in self.metrics if name in self.covariates]

    @model_validator(mode="after")
    def _validate_together(self) -> Self:
        raise_problems(((key,), text) for key, text in self._problems())
        return self

    def _problems(self) -> Iterator[tuple[str, str]]:
        if self.split and self.arms:
            yield "arms", "`split` names the arms already"
        if self.split and self.control not in self.split:
            yield "split", f"the control {self.control} has no share"
        elif (self.split or self.arms) and not self.named_arms:
            yield "split" if self.split else "arms", "name at least one arm besides the control"
        if len(set(self.metrics)) < len(self.metrics):
            yield "metrics", "a metric is listed twice"
        if self.covariates and self.paired:
            yield "covariates", "a paired experiment gains nothing from covariates, since its arms score the same ids"
        if self.end is not None and self.start is not None and self.end - self.start < max(self.min_duration, 1):
            yield "end", "should be after `start`, by `min_duration` at least"


def cappable(model: ModelSettings) -> list[str]:
    """Return the metrics that `cap` can apply to: the means that have no upper bound."""
    losses = [metric for metric in model.ml_task.metrics if metric.unbounded_mean]
    return [*(metric.name for metric in losses), *model.values]


def model_problems(experiment: ExperimentSettings, model: ModelSettings) -> Iterator[Problem]:
    """Yield the experiment's settings that do not suit its model's metrics."""
    task_metrics = {metric.name: metric for metric in model.ml_task.defined_metrics if metric.linearization}
    testable = [*task_metrics, *model.values]
    for index, name in enumerate(experiment.metrics):
        if name not in testable:
            remedy = f"choose from {', '.join(testable)}" if testable else "give the model a `task` or `values`"
            yield ("metrics", index), f"{name!r} cannot be tested on the model {experiment.model}; {remedy}"
    for name in experiment.cap:
        if name not in experiment.metrics or name not in cappable(model):
            yield ("cap", name), "only a value or an unbounded mean such as mae, among `metrics`, can be capped"
    for name, field in experiment.covariates.items():
        linearization = task_metrics[name].linearization if name in task_metrics else None
        if name not in experiment.metrics:
            yield ("covariates", name), f"not among `metrics`, which are {', '.join(experiment.metrics)}"
        elif field in (*_OUTCOME_FIELDS, *model.values):
            yield ("covariates", name), f"{field!r} is an outcome; name a field that was known before the experiment"
        elif linearization and not linearization.binning.is_mean and len(model.classes) > MAX_CLASSES_WITH_COVARIATE:
            text = f"with over {MAX_CLASSES_WITH_COVARIATE} classes, only a mean such as accuracy can have a covariate"
            yield ("covariates", name), text
    first, effect = task_metrics.get(experiment.metrics[0]), experiment.min_effect or 0
    if first and first.unit == "share" and effect >= 1:
        yield ("min_effect",), f"{first.name} runs from 0 to 1; for {effect:g} points, write {effect / 100:g}"


def with_covariate_fields(models: Any, experiments: Any) -> Any:
    """Return the section `models`, in which each model also lists the fields that its experiments use as covariates.

    Both sections are as the user wrote them, since a model's `fields` can be validated only once it knows these names.
    Whatever is malformed is passed over here, and is reported by its own section.
    """
    wanted: dict[str, set[str]] = {}
    with suppress(ValueError):
        for experiment in as_mapping(experiments).values():
            keys = vars(experiment) if isinstance(experiment, ExperimentSettings) else experiment
            with suppress(ValidationError):
                if isinstance(keys, dict) and keys.get("covariates"):
                    fields = _COVARIATES.validate_python(keys["covariates"]).values()
                    wanted.setdefault(str(keys.get("model")), set()).update(fields)
        if wanted:
            given = as_mapping(models).items()
            return {name: _with_fields(model, wanted[name]) if name in wanted else model for name, model in given}
    return models


def _with_fields(model: Any, fields: set[str]) -> Any:
    update = {"covariate_fields": tuple(sorted(fields))}
    if isinstance(model, ModelSettings):
        return model.model_copy(update=update)
    return model | update if isinstance(model, dict) else model
