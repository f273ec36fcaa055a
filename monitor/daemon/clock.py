"""What the daemon says and does when the system's clock is at odds with its own, or with the stored ones."""

import logging
from collections.abc import Callable

from monitor.times import JUMP_SETTLES, LEAST_JUMP, LONGEST_JUMP_FOLLOWED, WALL, about, format_duration, iso, now

log = logging.getLogger(__name__)


class ClockWatch:
    def __init__(self, on_jump: Callable[[], object]) -> None:
        self._on_jump = on_jump
        self._jumps = WALL.jumps
        self._logged: list[str] = []

    def notes(self, stored: int) -> list[str]:
        """`stored` is the latest of the models' clocks. What is new is logged too."""
        if now() + LEAST_JUMP < stored and WALL.offset > 0:
            # The daemon started under a clock that was behind, and this is its correction.
            WALL.follow()
        if self._jumps != WALL.jumps:
            self._jumps = WALL.jumps
            self._on_jump()
        notes = [_jumped(WALL.offset)] if WALL.offset else []
        if now() + LEAST_JUMP < stored:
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
