"""Defines the settings that describe a model's output: `scores`, `classes`, `k`, `quantiles` and `operating_points`.

Each setting suits only some tasks. If `task` is invalid, it is absent from `info.data`, and that rule is skipped.
"""

from contextlib import suppress
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from monitor.aggregates.bins import MAX_MAGNITUDE
from monitor.config.base import Name, Section, as_list, raise_problems
from monitor.tasks.quantiles import LEVELS, level_of

MAX_CLASSES = 1000
MAX_QUANTILES = 25
MAX_POINTS = 5
DECIMALS = 6


def _validate_scores(value: object, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> object:
    if info.data.get("task", "binary") != "binary":
        raise ValueError("only a binary model's scores have a scale")
    with suppress(ValidationError):
        if isinstance(scores := validate(value), str) or -MAX_MAGNITUDE < scores[0] < scores[1] < MAX_MAGNITUDE:
            return scores
    raise ValueError("should be probability, unbounded, or the lowest and the highest score, as in [0, 1000]")


Scores = Annotated[Literal["probability", "unbounded"] | tuple[float, float], WrapValidator(_validate_scores)]


def _validate_classes(classes: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
    if "task" not in info.data:
        return classes
    task = info.data["task"]
    if len(set(classes)) < len(classes):
        raise ValueError("a class is listed twice")
    if task == "binary" and len(classes) not in (0, 2):
        raise ValueError("a binary model has two classes: [negative, positive]")
    if task == "multiclass" and len(classes) < 2:
        raise ValueError("a multiclass model needs the list of its classes, such as [cat, dog, bird]")
    if classes and task not in ("binary", "multiclass"):
        raise ValueError("only binary and multiclass models have classes")
    return classes or (("0", "1") if task == "binary" else ())


Classes = Annotated[
    tuple[Name, ...], Field(max_length=MAX_CLASSES, validate_default=True), AfterValidator(_validate_classes)
]


def _validate_cutoffs(given: tuple[int, ...], info: ValidationInfo) -> tuple[int, ...]:
    task = info.data.get("task", "ranking")
    if given and task not in ("ranking", "multiclass"):
        raise ValueError("only ranking and multiclass models have cut-offs")
    top = [k for k in (2, 3, 5) if k < len(info.data.get("classes", ()))]
    return tuple(sorted(set(given or ((5, 10) if task == "ranking" else top))))


Cutoffs = Annotated[
    tuple[Annotated[int, Field(ge=1, le=1000)], ...],
    BeforeValidator(as_list),
    Field(max_length=10, validate_default=True),
    AfterValidator(_validate_cutoffs),
]


def _validate_quantiles(quantiles: tuple[float, ...], info: ValidationInfo) -> tuple[float, ...]:
    if quantiles and info.data.get("task", "regression") != "regression":
        raise ValueError("only a regression model has quantiles")
    levels = [level_of(quantile) for quantile in quantiles]
    text = "should be from 0.001 to 0.999, with at most three decimals: p90 is 0.9"
    raise_problems(((index,), text) for index, level in enumerate(levels) if level is None)
    if len(set(levels)) < len(levels):
        raise ValueError("a quantile is listed twice")
    return tuple(level / LEVELS for level in filter(None, levels))


QuantileLevels = Annotated[
    tuple[float, ...], BeforeValidator(as_list), Field(max_length=MAX_QUANTILES), AfterValidator(_validate_quantiles)
]


def _validate_share(share: float) -> float:
    if not 0 < share < 1:
        raise ValueError("should be above 0 and below 1; for 2%, write 0.02")
    if round(share, DECIMALS) != share:
        raise ValueError(f"should have at most {DECIMALS} decimal places, since it becomes part of a metric's name")
    return share


Shares = Annotated[
    tuple[Annotated[float, AfterValidator(_validate_share)], ...],
    BeforeValidator(as_list),
    Field(max_length=MAX_POINTS),
    AfterValidator(lambda shares: tuple(sorted(set(shares)))),
]


class OperatingPoints(Section):
    fpr: Shares = ()
    """False-positive rates at which to measure recall. `[0.01, 0.001]` adds the metrics `recall_at_fpr_1pct` and
    `recall_at_fpr_0_1pct`."""
    top: Shares = ()
    """Shares of the cases with the highest scores, such as those that a team can review. `[0.02]` adds the metrics
    `precision_at_top_2pct` and `recall_at_top_2pct`."""


NO_POINTS = OperatingPoints()


def _validate_operating_points(points: OperatingPoints, info: ValidationInfo) -> OperatingPoints:
    if points != NO_POINTS and info.data.get("task", "binary") != "binary":
        raise ValueError("only a binary model has operating points")
    return points


BinaryOperatingPoints = Annotated[OperatingPoints, AfterValidator(_validate_operating_points)]
