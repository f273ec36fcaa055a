"""A binary model's metrics at its `operating_points`, such as `recall_at_fpr_1pct` and `precision_at_top_2pct`.

They are read from the histogram of scores that AUC is read from, and add no cells. So they cover all stored events,
whenever they were configured. stats/operating_points.py has the formulas.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial

import numpy as np
from scipy.special import ndtri

from monitor.aggregates.units import UnitTable
from monitor.stats.design_effects import Gap, Proxy, Residuals
from monitor.stats.intervals import Estimate
from monitor.stats.linearization import from_scores
from monitor.stats.operating_points import OperatingPoint
from monitor.stats.scores import Scores
from monitor.tasks.caveats import GAP_SCORES, Needs
from monitor.tasks.classifier import ClassifierStats
from monitor.tasks.metric import Metric

FAMILIES = {
    "recall_at_fpr": "Recall at the threshold that gives this false-positive rate",
    "precision_at_top": "Precision if only this top share of the scores were predicted positive",
    "recall_at_top": "Recall if only this top share of the scores were predicted positive",
}
"""The Prometheus families with their help. A family's last word is the label that tells its metrics apart."""


def spelled(share: float) -> str:
    """Writes a share as the end of a metric's name: 0.02 is `2pct`, and 0.001 is `0_1pct`."""
    return f"{(Decimal(repr(share)) * 100).normalize():f}pct".replace(".", "_")


def point_metrics(
    false_positive_rates: Sequence[float], top_shares: Sequence[float], separation: Gap
) -> Iterator[Metric]:
    """Yields the metrics. `separation` is the proxy of AUC."""
    for rate in false_positive_rates:
        yield _recall("recall_at_fpr", partial(OperatingPoint, share=rate, of_negatives=True), rate, separation)
    for share in top_shares:
        at = partial(OperatingPoint, share=share, of_negatives=False)
        yield _precision(at, share, separation)
        yield _recall("recall_at_top", at, share, separation)


def _metric(family: str, share: float, estimate: Callable[[ClassifierStats], Estimate], separation: Gap) -> Metric:
    name, labels = f"{family}_{spelled(share)}", {family.rpartition("_")[2]: spelled(share)}
    proxy = Gap(separation.first, _Scaled(separation.second, _tail_factor(share)))
    return Metric(
        name, "higher", "share", FAMILIES[family], estimate, family, labels, binomial=True, proxy=proxy, reserved=False
    )


def _recall(family: str, at: Callable[[Scores], OperatingPoint], share: float, separation: Gap) -> Metric:
    def estimate(stats: ClassifierStats) -> Estimate:
        return at(stats.scores).recall(stats.caveats.unseen_squares(classes=2)[:, 0] if stats.caveats else 0)

    return replace(
        _metric(family, share, estimate, separation),
        error_bound=lambda stats: at(stats.scores).recall_error_bound(),
        linearization=from_scores(lambda scores: at(scores).recall_influences(), is_smooth=False),
    )


def _precision(at: Callable[[Scores], OperatingPoint], share: float, separation: Gap) -> Metric:
    """Unlike a recall, the precision needs no labels under the top share. It only needs to know how many lie there."""

    def above_gaps(stats: ClassifierStats) -> OperatingPoint:
        gaps = stats.histogram(GAP_SCORES)
        return replace(at(stats.scores), unlabelled=gaps.total(gaps["cases"]))

    return replace(
        _metric("precision_at_top", share, lambda stats: above_gaps(stats).precision(), separation),
        needs=Needs(top=share),
        error_bound=lambda stats: above_gaps(stats).precision_error_bound(),
        linearization=from_scores(lambda scores: at(scores).precision_influences(), is_smooth=False),
    )


def _tail_factor(share: float) -> float:
    """Returns how many times noisier a quantile of normal scores is than their median: 3 for the top 1%."""
    return float(2 * np.sqrt(share * (1 - share)) * np.exp(ndtri(share) ** 2 / 2))


@dataclass(frozen=True)
class _Scaled:
    """A multiple of a proxy. The negatives set the threshold, so their units count for more than they do in AUC."""

    proxy: Proxy
    factor: float

    def __call__(self, table: UnitTable) -> Residuals:
        plain = self.proxy(table)
        return replace(
            plain,
            variance=plain.variance * self.factor**2,
            scaled=plain.scaled * self.factor,
            jackknife=plain.jackknife * self.factor,
            jackknife_variance=plain.jackknife_variance * self.factor**2,
        )
