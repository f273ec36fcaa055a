"""One group's curves, thresholds and histograms."""

from dataclasses import replace
from typing import cast

import numpy as np

from monitor.aggregates.bins import LARGEST
from monitor.config.model import ModelSettings
from monitor.core.arrays import Floats
from monitor.report.schema import Bin, CalibrationBin, Details, ThresholdRow
from monitor.report.serialize import figures, plain, whole
from monitor.stats import curves
from monitor.stats.curves import Sweep
from monitor.stats.intervals import proportion
from monitor.stats.scores import CALIBRATION_BINS, Scores
from monitor.tasks.metric import GroupedStats

COUNTS = ("tp", "fp", "fn", "tn")
RATES = ("accuracy", "precision", "recall", "specificity", "false_positive_rate", "f1")
TABLE_RATES = ("accuracy", "precision", "recall", "specificity", "f1")
"""Those that the threshold table shows."""


def details(sample: GroupedStats, group: int, settings: ModelSettings) -> Details:
    if scores := sample.score_histogram(group):
        return _of_scores(scores, settings)
    if histograms := sample.error_histograms(group):
        return {"histograms": {name: _bins(histogram) for name, histogram in histograms.items()}}
    return {}


def _of_scores(scores: Scores, settings: ModelSettings) -> Details:
    scale = settings.scale

    def in_scores(sweep: Sweep) -> Sweep:
        return replace(sweep, threshold=np.clip(scale.from_unit(sweep.threshold), -LARGEST, LARGEST))

    def bins(counts: Floats) -> list[Bin]:
        found = curves.score_histogram(scores.histogram.cell, counts)
        return _bins(replace(found, edges=scale.from_unit(found.edges)))

    every = in_scores(curves.every_threshold(scores.histogram))
    steps = curves.ROUND_THRESHOLDS if scale.is_bounded else curves.ROUND_THRESHOLDS[1:-1]
    by_class = {"score_of_negatives": scores.negatives, "score_of_positives": scores.positives}
    best = {}
    if scores.all_positives[0] and scores.all_negatives[0]:
        best["f1"] = _best(every, every.f1)
        if settings.beta is not None:
            best["f_beta"] = _best(every, every.f_beta(settings.beta))
        if costs := settings.costs:
            best["cost"] = _best(every, every.cost(costs.false_positive, costs.false_negative), sign=-1)
    return {
        "thresholds": _rows(in_scores(curves.sweep(scores.histogram, steps))),
        "best_thresholds": best,
        "curve": _rows(curves.thinned(every)),
        "calibration": _calibration(scores) if scale.is_probability else [],
        "histograms": {name: bins(counts) for name, counts in by_class.items()},
    }


def _rows(sweep: Sweep) -> list[ThresholdRow]:
    columns = [*(whole(getattr(sweep, name)) for name in COUNTS), *(plain(getattr(sweep, name)) for name in RATES)]
    rows = zip(sweep.threshold.tolist(), *columns, strict=True)
    return [cast(ThresholdRow, dict(zip(("threshold", *COUNTS, *RATES), row, strict=True))) for row in rows]


def _best(every: Sweep, objective: Floats, sign: int = 1) -> ThresholdRow:
    """Among equals, the highest threshold."""
    at = np.argmax(sign * objective, keepdims=True)
    (row,) = _rows(every.at(at))
    row["value"] = objective[at].item()
    return row


def _calibration(scores: Scores) -> list[CalibrationBin]:
    tenths = scores.deciles
    rates = figures(proportion(tenths["positives"], tenths.count))
    return [
        {"start": at / CALIBRATION_BINS, "end": (at + 1) / CALIBRATION_BINS, "mean_score": mean, "positive_rate": rate}
        for at, mean, rate in zip(tenths.cell.tolist(), tenths.mean("score").tolist(), rates, strict=True)
    ]


def _bins(histogram: curves.Histogram) -> list[Bin]:
    edges = plain(histogram.edges)
    return [{"start": edges[at], "end": edges[at + 1], "count": n} for at, n in enumerate(whole(histogram.counts))]
