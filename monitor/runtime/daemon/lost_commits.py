"""Notices that commits are missing from a SQLite state.

If its write-ahead log is lost or damaged, SQLite treats the log's commits as unfinished, and silently drops them. So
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
class LostCommits:
    commits: int
    after: int  # the wall time of the last commit that survived
    until: int  # the wall time of the last commit that was lost

    def describe(self) -> str:
        since = "the first start" if self.after == MIN_TIME else iso(self.after)
        return (
            f"{self.commits:,} commits are missing from the state, from {since} to {iso(self.until)}: {FILE_NAME}-wal "
            "was lost or damaged, or the database was replaced by an older copy. Kafka's events are read again. Send "
            "the HTTP events of that time again, and repeat its silences and baseline resets."
        )


@dataclass
class CommitCounter:
    """The number of the latest commit, and the losses found so far. This is a stored document."""

    number: int = 0
    time: int = MIN_TIME  # by the wall clock
    losses: list[LostCommits] = field(default_factory=list)

    def count(self, wall: int) -> None:
        self.number, self.time = self.number + 1, wall

    def compare_with_file(self, folder: Path) -> None:
        """Records a loss if the file has a higher commit number than the database.

        The file is written after the commit, so a crash alone never makes its number the higher one.
        """
        with suppress(FileNotFoundError, ValueError):
            number, time = map(int, (folder / LAST_COMMIT_FILE).read_bytes().split())
            if number > self.number:
                self.losses.append(LostCommits(number - self.number, self.time, time))
                self.number = number
                log.error(self.losses[-1].describe())

    def write_file(self, folder: Path) -> None:
        """Overwrites the file in place, which needs no free space. The commit is durable, so an error is ignored."""
        path = folder / LAST_COMMIT_FILE
        with suppress(OSError), path.open("r+b" if path.exists() else "wb") as file:
            file.write(f"{self.number:20} {self.time:20}\n".encode())

    def notes(self) -> Iterator[str]:
        """Yields a note for each loss. These notes never go away, since the totals may lack those events for good."""
        return (loss.describe() for loss in self.losses)
