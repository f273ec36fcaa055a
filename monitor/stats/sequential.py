"""P-values and intervals that are valid at any time: a normal-mixture confidence sequence (Robbins, 1970).

The mixture has two scales, so that large and small effects are both found soon. A minimum effect of interest sets one.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from monitor.core.arrays import Array, Floats, ratio

SCALES = 250, 25_000
"""Sample sizes at which the mixture is as wide as the estimate's error."""
POWER = 0.8
_GROWTHS = np.geomspace(1, 1e12, 12_001)


@dataclass(frozen=True)
class ConfidenceSequence:
    """Of an estimated difference, on `n` cases."""

    variance: Floats
    n: Floats
    min_effect: float | None = None

    @property
    def _ratios(self) -> Floats:
        """The mixture's variance over the estimate's, with a row for each scale."""
        if self.min_effect:
            return ratio(self.min_effect**2, self.variance)[None]
        return np.array([self.n / scale for scale in SCALES])

    def log_evidence(self, difference: Floats) -> Floats:
        """Where nothing differs, the evidence ever reaches 1 / alpha with a probability of at most alpha."""
        r = self._ratios
        each = ratio(difference**2, 2 * self.variance) * r / (1 + r) - np.log1p(r) / 2
        best: Floats = each.max(axis=0) - np.log(len(r))
        return best

    def margin(self, alpha: float) -> Floats:
        """Half the interval's width."""
        r = self._ratios
        each = (1 + ratio(1, r)) * np.log(len(r) ** 2 * (1 + r) / alpha**2)
        margin: Floats = np.sqrt(self.variance * each.min(axis=0))
        return margin

    def detectable(self, alpha: float, power: float = POWER) -> Floats:
        """A true difference this large would lie outside the margin with that probability."""
        found: Floats = self.margin(alpha) + ndtri(power) * np.sqrt(self.variance)
        return found

    def growth(self, effect: float, alpha: float, power: float = POWER) -> float | None:
        """How many times this sample it takes to detect the effect. For one estimate."""
        later = ConfidenceSequence(self.variance / _GROWTHS, self.n * _GROWTHS, self.min_effect)
        enough = _GROWTHS[later.detectable(alpha, power) <= effect]
        return float(enough[0]) if len(enough) else None


def p_value(log_evidence: Floats) -> Floats:
    """The smallest seen so far is valid too. It is 1 where there is no evidence."""
    return np.exp(-np.fmax(log_evidence, 0))


def holm(p: Array) -> Floats:
    """Corrects the p-values along the first axis for being that many (Holm, 1979)."""
    order = np.argsort(p, axis=0, kind="stable")
    factors = np.arange(len(p), 0, -1).reshape(-1, *[1] * (p.ndim - 1))
    corrected = np.empty(p.shape)
    np.put_along_axis(corrected, order, np.maximum.accumulate(np.take_along_axis(p, order, 0) * factors), 0)
    return np.minimum(corrected, 1)
