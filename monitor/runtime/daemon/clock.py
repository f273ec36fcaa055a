"""Protects the state from a wrong system clock, and says in the report when the clocks disagree.

A *jump* is a step of the system clock while the daemon runs. `WallClock` ignores it, and `ClockNotes` reports it.

A *leap* is a gap of over an hour between the state's last time and the wall clock. A start under a clock that is far
ahead looks just like the end of a long outage. So the daemon doubts a leap until an event's own timestamp confirms it:

1. For up to 10 minutes the models' clocks stand still. Events without a timestamp end this pause at once.
2. For the rest of 24 hours, checks run on the new time, but no id and no bucket expires.

If the system clock is set back meanwhile, the models are rewound, and nothing is lost.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from monitor.alerting.routing import Silence
from monitor.core.arrays import Ints
from monitor.core.times import (
    DAY,
    HOUR,
    JUMP_SETTLES,
    MAX_JUMP_FOLLOWED,
    MAX_TIME,
    MIN_JUMP,
    MIN_TIME,
    MINUTE,
    WallClock,
    about,
    floor,
    format_duration,
    iso,
)
from monitor.ingest.batch import NO_TIME, Batch

log = logging.getLogger(__name__)

MIN_LEAP = HOUR
PAUSE_FOR = 10 * MINUTE
DOUBT_FOR = DAY
AGREES_WITHIN = 5 * MINUTE
"""An event's timestamp agrees with the wall clock if it is this close to it."""
MAX_RECENT_LEAPS = 10
MAX_AHEAD_OF_CLOCK = HOUR
"""An event whose timestamp is further in the future than this is rejected."""


def max_event_time(clock: WallClock, stored: int = MIN_TIME) -> int:
    """Returns the latest timestamp (inclusive) that an event may have. `stored` is the latest of the models' clocks.

    If the daemon's, the system's and the stored clock disagree, the latest of the three is used, because an event that
    is rejected by mistake is lost for good.
    """
    return max(clock.now() + max(clock.offset, 0), stored) + MAX_AHEAD_OF_CLOCK


@dataclass
class Leap:
    before: int  # the latest time that is known to have passed
    after: int  # what the wall clock said
    paused: bool = True
    silences: list[Silence] = field(default_factory=list)  # those in force before the leap, which it may have ended


@dataclass
class Leaps:
    """The leaps that are still in doubt, oldest first."""

    last_seen: int = MIN_TIME  # the wall clock, rounded down to the minute
    doubted: list[Leap] = field(default_factory=list)
    recent: list[tuple[int, int]] = field(default_factory=list)  # (before, after) of the latest leaps, doubted or not

    @property
    def confirmed_until(self) -> int:
        """The time beyond which nothing may expire, or MAX_TIME if no leap is in doubt."""
        return self.doubted[0].before if self.doubted else MAX_TIME

    @property
    def paused_at(self) -> int:
        """The time at which the models' clocks stand still, or MAX_TIME if they run."""
        return self.doubted[-1].before if self.doubted and self.doubted[-1].paused else MAX_TIME

    def disproved_by(self, wall: int) -> list[Leap]:
        """Returns the doubted leaps that ended after `wall`, which shows that the system clock has been set back.

        If `wall` is even before the confirmed time, then `wall` itself is wrong, and disproves no leap.
        """
        if wall + MIN_JUMP < self.confirmed_until:
            return []
        return [leap for leap in self.doubted if wall + MIN_JUMP < leap.after]

    def leapt_over(self, wall: int) -> bool:
        """Returns whether `wall` lies within a recent leap, so that the daemon has never run at that time."""
        return any(before <= wall < after for before, after in self.recent)

    def rewind(self, wall: int) -> None:
        """Forgets the leaps to times after `wall`."""
        self.last_seen = min([wall, *(leap.before for leap in self.disproved_by(wall))])
        self.doubted = [leap for leap in self.doubted if leap.after <= wall + MIN_JUMP]
        self.recent = [(before, after) for before, after in self.recent if after <= wall + MIN_JUMP]

    def observe_wall(self, wall: int, silences: list[Silence]) -> None:
        """Records a new leap, if there is one, and ends the pauses and doubts whose time is over."""
        if self.last_seen != MIN_TIME and wall - self.last_seen > MIN_LEAP:
            self.doubted.append(Leap(self.last_seen, wall, silences=list(silences)))
            self.recent = [*self.recent, (self.last_seen, wall)][-MAX_RECENT_LEAPS:]
        self.last_seen = max(self.last_seen, floor(wall, MINUTE))
        self.doubted = [leap for leap in self.doubted if wall < leap.after + DOUBT_FOR]
        for leap in self.doubted:
            leap.paused &= wall < leap.after + PAUSE_FOR

    def observe_events(self, batch: Batch, newest_record_time: int) -> None:
        """Confirms the doubted leaps as far as the batch's timestamps reach.

        `newest_record_time` is the latest timestamp that Kafka has on the batch's records, or NO_TIME if it has none.
        """
        if not self.doubted or not len(_column(batch, "ts")):
            return
        latest = int(_own_timestamps(batch).max(initial=newest_record_time))
        self.doubted = [leap for leap in self.doubted if latest < leap.after - MIN_LEAP]
        for leap in self.doubted:
            leap.before = max(leap.before, latest)
            leap.paused &= latest != NO_TIME

    def notes(self) -> Iterator[str]:
        """Yields a note on the latest leap that is in doubt."""
        for leap in self.doubted[-1:]:
            effect = "nothing expires"
            if leap.paused:
                effect = f"nothing is checked before {iso(floor(leap.after + PAUSE_FOR, MINUTE))}, and {effect}"
            yield (
                f"The system clock is {about(leap.after - leap.before)} ahead of the last stored time, "
                f"{iso(leap.before)}. Until an event's own timestamp confirms the system clock, {effect} before "
                f"{iso(floor(leap.after + DOUBT_FOR, MINUTE))}. If the system clock is wrong, correct it."
            )


def events_agree_with(batch: Batch, wall: int) -> bool:
    """Returns whether most of the events that have a timestamp of their own have one close to `wall`."""
    timestamps = _own_timestamps(batch)
    return bool(2 * np.count_nonzero(np.abs(timestamps - wall) <= AGREES_WITHIN) > len(timestamps))


def _own_timestamps(batch: Batch) -> Ints:
    """Returns the timestamps of the events that came with a `ts`. For the rest, `ts` is the arrival or NO_TIME."""
    ts = _column(batch, "ts")
    own: Ints = ts[(ts != _column(batch, "arrival")) & (ts != NO_TIME)]
    return own


def _column(batch: Batch, name: str) -> Ints:
    tables = [table for _, events in batch.events for table in (events.predictions, events.outcome_fields) if table]
    return np.concatenate([np.empty(0, np.int64), *(table[name].to_numpy() for table in tables)])


class ClockNotes:
    """Reports a jump of the system clock, and a state whose clock is in the future. Calls `on_jump` after each jump."""

    def __init__(self, clock: WallClock, on_jump: Callable[[], object]) -> None:
        self._clock = clock
        self._on_jump = on_jump
        self._jumps_seen = clock.jumps
        self._logged: list[str] = []

    def update(self, stored: int) -> list[str]:
        """Returns the notes for the report, and logs a change in them. `stored` is the latest of the models' clocks."""
        clock = self._clock
        if clock.now() + MIN_JUMP < stored and clock.offset > 0:
            # The daemon started under a system clock that was behind, and this jump is the correction.
            clock.follow_system()
        if self._jumps_seen != clock.jumps:
            self._jumps_seen = clock.jumps
            self._on_jump()
        notes = [_describe_jump(clock.offset)] if clock.offset else []
        if clock.now() + MIN_JUMP < stored:
            notes.append(
                f"The state's clock is at {iso(stored)}, which is in the future, so nothing is checked until then. "
                "Events are still accepted. If the system clock is wrong, correct it. If it is correct, and this "
                "note stays although new events have a `ts`, restore a backup from before the clock was wrong, or "
                "start with an empty `state`."
            )
        if notes != self._logged:
            for note in notes:
                log.error(note)
            if not notes:
                log.info("The system clock and the daemon's agree again")
        self._logged = notes
        return notes


def _describe_jump(offset: int) -> str:
    will_follow = 0 < offset <= MAX_JUMP_FOLLOWED
    return (
        f"The system clock has jumped {about(abs(offset))} {'ahead' if offset > 0 else 'back'}, and the daemon keeps "
        "its own time. If the system clock is right now, restart the daemon"
        + (f", or it adopts the new time after {format_duration(JUMP_SETTLES)}." if will_follow else ".")
    )
