"""Guesses the time settings for `init`: the timestamps' format and zone, the windows, and how labels arrive."""

import re
from contextlib import suppress
from datetime import timedelta, timezone
from itertools import pairwise

import numpy as np

from monitor.config.sections import Labels
from monitor.core.times import DAY, HOUR, WEEK, about, format_duration
from monitor.ingest.timestamps import DAY_OR_MONTH_FIRST, parse_timestamp
from monitor.onboarding.draft import Draft
from monitor.onboarding.periods import guess_periods
from monitor.onboarding.profile import NEARLY_ALL, FieldProfile
from monitor.onboarding.roles import FEW_VALUES, Roles

WAIT_CHOICES = (HOUR, 6 * HOUR, *(days * DAY for days in (1, 3, 7, 14, 30, 45, 60, 90, 120, 180, 365)))
WAIT_MARGIN = 1.25
"""`labels.wait` is the shortest choice that is at least this many times the slowest delay.

A delay of 6 days gives 14d.
"""
CUT_OFF_SHARE = 0.8
"""If the slowest delay is this share of the longest that the sample could show, slower labels were probably cut off."""
CUT_OFF_WAIT_MARGIN = 2
"""The margin to use instead of WAIT_MARGIN if slower labels were cut off."""
MAX_ZONE_OFFSET = 14 * HOUR
MIN_CALENDAR_SPAN = 2 * WEEK
"""A shorter sample cannot tell a field that follows the calendar from one that repeats each week."""


def date_pattern(time: FieldProfile | None, hint: FieldProfile | None) -> str | None:
    """Returns a `strptime` pattern for dates such as 03/04/2026, or None for any other kind of time.

    The day is taken to come first, unless some date's second part is above 12. The dates in `hint`, which is the
    predictions' timestamp field, count as evidence too.
    """
    dates = [
        match
        for column in (time, hint)
        if column
        for text in column.counts
        if (match := DAY_OR_MONTH_FIRST.match(text))
    ]
    if not (time and dates and dates[0].string in time.counts):
        return None
    order = ["%m", "%d"] if any(int(match[3]) > 12 for match in dates) else ["%d", "%m"]
    first, rest = dates[0], dates[0].string[dates[0].end() :]
    hour = "%I" if re.search("[AP]M", rest) else "%H"
    rest = re.sub(r"\d+:\d+", f"{hour}:%M", re.sub(r"\d+:\d+:\d+", f"{hour}:%M:%S", rest))
    return first[2].join([*order, "%Y" if len(first[4]) == 4 else "%y"]) + re.sub("[AP]M", "%p", rest)


def lacks_zone(time: FieldProfile | None, pattern: str | None) -> bool:
    """Whether the field has a time of day without an offset, which would be another instant in another zone."""
    if not time:
        return False
    for value in time.values.values():
        with suppress(ValueError):
            if (moment := parse_timestamp(value, pattern)) is not None:
                return ":" in str(value) and moment != parse_timestamp(value, pattern, timezone(timedelta(hours=1)))
    return False


def times_by_row(roles: Roles, role: str = "ts", hint: FieldProfile | None = None) -> dict[int, int]:
    """Returns the timestamps in the field with that role. `hint` is as for `date_pattern`."""
    return parse_times(roles.assigned[role], hint) if role in roles.assigned else {}


def parse_times(time: FieldProfile, hint: FieldProfile | None) -> dict[int, int]:
    """Returns a field's timestamps by row. `hint` is as for `date_pattern`."""
    pattern, times = date_pattern(time, hint), {}
    for row, value in time.values.items():
        with suppress(ValueError):
            if (moment := parse_timestamp(value, pattern)) is not None:
                times[row] = moment
    return times


def follows_calendar(column: FieldProfile, times: dict[int, int]) -> bool:
    """Whether a field moves on with time and never returns to a value, as the month or the day of the year does.

    Each new value of such a field would look like a broken feature. `times` has the rows' timestamps.
    """
    if not 1 < len(column.counts) <= len(column.values) / 5:
        return False
    rows = sorted(column.values.keys() & times.keys(), key=times.__getitem__)
    if not rows or times[rows[-1]] - times[rows[0]] < MIN_CALENDAR_SPAN:
        return False
    if sum(column.texts[a] != column.texts[b] for a, b in pairwise(rows)) != len(column.counts) - 1:
        return False
    # A daily price may never repeat either. A count of days only rises, apart from the turn of the year.
    if column.is_numeric and (len(column.counts) > FEW_VALUES or not column.is_whole):
        return int(np.count_nonzero(np.diff(column.numbers_by_row[rows]) < 0)) <= 1
    return True


def guess_timing(
    draft: Draft, predictions: Roles, outcomes: Roles | None, times: dict[int, int], task: str | None
) -> None:
    """Writes `windows`, `baseline` and `labels.wait`, where the predictions' `times` by row allow a guess."""
    predicted = {predictions.key(row): time for row, time in times.items()}
    roles, role = (outcomes, "ts") if outcomes else (predictions, "outcome_ts")
    known = {roles.key(row): time for row, time in times_by_row(roles, role, predictions.assigned.get("ts")).items()}
    guess_periods(draft, predicted.values(), _rare_share(predictions, outcomes) if task == "binary" else None)
    columns = predictions.assigned.get("ts"), roles.assigned.get(role)
    zoneless = [lacks_zone(column, date_pattern(column, columns[0])) for column in columns]
    _guess_wait(draft, predicted, known, has_one_zone=zoneless[0] == zoneless[1])


def _rare_share(predictions: Roles, outcomes: Roles | None) -> float | None:
    """Returns the share of a binary model's rarer class, or None if the sample does not show it."""
    label = (outcomes or predictions).assigned.get("label")
    if label and len(label.counts) > 1:
        return 1 - max(label.counts.values()) / len(label.values)
    if not (outcomes and "id" in outcomes.assigned and "id" in predictions.assigned):
        return None
    # Only the positives are reported.
    predicted, positive = ({*map(roles.key, roles.assigned["id"].values)} for roles in (predictions, outcomes))
    return len(predicted & positive) / len(predicted) or None


def _guess_wait(draft: Draft, predicted: dict[object, int], known: dict[object, int], has_one_zone: bool) -> None:
    """Writes `labels.wait` from the times of the predictions and of the outcomes, both by id.

    If the oldest predictions were still getting labels when the sample ended, the user has to settle the wait. The
    draft is then at least the default, so that a sample of ten minutes does not make a day's delay late.
    Without `has_one_zone`, only one side's times have a zone, so the delays change once the user names the other's.
    """
    delays = [known[key] - predicted[key] for key in known.keys() & predicted.keys()]
    if not any(delays):
        return
    longest = max(int(np.quantile(delays, 0.999, method="higher")), 0)
    oldest_until = int(np.quantile(list(predicted.values()), 0.1, method="lower"))
    labelled = np.mean([key in known for key, time in predicted.items() if time <= oldest_until])
    if labelled < NEARLY_ALL and longest >= CUT_OFF_SHARE * (max(known.values()) - oldest_until):
        seen = f"labels were still coming after {about(longest)}, when {labelled:.0%} of the oldest predictions had one"
        advice = "Labels that take longer than `wait` are left out, and alerts may lag by `wait`"
        draft.ask("labels.wait", wait_for(max(CUT_OFF_WAIT_MARGIN * longest, Labels().wait)), f"{seen}. {advice}")
    elif not has_one_zone:
        seen = f"the slowest label took {about(longest)} in UTC, or up to {about(MAX_ZONE_OFFSET)} more in another zone"
        draft.guess("labels.wait", wait_for(WAIT_MARGIN * (longest + MAX_ZONE_OFFSET)), seen)
    else:
        seen = f"the slowest label took {about(longest)}; a short sample may miss slower labels"
        draft.guess("labels.wait", wait_for(WAIT_MARGIN * longest), seen)


def wait_for(delay: float) -> str:
    """Returns the shortest of the usual waits that covers a delay."""
    return format_duration(next((wait for wait in WAIT_CHOICES if wait >= delay), WAIT_CHOICES[-1]))


def has_only_positives(outcomes: Roles | None, task: str | None) -> bool:
    """Whether a binary model's outcomes have no label, or always the same one."""
    label = outcomes.assigned.get("label") if outcomes else None
    return task == "binary" and outcomes is not None and (not label or len(label.counts) == 1)


def guess_labels(draft: Draft, predictions: Roles, outcomes: Roles | None, task: str | None) -> None:
    """Writes what the user must settle about labels: none were found, or only positives seem to be reported."""
    if not outcomes:
        if task and not {"label", "relevance"} & predictions.assigned.keys():
            draft.comment(
                "The sample has no labels. Give `init` their file with --outcomes, or name the column under `fields`."
            )
        return
    label = outcomes.assigned.get("label")
    if task not in (None, "binary") and not {"label", "relevance", "item"} & outcomes.assigned.keys():
        draft.ask_in_comment("no field of the outcomes looks like the label. Name it under `outcomes.fields`.")
    if task == "binary" and not label:
        draft.ask("outcomes.label", 1, "the outcomes have no label, so each was taken as a positive")
    if has_only_positives(outcomes, task) or (task == "ranking" and "item" in outcomes.assigned):
        why = (
            "only positives seem to be reported, so a prediction with no outcome after `wait` counts as negative. "
            "Alerts lag by `wait`"
        )
        draft.ask("labels.absent", "negative", why)
