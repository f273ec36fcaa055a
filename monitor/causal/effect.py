"""An estimated effect, and the columns that it is estimated from."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from monitor.core.arrays import Array


@dataclass(frozen=True)
class Column:
    name: str
    values: Array


@dataclass(frozen=True)
class Effect:
    """With a 95% interval. Without any spread to go by, that and `p` are undefined."""

    effect: float
    se: float | None
    low: float | None
    high: float | None
    p: float | None
    n: int

    @classmethod
    def of(cls, effect: float, variance: float, freedom: float, n: int) -> "Effect":
        if not (variance > 0 and freedom > 0):
            return cls(float(effect), None, None, None, None, n)
        error = float(np.sqrt(variance))
        margin, p = float(stdtrit(freedom, 0.975)) * error, 2 * float(stdtr(freedom, -abs(effect) / error))
        return cls(float(effect), error, float(effect) - margin, float(effect) + margin, p, n)
