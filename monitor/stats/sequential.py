"""Sequential tests for experiments: p-values and intervals that stay valid however often they are read.

The method is a normal-mixture confidence sequence (Robbins, 1970). By default the mixture has two scales, so that both
large and small effects are found soon. If the user gives a minimum effect of interest, that effect is the only scale.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from monitor.core.arrays import Array, Floats, ratio

SCALES = 250, 25_000
"""The default scales, each given as the sample size at which the mixture is as wide as the standard error."""
POWER = 0.8
_GROWTHS = np.geomspace(1, 1e12, 12_001)
"""The factors of sample growth that `growth` tries."""


@dataclass(frozen=True)
class ConfidenceSequence:
    """The sequential test of a difference between two arms, estimated from `n` rows with this variance."""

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
        """Returns the logarithm of the likelihood ratio against "no difference".

        If the arms are equal, the chance that the ratio ever reaches 1 / alpha is at most alpha.
        """
        r = self._ratios
        by_scale = ratio(difference**2, 2 * self.variance) * r / (1 + r) - np.log1p(r) / 2
        best: Floats = by_scale.max(axis=0) - np.log(len(r))
        return best

    def margin(self, alpha: float) -> Floats:
        """Returns half the width of the confidence interval."""
        r = self._ratios
        by_scale = (1 + ratio(1, r)) * np.log(len(r) ** 2 * (1 + r) / alpha**2)
        margin: Floats = np.sqrt(self.variance * by_scale.min(axis=0))
        return margin

    def detectable(self, alpha: float, power: float = POWER) -> Floats:
        """Returns the smallest true difference that the test would find now with probability `power`."""
        effect: Floats = self.margin(alpha) + ndtri(power) * np.sqrt(self.variance)
        return effect

    def growth(self, effect: float, alpha: float, power: float = POWER) -> float | None:
        """Returns the factor by which the sample must grow to detect `effect`, or None if no growth is enough.

        `variance` and `n` must each have one entry.
        """
        later = ConfidenceSequence(self.variance / _GROWTHS, self.n * _GROWTHS, self.min_effect)
        enough = _GROWTHS[later.detectable(alpha, power) <= effect]
        return float(enough[0]) if len(enough) else None


def p_value(log_evidence: Floats) -> Floats:
    """Returns the always-valid p-value, or 1 without evidence. The smallest p-value seen so far is valid too."""
    return np.exp(-np.fmax(log_evidence, 0))


def holm(p: Array) -> Floats:
    """Corrects the p-values along the first axis for multiple testing (Holm, 1979)."""
    order = np.argsort(p, axis=0, kind="stable")
    factors = np.arange(len(p), 0, -1).reshape(-1, *[1] * (p.ndim - 1))
    corrected = np.empty(p.shape)
    np.put_along_axis(corrected, order, np.maximum.accumulate(np.take_along_axis(p, order, 0) * factors), 0)
    return np.minimum(corrected, 1)
