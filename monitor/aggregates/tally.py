"""Counts rows together with their weights.

A row's *weight* is the number of cases that it stands for. Metrics are computed from the weights. Their variances also
need the squared weights, and the report shows the plain number of rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from monitor.core.arrays import Array, Floats, divide


@dataclass(frozen=True)
class Tally:
    """The rows, Σw and Σw² of some sets of rows. Where no row has a weight, all three are the same array."""

    count: Floats
    weight: Floats
    squares: Floats

    @classmethod
    def unweighted(cls, count: Floats) -> "Tally":
        return cls(count, count, count)

    @property
    def is_weighted(self) -> bool:
        return self.weight is not self.count

    @cached_property
    def effective(self) -> Floats:
        """The number of equal rows that would be as informative (Kish, 1965). The weights 1, 1 and 4 give 2."""
        return divide(self.weight**2, self.squares) if self.is_weighted else self.count

    @property
    def typical_weight(self) -> Floats:
        """The weighted mean of the weights, Σw² / Σw. The weights 1, 1 and 4 give 3."""
        return divide(self.squares, self.weight) if self.is_weighted else np.ones(self.count.shape)

    def worth(self, effective: Floats) -> "Tally":
        """Returns the same rows and weight with another effective number."""
        # The copy makes the result count as weighted, so that `effective` reads the squares.
        return Tally(self.count, self.weight.copy(), divide(self.weight**2, effective))

    def map(self, function: Callable[[Floats], Floats]) -> "Tally":
        """Applies a linear function, such as a sum by group, to each of the arrays."""
        if not self.is_weighted:
            return Tally.unweighted(function(self.count))
        return Tally(function(self.count), function(self.weight), function(self.squares))

    def __getitem__(self, index: Any) -> "Tally":
        return self.map(lambda each: each[index])

    def __mul__(self, share: Array) -> "Tally":
        """Keeps a share of each set's rows. A mask keeps all of them or none."""
        return self.map(lambda each: each * share)

    def __add__(self, other: "Tally") -> "Tally":
        if not (self.is_weighted or other.is_weighted):
            return Tally.unweighted(self.count + other.count)
        return Tally(self.count + other.count, self.weight + other.weight, self.squares + other.squares)

    def __sub__(self, other: "Tally") -> "Tally":
        """Takes away a part of each set's rows."""
        return (self + other.map(np.negative)).cleaned()

    def cleaned(self) -> "Tally":
        """Removes the impossible values that rounding can leave after a subtraction."""
        if not self.is_weighted:
            return self
        weight = np.where(self.count > 0, np.maximum(self.weight, 0), 0)
        return Tally(self.count, weight, np.maximum(self.squares, divide(weight**2, self.count)) * (weight > 0))
