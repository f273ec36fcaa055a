"""A progress bar on standard error, and warnings about the rows that are rejected."""

from collections import Counter
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from monitor.events.batch import Reject
from monitor.outputs.cells import literal

WARNINGS_PER_REASON = 5


class Watching:
    def __init__(self) -> None:
        self.reasons: Counter[str] = Counter()
        self._console = console = Console(stderr=True, highlight=False, soft_wrap=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        self._bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self._bar.add_task("Reading", total=1)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()
        for reason, count in self.reasons.items():
            if count > WARNINGS_PER_REASON:
                self._console.print(literal(f"{count:,} rows in all were rejected as {reason}.", "yellow"))

    def progress(self, stage: str, share: float) -> None:
        self._bar.update(self._task, description=stage, completed=share)

    def rejected(self, reject: Reject) -> None:
        self.reasons[reject.reason] += 1
        if self.reasons[reject.reason] <= WARNINGS_PER_REASON:
            self._console.print(literal(f"{reject.origin}: rejected ({reject.reason}): {reject.detail}", "yellow"))
