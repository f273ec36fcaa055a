"""Defines the input columns and the result that both estimators share."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from monitor.core.arrays import Array


@dataclass(frozen=True)
class Column:
    """One value per row. `name` is the column's name in the file, for messages."""

    name: str
    values: Array


@dataclass(frozen=True)
class Effect:
    """An estimate with its standard error, 95% confidence interval and two-sided p-value, from `n` rows.

    `se`, `low`, `high` and `p` are None if the data give no variance.
    """

    effect: float
    se: float | None
    low: float | None
    high: float | None
    p: float | None
    n: int

    @classmethod
    def from_variance(cls, effect: float, variance: float, degrees_of_freedom: float, n: int) -> "Effect":
        """Derives the interval and the p-value from Student's t distribution."""
        if not (variance > 0 and degrees_of_freedom > 0):
            return cls(float(effect), None, None, None, None, n)
        error = float(np.sqrt(variance))
        margin, p = (
            float(stdtrit(degrees_of_freedom, 0.975)) * error,
            2 * float(stdtr(degrees_of_freedom, -abs(effect) / error)),
        )
        return cls(float(effect), error, float(effect) - margin, float(effect) + margin, p, n)
