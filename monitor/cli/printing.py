"""A progress bar on standard error, and warnings about the rows that are rejected.

Lines for people. Users' text in them stays text.
"""

import logging
import traceback
from collections import Counter
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from monitor.export.format import literal
from monitor.ingest.batch import Reject

COLUMNS_IN_A_FILE = 120

WARNINGS_PER_REASON = 5


def terminal() -> Console:
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else COLUMNS_IN_A_FILE
    return console


def say(*lines: str, stderr: bool = False, style: str = "") -> None:
    console = Console(stderr=stderr, highlight=False, soft_wrap=True)
    for line in lines:
        console.print(literal(line, style))


def warn(*lines: str) -> None:
    say(*lines, stderr=True, style="yellow")


def escape_log_record(record: logging.LogRecord) -> bool:
    """A log filter that spells out control characters and indents tracebacks, so no value can forge a log line."""
    record.msg, record.args = literal(record.getMessage()).plain, None
    if record.exc_info:
        lines = "".join(traceback.format_exception(*record.exc_info)).rstrip("\n").split("\n")
        record.exc_text = "\n".join(f"  {literal(line).plain}" for line in lines)
    return True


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
