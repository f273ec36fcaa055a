"""`report`, and printing a report."""

import json

from rich.console import Console

from monitor.cli.options import DEFAULT_URL, Brief, Json, Url
from monitor.errors import UserError
from monitor.outputs.text import render
from monitor.report.schema import Report
from monitor.web.client import Client

COLUMNS_IN_A_FILE = 120


def report(url: Url = DEFAULT_URL, as_json: Json = False, brief: Brief = False) -> None:
    """Print the report of a running daemon."""
    found = Client(url).get("/v1/report")
    if not isinstance(found, dict) or "models" not in found:
        raise UserError(f"{url} did not answer with a report. Is --url right?")
    show(found, as_json, brief)  # type: ignore[arg-type]


def show(found: Report, as_json: bool, brief: bool) -> None:
    if as_json:
        print(json.dumps(found, indent=2, allow_nan=False))
        return
    terminal().print(render(found, brief))


def terminal() -> Console:
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else COLUMNS_IN_A_FILE
    return console
