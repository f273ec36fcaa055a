"""Defines the type of a model's setting `quantiles`."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from monitor.config.base import as_list, raise_problems
from monitor.tasks.quantiles import LEVELS, level_of

MAX_QUANTILES = 25


def _validate(quantiles: tuple[float, ...], info: ValidationInfo) -> tuple[float, ...]:
    if quantiles and info.data.get("task", "regression") != "regression":
        raise ValueError("only a regression model has quantiles")
    levels = [level_of(quantile) for quantile in quantiles]
    text = "should be from 0.001 to 0.999, with at most three decimals: p90 is 0.9"
    raise_problems(((index,), text) for index, level in enumerate(levels) if level is None)
    if len(set(levels)) < len(levels):
        raise ValueError("a quantile is listed twice")
    return tuple(level / LEVELS for level in filter(None, levels))


QuantileLevels = Annotated[
    tuple[float, ...], BeforeValidator(as_list), Field(max_length=MAX_QUANTILES), AfterValidator(_validate)
]
