"""Notices that commits are missing from a SQLite state.

SQLite takes a lost or damaged write-ahead log for commits that never finished, and silently opens an earlier state. So
the number of the latest commit is kept twice: in the database, and in a small file beside it.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from monitor.core.times import MIN_TIME, iso
from monitor.store.sqlite import FILE_NAME, LAST_COMMIT_FILE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loss:
    commits: int
    after: int  # the time of the last commit that survived
    until: int  # and of the last that did not


@dataclass
class Commits:
    number: int = 0
    time: int = MIN_TIME
    losses: list[Loss] = field(default_factory=list)

    def compare_with_file(self, folder: Path) -> None:
        """The file is written after the commit, so a crash can leave it behind the database, but never ahead."""
        with suppress(FileNotFoundError, ValueError):
            number, time = map(int, (folder / LAST_COMMIT_FILE).read_bytes().split())
            if number > self.number:
                self.losses.append(Loss(number - self.number, self.time, time))
                self.number = number
                log.error(_describe(self.losses[-1]))

    def count(self, wall: int) -> None:
        self.number, self.time = self.number + 1, wall

    def write_file(self, folder: Path) -> None:
        """Overwrites in place, which needs no free space. The commit is durable, so an error here must not fail it."""
        path = folder / LAST_COMMIT_FILE
        with suppress(OSError), path.open("r+b" if path.exists() else "wb") as file:
            file.write(f"{self.number:20} {self.time:20}\n".encode())

    def notes(self) -> Iterator[str]:
        """The notes stay, since the totals may lack those events for good."""
        return map(_describe, self.losses)


def _describe(loss: Loss) -> str:
    since = "the first start" if loss.after == MIN_TIME else iso(loss.after)
    return (
        f"{loss.commits:,} commits are missing from the state, from {since} to {iso(loss.until)}: {FILE_NAME}-wal was "
        "lost or damaged, or the database was replaced by an older copy. Kafka's events are read again. Send the HTTP "
        "events of that time again, and repeat its silences and baseline resets."
    )
