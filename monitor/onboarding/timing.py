"""Guessing from the events' times: how they are written, which periods suit them, and when labels come."""

import re
from contextlib import suppress
from datetime import timedelta, timezone
from typing import Any

import numpy as np

from monitor.config.base import period
from monitor.config.sections import DEFAULT_WINDOWS
from monitor.core.times import DAY, HOUR, about, format_duration
from monitor.ingest.timestamps import DAY_OR_MONTH_FIRST, instant
from monitor.onboarding.draft import Draft
from monitor.onboarding.profile import Field
from monitor.onboarding.roles import Roles
from monitor.runtime.replay.periods import chosen_periods

WAITS = (HOUR, 6 * HOUR, *(days * DAY for days in (1, 3, 7, 14, 30, 45, 60, 90, 120, 180, 365)))
WAIT_MARGIN = 1.25


def date_pattern(time: Field | None, like: Field | None) -> str | None:
    """For dates that may have their day or their month first. Those of another field may help to tell."""
    dates = [
        found for each in (time, like) if each for text in each.counts if (found := DAY_OR_MONTH_FIRST.match(text))
    ]
    if not (time and dates and dates[0].string in time.counts):
        return None
    order = ["%m", "%d"] if any(int(found[3]) > 12 for found in dates) else ["%d", "%m"]
    first, rest = dates[0], dates[0].string[dates[0].end() :]
    hour = "%I" if re.search("[AP]M", rest) else "%H"
    rest = re.sub(r"\d+:\d+", f"{hour}:%M", re.sub(r"\d+:\d+:\d+", f"{hour}:%M:%S", rest))
    return first[2].join([*order, "%Y" if len(first[4]) == 4 else "%y"]) + re.sub("[AP]M", "%p", rest)


def lacks_zone(time: Field | None, pattern: str | None) -> bool:
    """A time of day that means another instant in another zone."""
    for value in time.values.values() if time else ():
        with suppress(ValueError):
            if (moment := instant(value, pattern)) is not None:
                return ":" in str(value) and moment != instant(value, pattern, timezone(timedelta(hours=1)))
    return False


def _times(roles: Roles, role: str, like: Field | None) -> dict[Any, int]:
    """By id, or else by row."""
    time, found = roles.found.get(role), {}
    pattern = date_pattern(time, like)
    for row, value in time.values.items() if time else ():
        with suppress(ValueError):
            if (moment := instant(value, pattern)) is not None:
                found[roles.key(row)] = moment
    return found


def guess_timing(draft: Draft, served: Roles, outcomes: Roles | None) -> None:
    like = served.found.get("ts")
    made, known = _times(served, "ts", like), _times(outcomes or served, "ts" if outcomes else "outcome_ts", like)
    if made:
        _guess_periods(draft, list(made.values()))
    if any(delays := [known[key] - made[key] for key in known.keys() & made.keys()]):
        _guess_wait(draft, delays)


def _guess_periods(draft: Draft, times: list[int]) -> None:
    """As a replay chooses them, where the traffic is too thin for a daemon's default windows."""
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
    wait = next((wait for wait in WAITS if wait >= WAIT_MARGIN * longest), WAITS[-1])
    seen = f"the slowest took {about(longest)}; a short sample hides slower ones"
    draft.guess("labels.wait", format_duration(wait), seen)


def guess_labels(draft: Draft, served: Roles, outcomes: Roles | None, task: str | None) -> None:
    if not outcomes:
        if task and not {"label", "relevance"} & served.found.keys():
            draft.remark(
                "The sample has no labels. Give `init` their file with --outcomes, or name the column under `fields`."
            )
        return
    label = outcomes.found.get("label")
    if task not in (None, "binary") and not {"label", "relevance", "item"} & outcomes.found.keys():
        draft.remark("CHECK: no field of the outcomes looks like the label. Name it under `outcomes.fields`.")
    if task == "binary" and not label:
        draft.ask("outcomes.label", 1, "the outcomes have no label, so each was taken as a positive")
    only_positives = task == "binary" and (not label or len(label.counts) == 1)
    if only_positives or (task == "ranking" and "item" in outcomes.found):
        why = "only positives seem to be reported, so no outcome by `wait` is a negative. Alerts lag by that long"
        draft.ask("labels.absent", "negative", why)
