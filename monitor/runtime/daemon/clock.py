"""What the daemon says and does when the system's clock is at odds with its own, or with the stored ones.

Protects the state from a start under a system clock that is far ahead.

Such a start looks like the end of a long outage. So the daemon records the leap of its clock, and doubts it until an
event's own timestamp confirms it:

1. For up to 10 minutes the models' clocks stand still. Events without a timestamp end this pause at once.
2. For the rest of 24 hours, checks run on the new time, but no id and no bucket expires.

If the clock is set back meanwhile, the models are rewound, and nothing is lost.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from monitor.alerting.silences import Silence
from monitor.core.arrays import Ints
from monitor.core.times import (
    DAY,
    HOUR,
    JUMP_SETTLES,
    LONGEST_JUMP_FOLLOWED,
    MAX_TIME,
    MIN_JUMP,
    MIN_TIME,
    MINUTE,
    WALL,
    about,
    floor,
    format_duration,
    iso,
    now,
)
from monitor.ingest.batch import NO_TIME, Batch

MIN_LEAP = HOUR
PAUSE = 10 * MINUTE
DOUBT = DAY
AGREES_WITHIN = 5 * MINUTE
MAX_RECENT = 10

log = logging.getLogger(__name__)


@dataclass
class Leap:
    before: int  # the latest time that is known to have passed
    after: int  # what the system clock said
    paused: bool = True
    silences: list[Silence] = field(default_factory=list)  # those in force before it, which it may have ended


@dataclass
class Leaps:
    last_seen: int = MIN_TIME  # the wall clock, to the minute
    doubted: list[Leap] = field(default_factory=list)
    recent: list[tuple[int, int]] = field(default_factory=list)  # the times before and after the latest, doubted or not

    @property
    def confirmed_until(self) -> int:
        return self.doubted[0].before if self.doubted else MAX_TIME

    @property
    def paused_at(self) -> int:
        """The time at which the models' clocks stand, or FOREVER if they run."""
        return self.doubted[-1].before if self.doubted and self.doubted[-1].paused else MAX_TIME

    def disproved_by(self, wall: int) -> list[Leap]:
        """The leaps that a clock at `wall` takes back. A clock behind the confirmed time is itself the wrong one."""
        if wall + MIN_JUMP < self.confirmed_until:
            return []
        return [leap for leap in self.doubted if wall + MIN_JUMP < leap.after]

    def leapt_over(self, wall: int) -> bool:
        return any(before <= wall < after for before, after in self.recent)

    def rewind(self, wall: int) -> None:
        self.last_seen = min([wall, *(leap.before for leap in self.disproved_by(wall))])
        self.doubted = [leap for leap in self.doubted if leap.after <= wall + MIN_JUMP]
        self.recent = [(before, after) for before, after in self.recent if after <= wall + MIN_JUMP]

    def note_wall(self, wall: int, silences: list[Silence]) -> None:
        if self.last_seen != MIN_TIME and wall - self.last_seen > MIN_LEAP:
            self.doubted.append(Leap(self.last_seen, wall, silences=list(silences)))
            self.recent = [*self.recent, (self.last_seen, wall)][-MAX_RECENT:]
        self.last_seen = max(self.last_seen, floor(wall, MINUTE))
        self.doubted = [leap for leap in self.doubted if wall < leap.after + DOUBT]
        for leap in self.doubted:
            leap.paused &= wall < leap.after + PAUSE

    def note_events(self, batch: Batch, newest_stamp: int) -> None:
        """`newest_stamp` is the latest time of the batch's Kafka records, or NO_TIME."""
        if not self.doubted or not len(_column(batch, "ts")):
            return
        latest = int(_own_times(batch).max(initial=newest_stamp))
        self.doubted = [leap for leap in self.doubted if latest < leap.after - MIN_LEAP]
        for leap in self.doubted:
            leap.before = max(leap.before, latest)
            leap.paused &= latest != NO_TIME

    def notes(self) -> Iterator[str]:
        for leap in self.doubted[-1:]:
            effect = "nothing expires"
            if leap.paused:
                effect = f"nothing is checked before {iso(floor(leap.after + PAUSE, MINUTE))}, and {effect}"
            yield (
                f"The system clock is {about(leap.after - leap.before)} ahead of the state's last time, "
                f"{iso(leap.before)}. Until an event's own timestamp confirms that, {effect} before "
                f"{iso(floor(leap.after + DOUBT, MINUTE))}. If the system clock is wrong, set it right."
            )


def agrees_with(batch: Batch, wall: int) -> bool:
    """Whether most of the events that have a `ts` of their own have one close to `wall`."""
    own = _own_times(batch)
    return bool(2 * np.count_nonzero(np.abs(own - wall) <= AGREES_WITHIN) > len(own))


def _own_times(batch: Batch) -> Ints:
    """An event without a `ts` has its arrival there."""
    ts = _column(batch, "ts")
    own: Ints = ts[(ts != _column(batch, "arrival")) & (ts != NO_TIME)]
    return own


def _column(batch: Batch, name: str) -> Ints:
    tables = [table for _, events in batch.events for table in (events.predictions, events.facts) if table]
    return np.concatenate([np.empty(0, np.int64), *(table[name].to_numpy() for table in tables)])


class ClockWatch:
    def __init__(self, on_jump: Callable[[], object]) -> None:
        self._on_jump = on_jump
        self._jumps = WALL.jumps
        self._logged: list[str] = []

    def notes(self, stored: int) -> list[str]:
        """`stored` is the latest of the models' clocks. What is new is logged too."""
        if now() + MIN_JUMP < stored and WALL.offset > 0:
            # The daemon started under a clock that was behind, and this is its correction.
            WALL.follow()
        if self._jumps != WALL.jumps:
            self._jumps = WALL.jumps
            self._on_jump()
        notes = [_jumped(WALL.offset)] if WALL.offset else []
        if now() + MIN_JUMP < stored:
            notes.append(
                f"The state's clock is at {iso(stored)}, which is still to come, so nothing is checked until then. "
                "Events are taken. Set the system clock right. If it is right now, and this note stays although "
                "events come with a `ts`, restore a backup from before it was wrong, or start with an empty `state`."
            )
        if notes != self._logged:
            for note in notes:
                log.error(note)
            if not notes:
                log.info("The system clock and the daemon's agree again")
        self._logged = notes
        return notes


def _jumped(offset: int) -> str:
    followed = 0 < offset <= LONGEST_JUMP_FOLLOWED
    return (
        f"The system clock has jumped {about(abs(offset))} {'ahead' if offset > 0 else 'back'}, and the daemon keeps "
        "its own time. If the system clock is right now, restart the daemon"
        + (f", or it follows by itself after {format_duration(JUMP_SETTLES)}." if followed else ".")
    )
