"""Says what a custom metric is: the weighted mean of a SQL expression, over the labelled predictions that pass `where`.

A `Definition` holds all that decides the metric's sums. It is stored, so that a correction can subtract a prediction
under the definition that it was added under, and so that an edit is noticed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from monitor.aggregates.bins import MAX_MAGNITUDE
from monitor.core.arrays import Bools, Floats
from monitor.tasks import expressions
from monitor.tasks.metric import Better

NO_CODE = -1


@dataclass(frozen=True)
class Column:
    """A column that an expression reads. An `input` is a feature or a segment, and a `value` a business value."""

    name: str
    source: Literal["output", "confidence", "served", "label", "input", "value"]
    type: Literal["number", "integer", "text"] = "number"
    names_class: bool = False  # it holds the name of a class, and not its index
    zero_if_absent: bool = False  # as a business value has it

    @property
    def arrow_type(self) -> pa.DataType:
        return {"number": pa.float64(), "integer": pa.int64(), "text": pa.string()}[self.type]


class RowValues(NamedTuple):
    """What a definition makes of some rows. A row is counted, failed, NULL, or left out by `where`."""

    y: Floats  # NaN unless the row is counted
    weight: Floats  # the result of `weight`, or 1. It is 0 unless the row is counted
    is_failed: Bools
    is_null: Bools


@dataclass(frozen=True)
class Definition:
    """The checked expressions of one metric, as the user wrote them, and the columns that they read."""

    mean: str
    where: str | None
    weight: str | None
    columns: tuple[Column, ...]  # in order of name
    is_share: bool  # `mean` is true or false
    served: int | None = None  # the class of a binary model that `where` requires, if any

    def __str__(self) -> str:
        parts = {"Mean of": self.mean, "where": self.where, "weighted by": self.weight}
        return ", ".join(f"{words} {expression}" for words, expression in parts.items() if expression)

    @property
    def inputs(self) -> list[Column]:
        return [column for column in self.columns if column.source == "input"]

    @property
    def values(self) -> list[Column]:
        return [column for column in self.columns if column.source == "value"]

    def means_the_same(self, other: "Definition") -> bool:
        """Says whether two definitions differ at most in spaces, comments and the case of keywords."""
        pairs = (self.mean, other.mean), (self.where, other.where), (self.weight, other.weight)
        return self.columns == other.columns and all(
            a == b or (a and b and expressions.parse(a) == expressions.parse(b)) for a, b in pairs
        )

    def evaluate(self, table: pa.Table, is_unreadable: Bools) -> RowValues:
        """Evaluates some rows, whose `columns` are in the table. An unreadable input is NULL there.

        Only a row that `where` does not reject can fail: by an error, an unreadable input, a result that is not finite,
        or a negative weight. Any other such row is NULL if one of the three expressions is, as in SQL's AVG.
        """
        given = {name: each for name, each in vars(self).items() if name in ("where", "mean", "weight") and each}
        results = dict(zip(given, expressions.evaluate([*given.values()], table), strict=True))
        ones = expressions.Result(np.ones(len(table)), np.zeros(len(table), bool))
        where, mean, weight = (results.get(name, ones) for name in ("where", "mean", "weight"))
        is_bad = [~(each.is_null | (np.abs(each.value) <= MAX_MAGNITUDE)) for each in (where, mean, weight)]
        passes = where.value == 1
        is_failed = (where.value != 0) & (is_bad[0] | is_unreadable)
        is_failed |= passes & (is_bad[1] | is_bad[2] | (weight.value < 0))
        is_null = ~is_failed & (where.is_null | (passes & (mean.is_null | weight.is_null)))
        counts = passes & ~is_failed & ~is_null
        return RowValues(np.where(counts, mean.value, np.nan), np.where(counts, weight.value, 0), is_failed, is_null)


class CustomMetric(NamedTuple):
    """A configured metric. Only the task of a `ModelView` has the codes, which come from the codebook."""

    name: str
    definition: Definition
    better: Better | None
    code: int = NO_CODE


def redefined(old: Mapping[str, Definition | str], new: Mapping[str, Definition | str]) -> set[str]:
    """Returns the names of the metrics that were added, removed or changed. A text is a built-in `Metric.meaning`."""

    def is_same(a: Definition | str | None, b: Definition | str | None) -> bool:
        return a.means_the_same(b) if isinstance(a, Definition) and isinstance(b, Definition) else a == b

    return {name for name in {*old, *new} if not is_same(old.get(name), new.get(name))}
