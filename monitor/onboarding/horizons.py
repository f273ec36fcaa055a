"""Finds a forecast's horizon for `init`, and drafts a join by unit where several horizons share one actual.

For example, a store's sales of 9 March are forecast on each of the seven days before, and reported once. The unit is
then the store together with the *target time*, 9 March. A forecast's own timestamp is when it was made.
"""

from collections import defaultdict

import numpy as np

from monitor.core.times import DAY, about
from monitor.onboarding.draft import Draft
from monitor.onboarding.periods import guess_periods
from monitor.onboarding.profile import NEARLY_ALL, FieldProfile
from monitor.onboarding.roles import EVENT_WORDS, USUAL_WORDS, Roles
from monitor.onboarding.timing import WAIT_MARGIN, parse_times, times_by_row, wait_for

MAX_HORIZONS = 400
HORIZON_WORDS = {"horizon", "ahead"}
HORIZON_NAMES = ("h", "step", "forecast_step", "lead", "lead_time", "lead_days", "lead_hours")
"""Ordinary features have these names too, so they count only if each value is about as common as the others."""
ISSUE_WORDS = {*EVENT_WORDS, "ts", "timestamp", "origin", "issue", "issued", "created", "made", "cutoff"}
"""A time with one of these words is when the forecast was made."""
MIN_HORIZONS_PER_ACTUAL = 1.2

_Pair = tuple[FieldProfile, FieldProfile]
"""A field of the predictions, and the field of the outcomes that has the same values."""


def reserve_horizon(predictions: Roles) -> None:
    """Sets aside the field that says how far ahead a forecast looks."""

    def is_horizon(column: FieldProfile) -> bool:
        is_named = bool(HORIZON_WORDS & {*column.words})
        if not (is_named or column.name in HORIZON_NAMES) or column.is_structure or column.is_time:
            return False
        counts = column.counts.values()
        is_even = max(counts) <= 2 * min(counts) and min(counts) > 1
        return (
            1 < len(counts) <= MAX_HORIZONS
            and (is_named or is_even)
            and (column.is_whole or not column.is_numeric or is_even)
        )

    predictions.reserved["horizon"] = [*filter(is_horizon, predictions.unassigned)][:1]


def join_shared_actuals(predictions: Roles, outcomes: Roles) -> None:
    """Assigns both samples' unit and timestamp, if each outcome is the actual of forecasts with several horizons."""
    if not predictions.reserved["horizon"]:
        return
    [horizon] = predictions.reserved["horizon"]
    own_times, other_times = (_times_in_order(roles) for roles in (predictions, outcomes))
    if not (own_times and other_times) or any(column.name == horizon.name for column in outcomes.fields):
        return
    pairs = _needed([*_target_time(own_times, other_times), *_shared_fields(predictions, outcomes)])
    own, other = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    amounts = [
        each for each in outcomes.unassigned if each.is_numeric and not (each in other or each.is_time or each.is_id)
    ]
    if not (pairs and _identifies(other) and any(len(column.counts) > 2 for column in amounts)):
        return
    horizons = defaultdict(set)
    for row, key in enumerate(_keys(own)):
        horizons[key].add(horizon.texts.get(row))
    if not horizons.keys() & {*_keys(other)} or np.mean([*map(len, horizons.values())]) < MIN_HORIZONS_PER_ACTUAL:
        return
    predictions.assigned["ts"], outcomes.assigned["ts"] = own_times[0], other_times[-1]
    if own_times[0] in own:
        predictions.questions["ts"] = "taken as the time that is forecast, and not as when the forecast was made"
    predictions.reserved["unit"] = [column for column in own if column.is_time or column.is_id or len(own) == 1]
    outcomes.reserved["unit"] = other
    predictions.parts["unit"], outcomes.parts["unit"] = own, other
    predictions.joins_on = outcomes.joins_on = "unit"


def _times_in_order(roles: Roles) -> list[FieldProfile]:
    """Returns the fields that hold times, the one with the earliest times first."""
    times = {column: parse_times(column, None) for column in roles.unassigned if column.is_time}
    return sorted(filter(times.get, times), key=lambda column: float(np.mean([*times[column].values()], dtype=float)))


def _overlap(own: FieldProfile, other: FieldProfile) -> float:
    return len(own.counts.keys() & other.counts.keys()) / min(len(own.counts), len(other.counts))


def _target_time(own_times: list[FieldProfile], other_times: list[FieldProfile]) -> list[_Pair]:
    """Pairs the predictions' latest time with the outcomes' time that has its name, or else its values."""
    target = own_times[-1]
    if len(own_times) == 1 and ISSUE_WORDS & {*target.words}:
        return []
    sharing = [column for column in other_times if _overlap(target, column)]
    return [(target, column) for column in sorted(sharing, key=lambda column: column.name != target.name)[:1]]


def _shared_fields(predictions: Roles, outcomes: Roles) -> list[_Pair]:
    """Pairs the fields that may name what is forecast, such as the store. Those with the fewest values come first."""

    def candidates(roles: Roles) -> list[FieldProfile]:
        return [
            column
            for column in roles.unassigned
            if not (column.is_structure or column.is_time or USUAL_WORDS["label"] & {*column.words})
            and (column.is_whole or not column.is_numeric)
            and column.name not in ("model", "version")
        ]

    pairs, repeating = [], [column for column in candidates(predictions) if not column.is_unique]
    for other in candidates(outcomes):
        alike = [
            own for own in repeating if (own.name == other.name or not own.is_numeric) and _overlap(own, other) > 0.5
        ]
        pairs += [(own, other) for own in sorted(alike, key=lambda own: own.name != other.name)[:1]]
    return sorted(pairs, key=lambda pair: len(pair[1].counts))


def _needed(pairs: list[_Pair]) -> list[_Pair]:
    """Drops the pairs that are not needed to identify an actual. A constant stays, since later data may vary."""
    for pair in [*pairs]:
        rest = [each for each in pairs if each is not pair]
        if rest and len(pair[1].counts) > 1 and _identifies([other for _, other in rest]):
            pairs = rest
    return sorted(pairs, key=lambda pair: pair[0].is_time)


def _keys(columns: list[FieldProfile]) -> list[tuple[str | None, ...]]:
    return [tuple(column.texts.get(row) for column in columns) for row in range(columns[0].size)]


def _identifies(columns: list[FieldProfile]) -> bool:
    return len(set(_keys(columns))) >= NEARLY_ALL * columns[0].size


def draft_shared_actuals(draft: Draft, predictions: Roles, outcomes: Roles) -> None:
    """Writes the periods and the `labels` of the join that `join_shared_actuals` found."""
    made_at, known_at = times_by_row(predictions), times_by_row(outcomes, hint=predictions.assigned["ts"])
    known = {outcomes.key(row): time for row, time in known_at.items()}
    delays = [known[key] - time for row, time in made_at.items() if (key := predictions.key(row)) in known]
    longest = max([0, *delays])
    guess_periods(draft, made_at.values(), None)
    draft.guess("labels.join_on", "unit", "forecasts of several horizons share one actual")
    draft.guess("labels.applies_to", "all", "one actual labels the forecasts of every horizon")
    seen = f"an actual came up to {about(longest)} after its first forecast; `wait` must cover the longest horizon"
    draft.guess("labels.wait", wait_for(WAIT_MARGIN * longest or DAY), seen)
