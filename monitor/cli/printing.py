"""Prints the commands' messages, warnings and progress.

Text from users' files and events is printed literally: it is never read as markup, and control characters are escaped.
"""

import json
import logging
import re
import traceback
from collections import Counter
from typing import TYPE_CHECKING, Self

from rich.console import Console, Group, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from monitor.export.format import literal

if TYPE_CHECKING:
    from monitor.ingest.batch import Reject

WIDTH_WHEN_REDIRECTED = 120
MAX_WARNINGS_PER_REASON = 5


def show(*parts: RenderableType, max_width: int | None = None) -> None:
    """Prints tables and wrapped text on standard output. Redirected output has no spaces at the ends of its lines."""
    console = Console(highlight=False)
    width = console.width if console.is_terminal else WIDTH_WHEN_REDIRECTED
    console.width = min(width, max_width or width)
    if console.is_terminal:
        console.print(Group(*parts), crop=False)
        return
    with console.capture() as captured:
        console.print(Group(*parts), crop=False)
    console.out(re.sub(" +$", "", captured.get(), flags=re.MULTILINE), end="")


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def say(*lines: str, stderr: bool = False, style: str = "") -> None:
    """Prints each line without wrapping it."""
    console = Console(stderr=stderr, highlight=False, soft_wrap=True)
    for line in lines:
        console.print(literal(line, style))


def warn(*lines: str) -> None:
    """Prints each line in yellow on standard error."""
    say(*lines, stderr=True, style="yellow")


def escape_log_record(record: logging.LogRecord) -> bool:
    """A log filter that escapes control characters and indents tracebacks, so no value can forge a log line."""
    record.msg, record.args = literal(record.getMessage()).plain, None
    if record.exc_info:
        lines = "".join(traceback.format_exception(*record.exc_info)).rstrip("\n").split("\n")
        record.exc_text = "\n".join(f"  {literal(line).plain}" for line in lines)
    return True


class ProgressDisplay:
    """Shows a progress bar on standard error, with a warning for the first few rejected rows of each reason.

    On exit, it prints the total for each reason that had more rejects than were shown.
    """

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
            if count > MAX_WARNINGS_PER_REASON:
                self._console.print(literal(f"{count:,} rows in all were rejected as {reason}.", "yellow"))

    def progress(self, stage: str, share: float) -> None:
        self._bar.update(self._task, description=stage, completed=share)

    def rejected(self, reject: "Reject") -> None:
        self.reasons[reject.reason] += 1
        if self.reasons[reject.reason] <= MAX_WARNINGS_PER_REASON:
            self._console.print(literal(f"{reject.origin}: rejected ({reject.reason}): {reject.detail}", "yellow"))
