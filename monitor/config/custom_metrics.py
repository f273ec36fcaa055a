"""Defines a model's `metrics`, and checks their expressions against the columns that the model has.

The argument `validated` holds those of the model's settings that have passed validation so far.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import pyarrow as pa
from pydantic import Field

from monitor.config.base import Problem, Section, raise_problems
from monitor.config.spelling import MISSING, canonical_text
from monitor.tasks import expressions
from monitor.tasks.definitions import Column, CustomMetric, Definition
from monitor.tasks.metric import Better

MAX_CUSTOM_METRICS = 20
MAX_NAMES_LISTED = 30
_COLUMN_KEYS = {"task", "classes", "features", "segments", "values"}
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,14}")

Expression = Annotated[str, Field(min_length=1, max_length=1000)]


class MetricSettings(Section):
    mean: Expression
    """A SQL expression, whose mean over the labelled predictions is the metric. True counts as 1."""
    where: Expression | None = None
    """A SQL condition. Only the predictions that meet it count."""
    weight: Expression | None = None
    """A SQL expression that weights each prediction, such as `amount`. It is multiplied by the model's `weight`."""
    better: Better | None = None
    """Whether `higher` or `lower` is better. If this is set, the metric is checked for drops."""

    _definition: Definition | None = None

    @property
    def definition(self) -> Definition | None:
        """The checked expressions. It is None only while a setting that they depend on is invalid."""
        return self._definition


def custom_metrics(validated: Mapping[str, Any]) -> tuple[CustomMetric, ...]:
    metrics: dict[str, MetricSettings] = validated.get("metrics", {})
    return tuple(CustomMetric(name, each.definition, each.better) for name, each in metrics.items() if each.definition)


def with_definitions(
    metrics: dict[str, MetricSettings], validated: Mapping[str, Any], built_in: Collection[str]
) -> dict[str, MetricSettings]:
    """Returns the metrics with their definitions, or raises a ValidationError that has every problem."""
    if not metrics or not validated.keys() >= _COLUMN_KEYS:
        return metrics
    available, checked, problems = _columns(validated), {}, list[Problem]()
    for name, settings in metrics.items():
        if name in built_in or name in validated["values"]:
            problems.append(((name,), f"{name!r} is the name of a built-in metric or of a value; choose another"))
        definition, own = _define(settings, available, validated["classes"])
        problems += [((name, *keys), text) for keys, text in own]
        if definition and not (validated["task"] or definition.values):
            problems.append(((name,), "a model without a `task` has no labels, so use one of its `values` here"))
        checked[name] = settings.model_copy()
        checked[name]._definition = definition
    raise_problems(problems)
    return checked


def _columns(validated: Mapping[str, Any]) -> list[Column]:
    """Lists the columns that expressions may read. A field that is both a feature and a segment is the feature."""
    kinds = dict.fromkeys(validated["segments"], "categorical") | validated["features"]
    own = [Column(name, "input") for name, kind in kinds.items() if kind == "numeric"]
    own += [Column(name, "input", "text") for name, kind in kinds.items() if kind == "categorical"]
    own += [Column(name, "value", zero_if_absent=value.zero_if_absent) for name, value in validated["values"].items()]
    built_in = _task_columns(validated["task"], validated["classes"])
    if any(column.name.lower() == "predicted" for column in own):
        built_in = [column for column in built_in if column.name != "predicted"]
    return built_in + own


def _task_columns(task: str | None, classes: tuple[str, ...]) -> list[Column]:
    if task == "regression":
        return [Column("prediction", "output"), Column("predicted", "output"), Column("label", "label")]
    if not classes:
        return [] if task else [Column("score", "output")]
    by_name = task == "multiclass"
    is_text = by_name and not all(map(_WHOLE_NUMBER.fullmatch, classes))
    return [
        Column("score", "confidence" if by_name else "output"),
        *(Column(name, "served", "text" if is_text else "integer", by_name) for name in ("prediction", "predicted")),
        Column("label", "label", "text" if is_text else "integer", by_name),
    ]


def _define(
    settings: MetricSettings, available: list[Column], classes: tuple[str, ...]
) -> tuple[Definition | None, list[Problem]]:
    used, types, problems = set[Column](), {}, list[Problem]()
    for key, expression in {"mean": settings.mean, "where": settings.where, "weight": settings.weight}.items():
        if expression is None:
            continue
        try:
            columns = {_column(path, available) for path in expressions.column_names(expression)}
            for name, constant in expressions.compared_constants(expression):
                _check_constant(_column((name,), available), constant, classes)
            types[key] = _result_type(expression, columns)
            used |= columns
        except ValueError as error:
            problems.append(((key,), str(error)))
    if types.get("where") == "number":
        problems.append((("where",), "this gives a number, and should be a condition such as `label = 1`"))
    if problems:
        return None, problems
    ordered, served = tuple(sorted(used, key=lambda column: column.name)), _required_class(settings.where, used)
    return Definition(settings.mean, settings.where, settings.weight, ordered, types["mean"] == "boolean", served), []


def _column(path: tuple[str, ...], available: list[Column]) -> Column:
    """Finds a column by name. As in SQL, case does not matter."""
    name = ".".join(path)
    found = [column for column in available if column.name.lower() == name.lower()]
    if not found:
        listed = _listed([column.name for column in available])
        remedy = "Add a field to `features` or `segments` to use it, and put a text in single quotes"
        raise ValueError(f"there is no column {name!r}; the columns are {listed or 'none'}. {remedy}")
    if len(found) > 1:
        raise ValueError(f"{name!r} names several columns; give the feature or value another name, with `fields`")
    if len(path) > 1:
        raise ValueError(f'write "{name}" in double quotes, since it has a dot')
    return found[0]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= MAX_NAMES_LISTED else [*names[:MAX_NAMES_LISTED], "..."])


def _check_constant(column: Column, constant: expressions.Constant, classes: tuple[str, ...]) -> None:
    """Raises ValueError if the column can never equal the constant. The metric would then be wrong with no sign."""
    text, spelled = constant.text, canonical_text(constant.text)
    never = f"{column.name} is never {repr(text) if constant.is_quoted else text}"
    is_compared_as_text = column.type == "text" and constant.is_quoted
    if column.names_class:
        if (text if is_compared_as_text else spelled) not in classes:
            raise ValueError(f"{never}; the classes are {_listed(classes)}")
    elif column.type == "integer":
        if spelled not in ("0", "1", "false", "true"):
            meaning = "" if classes == ("0", "1") else f", where 1 stands for the class {classes[1]}"
            raise ValueError(f"{never}; {column.name} is 0 or 1{meaning}")
    elif is_compared_as_text and text:
        if spelled == MISSING:
            raise ValueError(f"{never}; test for a missing value with IS NULL")
        if spelled != text:
            raise ValueError(f"{never}, since that value is read as {spelled!r}; write it so")


def _result_type(expression: str, columns: set[Column]) -> str:
    ordered = sorted(columns, key=lambda column: column.name)
    try:
        return expressions.result_type(expression, pa.schema([(each.name, each.arrow_type) for each in ordered]))
    except ValueError as error:
        types = ", ".join(f"{column.name} is {_describe(column)}" for column in ordered)
        raise ValueError(f"{error} ({types})" if types else str(error)) from None


def _describe(column: Column) -> str:
    if column.type == "integer" and not column.names_class:
        return "0 or 1"
    return "text" if column.type == "text" else "a number"


def _required_class(where: str | None, columns: set[Column]) -> int | None:
    """Returns the class that `where` limits a binary model to, as `predicted = 1 AND amount > 100` does."""
    names = [column.name for column in columns if column.source == "served" and not column.names_class]
    required = (at for name in names for at in (0, 1) if where and expressions.requires(where, f"{name} = {at}"))
    return next(required, None)
