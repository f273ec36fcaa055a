"""Guessing when labels come, and what their absence means."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from monitor.events.instants import DAY_OR_MONTH_FIRST, instant
from monitor.onboarding.draft import Draft
from monitor.onboarding.profile import Field
from monitor.onboarding.roles import Roles
from monitor.times import DAY, HOUR, format_duration

WAITS = (HOUR, 6 * HOUR, DAY, 3 * DAY, 7 * DAY, 14 * DAY, 30 * DAY, 60 * DAY, 90 * DAY, 180 * DAY, 365 * DAY)
WAIT_MARGIN = 1.5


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


def _times(roles: Roles, role: str, like: Field | None) -> dict[Any, int]:
    """By id, or else by row."""
    time, found = roles.found.get(role), {}
    pattern = date_pattern(time, like)
    for row, value in time.values.items() if time else ():
        with suppress(ValueError):
            if (moment := instant(value, pattern)) is not None:
                found[roles.key(row)] = moment
    return found


def guess_labels(draft: Draft, served: Roles, outcomes: Roles | None, task: str | None) -> None:
    like = served.found.get("ts")
    made, known = _times(served, "ts", like), _times(outcomes or served, "ts" if outcomes else "outcome_ts", like)
    if any(delays := [known[key] - made[key] for key in known.keys() & made.keys()]):
        longest = max(int(np.quantile(delays, 0.999, method="higher")), 0)
        wait = next((wait for wait in WAITS if wait >= WAIT_MARGIN * longest), WAITS[-1])
        seen = (
            f"the slowest took {longest / HOUR:.3g} hours"
            if longest < 2 * DAY
            else f"the slowest took {longest / DAY:.3g} days"
        )
        draft.guess("labels.wait", format_duration(wait), f"{seen}; a short sample hides slower ones")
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
        draft.ask(
            "labels.absent", "negative", "only positives seem to be reported, so no outcome by `wait` is a negative"
        )
