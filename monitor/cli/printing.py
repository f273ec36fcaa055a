"""Lines for people. Users' text in them stays text."""

import logging
import traceback

from rich.console import Console

from monitor.outputs.cells import literal

COLUMNS_IN_A_FILE = 120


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
