"""Finds a forecast's quantiles for `init`: in columns such as `p10`, `q0.5` and `quantile_90`, or in a list or mapping.

A name is not enough, since `p1` and `p2` may be class probabilities, and `latency_p99` a feature. The values must also
rise with the level in most rows, and the model must not look like a classifier or a ranker.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from monitor.config.outputs import MAX_QUANTILES
from monitor.core.arrays import Floats
from monitor.onboarding.draft import Draft
from monitor.onboarding.outputs import find_label
from monitor.onboarding.profile import QUANTILE_KEY, FieldProfile, words_of
from monitor.onboarding.roles import USUAL_NAMES, USUAL_WORDS, Roles
from monitor.tasks.quantiles import LEVELS, MEDIAN, level_of, quantile_name

MIN_IN_ORDER = 0.8
"""Quantiles may cross. At least this share of the neighbouring pairs of values must be in order."""
NEAR_WIDTHS, NAMED_WIDTHS = 2, 20
"""How far a point forecast may lie from quantiles, in their own width. Those named as outputs may be p95 and p99."""
OUTPUT_WORDS = {*USUAL_WORDS["prediction"], "y", "yhat", "hat", "output", "outputs", "quantiles", "percentiles"}
"""Before a quantile's name, as in `forecast_p10`, these say that it is the model's own."""
PAST_WORDS = {"lag", "past", "last", "prev", "previous", "rolling", "hist", "historical", "history", "trailing"}
"""With one of these, as in `past_sales_p90`, a quantile is an input."""
USUAL_LEVELS = {2: [100, 900], 3: [100, 500, 900], 5: [50, 250, 500, 750, 950]}
"""What a list of each length is taken to hold. Any other list is taken to be evenly spaced."""
_MARKED = re.compile(r"(|.*[\W_])(?:p|q|pct|perc|percentiles?|quantiles?)[\W_]?(\d+(?:[._,]\d+)?)(?:th)?")
_BARE = re.compile(r"(|.*[^\d][\W_])(0[.,]\d+|\d+(?:\.\d+)?(?=%))%?")


@dataclass(frozen=True)
class Forecast:
    """Some fields that may be a forecast's quantiles."""

    levels: list[int]  # ascending
    values: Floats  # a row for each event, and a column for each level
    fields: dict[str, FieldProfile]  # by role: `quantiles`, or names such as `p10`
    is_named_output: bool = True
    has_known_levels: bool = True

    @property
    def is_in_order(self) -> bool:
        steps = np.diff(self.values, axis=1)
        return bool((steps > 0).any() and (steps >= 0).sum() >= MIN_IN_ORDER * np.isfinite(steps).sum())

    def surrounds(self, point: FieldProfile, widths: float = NEAR_WIDTHS) -> bool:
        """Whether a field mostly lies within some `widths` of the quantiles' middle, as their point forecast does."""
        if not point.is_numeric:
            return False
        low, high = self.values[:, 0], self.values[:, -1]
        is_near = np.abs(point.numbers_by_row - (low + high) / 2) <= widths * (high - low)
        return bool(2 * is_near.sum() > np.isfinite(point.numbers_by_row + low + high).sum())


def reserve_quantiles(predictions: Roles) -> Forecast | None:
    """Sets aside the likeliest quantiles, so that a field such as `forecast_p10` is not taken for the prediction."""
    fields = [column for column in predictions.unassigned if not {"features", *PAST_WORDS} & {*column.words}]
    found = [
        each
        for each in (*filter(None, map(_in_one_field, fields)), *_in_columns(fields))
        if 2 <= len(each.levels) <= MAX_QUANTILES and each.levels[-1] >= MEDIAN and each.is_in_order
    ]
    forecast = max(found, key=lambda each: each.is_named_output, default=None)
    predictions.reserved["quantiles"] = [*forecast.fields.values()] if forecast else []
    return forecast


def _levels(numbers: list[str]) -> list[int] | None:
    """Reads the numbers in some names as levels. They are shares if all are under 1, and otherwise percentages.

    >>> _levels(["0.1", "0_9"]), _levels(["2_5", "50"]), _levels(["025", "50", "975"])
    ([100, 900], [25, 500], [25, 500, 975])
    """
    values = [
        int(text) / 10 if text.isdecimal() and len(text) == 3 else float(re.sub("[_,]", ".", text)) for text in numbers
    ]
    levels = [*filter(None, (level_of(value if max(values) < 1 else value / 100) for value in values))]
    return levels if len(set(levels)) == len(numbers) else None


def _in_columns(fields: list[FieldProfile]) -> Iterator[Forecast]:
    """Yields each set of numeric columns whose names differ only in the level."""
    by_stem: dict[str, list[tuple[str, FieldProfile]]] = defaultdict(list)
    for column in fields:
        path = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column.path).lower()
        if (match := _MARKED.fullmatch(path) or _BARE.fullmatch(path)) and column.is_numeric:
            by_stem[match[1]].append((match[2], column))
    for stem, named in by_stem.items():
        if not (levels := _levels([number for number, _ in named])):
            continue
        columns = {level: column for level, (_, column) in zip(levels, named, strict=True)}
        for column in fields:
            if column.path.lower() == f"{stem}median" and column.is_numeric:
                columns.setdefault(MEDIAN, column)
        levels, words = sorted(columns), words_of(stem)
        values = np.column_stack([columns[level].numbers_by_row for level in levels])
        roles = {quantile_name(level): columns[level] for level in levels}
        yield Forecast(levels, values, roles, is_named_output=not words or bool(OUTPUT_WORDS & {*words}))


def _in_one_field(column: FieldProfile) -> Forecast | None:
    """Reads a mapping whose keys are levels, or a list that is named as quantiles."""
    if not column.is_structure:
        return None
    first = next(column.structures(), (0, None))[1]
    is_named = bool({"quantile", "quantiles", "percentiles"} & {*column.words})
    if isinstance(first, dict) and first and all(QUANTILE_KEY.fullmatch(str(key)) for key in first):
        levels = _levels([str(key).lstrip("pP") for key in first]) or []
        keys = [key for _, key in sorted(zip(levels, first, strict=False))]
        rows = {row: [*map(each.get, keys)] for row, each in column.structures() if isinstance(each, dict)}
    elif isinstance(first, list) and is_named:
        [(length, _)] = Counter(map(len, column.lists)).most_common(1)
        levels = USUAL_LEVELS.get(length) or [round(LEVELS * (at + 1) / (length + 1)) for at in range(length)]
        rows = {row: each for row, each in column.structures() if isinstance(each, list) and len(each) == length}
    else:
        return None
    if not 0 < len(levels) <= MAX_QUANTILES:
        return None
    by_level = ({row: each[at] for row, each in rows.items() if each[at] is not None} for at in range(len(levels)))
    values = np.column_stack([FieldProfile(column.path, column.size, each).numbers_by_row for each in by_level])
    return Forecast(sorted(levels), values, {"quantiles": column}, has_known_levels=isinstance(first, dict))


def draft_forecast(draft: Draft, forecast: Forecast | None, predictions: Roles, outcomes: Roles | None) -> list[float]:
    """Writes `task` and `quantiles`, assigns the outputs and the label, and returns the quantiles.

    If the model is no forecaster after all, it returns none, and frees their fields to be features.
    """
    predictions.reserved.pop("quantiles", None)
    if not (forecast and _is_the_output(forecast, predictions, outcomes)):
        return []
    assigned, quantiles = predictions.assigned, [level / LEVELS for level in forecast.levels]
    assigned |= forecast.fields
    paths = ", ".join(column.path for column in forecast.fields.values())
    draft.guess("task", "regression", "the output is a forecast with quantiles")
    if not forecast.has_known_levels:
        draft.ask("quantiles", quantiles, f"which quantiles does {paths} hold, and in which order?")
    elif not forecast.is_named_output:
        draft.ask("quantiles", quantiles, f"{paths} were taken for the forecast; or are they inputs?")
    else:
        draft.guess("quantiles", quantiles, f"from {paths}")
    if any(column.path.startswith("quantiles.") for column in forecast.fields.values()):
        predictions.ignored.append("quantiles")
    _assign_point(draft, forecast, predictions)

    has_point = "prediction" in assigned
    middle = forecast.values[:, len(quantiles) // 2].tolist()
    known = {row: value for row, value in enumerate(middle) if not np.isnan(value)}
    assigned.setdefault("prediction", FieldProfile("median", predictions.size, known))
    find_label(predictions, outcomes, is_amount=True)
    if not has_point:
        del assigned["prediction"]
    return quantiles


def _is_the_output(forecast: Forecast, predictions: Roles, outcomes: Roles | None) -> bool:
    assigned, label = predictions.assigned, (outcomes or predictions).assigned.get("label")
    score, point = assigned.get("score"), assigned.get("prediction")
    if {"probabilities", "items"} & assigned.keys() or "proba_" in predictions.alternatives:
        return False
    if label and not label.is_numeric:
        return False
    if score and (score.is_probability or score.name == "score") and not (label and len(label.counts) > 2):
        return False
    if point and point.name in USUAL_NAMES["prediction"]:
        is_class = len(point.counts) <= 2 < len(np.unique(forecast.values[:, -1]))
        return not is_class and forecast.surrounds(point, NAMED_WIDTHS if forecast.is_named_output else NEAR_WIDTHS)
    return forecast.is_named_output or not point or forecast.surrounds(point)


def _assign_point(draft: Draft, forecast: Forecast, predictions: Roles) -> None:
    """Keeps the role `prediction` only for a field that forecasts the same thing. Otherwise the median stands in."""
    assigned = predictions.assigned
    named = [*filter(None, [assigned.pop("prediction", None)]), *predictions.alternatives.pop("prediction", [])]
    assigned.pop("score", None)
    predictions.alternatives.pop("score", None)
    means = [column for column in predictions.unassigned if column.name in ("mean", "point", "expected")]
    exact = [column for column in named if column.name in USUAL_NAMES["prediction"]]
    predictions.assign("prediction", exact or [column for column in (*named, *means) if forecast.surrounds(column)])
    if "prediction" in assigned or MEDIAN in forecast.levels:
        return
    nearest = quantile_name(min(forecast.levels, key=lambda level: abs(level - MEDIAN)))
    if nearest in assigned:
        assigned["prediction"] = assigned[nearest]
        predictions.questions["prediction"] = (
            "there is no point forecast or median, so RMSE and MAE judge this quantile"
        )
    else:
        draft.ask_in_comment("a forecast needs a median or a point forecast. Name that as `prediction` under `fields`.")
