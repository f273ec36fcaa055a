"""Guesses the time settings for `init`: the timestamps' format and zone, the windows, and how labels arrive."""

import re
from contextlib import suppress
from datetime import timedelta, timezone
from typing import Any

import numpy as np

from monitor.config.base import period
from monitor.config.sections import DEFAULT_WINDOWS
from monitor.core.times import DAY, HOUR, about, format_duration
from monitor.ingest.timestamps import DAY_OR_MONTH_FIRST, parse_timestamp
from monitor.onboarding.draft import Draft
from monitor.onboarding.profile import FieldProfile
from monitor.onboarding.roles import Roles
from monitor.runtime.replay.periods import chosen_periods

WAIT_CHOICES = (HOUR, 6 * HOUR, *(days * DAY for days in (1, 3, 7, 14, 30, 45, 60, 90, 120, 180, 365)))
WAIT_MARGIN = 1.25
"""`labels.wait` is the shortest choice that is at least this many times the slowest delay.

A delay of 6 days gives 14d.
"""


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


def _times(roles: Roles, role: str, hint: FieldProfile | None) -> dict[Any, int]:
    """Returns the timestamps in the field with that role, by id or else by row."""
    if not (time := roles.assigned.get(role)):
        return {}
    pattern, times = date_pattern(time, hint), {}
    for row, value in time.values.items():
        with suppress(ValueError):
            if (moment := parse_timestamp(value, pattern)) is not None:
                times[roles.key(row)] = moment
    return times


def guess_timing(draft: Draft, predictions: Roles, outcomes: Roles | None) -> None:
    """Writes `windows`, `baseline` and `labels.wait`, where the samples' timestamps allow a guess."""
    hint = predictions.assigned.get("ts")
    prediction_times, outcome_times = (
        _times(predictions, "ts", hint),
        _times(outcomes or predictions, "ts" if outcomes else "outcome_ts", hint),
    )
    if prediction_times:
        _guess_periods(draft, list(prediction_times.values()))
    if any(
        delays := [outcome_times[key] - prediction_times[key] for key in outcome_times.keys() & prediction_times.keys()]
    ):
        _guess_wait(draft, delays)


def _guess_periods(draft: Draft, times: list[int]) -> None:
    """Writes the periods that a replay would choose, if the traffic is too thin for the daemon's default windows."""
    span = int(np.ptp(np.quantile(times, [0.01, 0.99])))
    periods = chosen_periods(len(times), span)
    if period(periods.windows[-1]) > max(DEFAULT_WINDOWS.values()):
        rate = (
            f"for {len(times) * DAY / span:,.0f} predictions a day; remove this and `baseline` if the sample is thinned"
        )
        draft.guess("windows", list(periods.windows), rate)
        draft.guess("baseline", format_duration(periods.baseline), "no drop is looked for until it is learned")


def _guess_wait(draft: Draft, delays: list[int]) -> None:
    longest = max(int(np.quantile(delays, 0.999, method="higher")), 0)
    wait = next((wait for wait in WAIT_CHOICES if wait >= WAIT_MARGIN * longest), WAIT_CHOICES[-1])
    seen = f"the slowest took {about(longest)}; a short sample hides slower ones"
    draft.guess("labels.wait", format_duration(wait), seen)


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
    only_positives = task == "binary" and (not label or len(label.counts) == 1)
    if only_positives or (task == "ranking" and "item" in outcomes.assigned):
        why = "only positives seem to be reported, so no outcome by `wait` is a negative. Alerts lag by that long"
        draft.ask("labels.absent", "negative", why)
