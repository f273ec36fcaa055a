"""Lines for people. Users' text in them stays text."""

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
