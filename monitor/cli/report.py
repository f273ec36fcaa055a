"""Implements `report`, and the output of a report as text, JSON or a page, which `replay` shares."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from monitor.cli import printing
from monitor.cli.options import DEFAULT_URL, Brief, Html, Json, Token, Url
from monitor.core.errors import UserError
from monitor.export.terminal.report import render
from monitor.report.schema import Report


def report(
    url: Url = DEFAULT_URL, as_json: Json = False, brief: Brief = False, html: Html = None, token: Token = None
) -> None:
    """Print the report of a running daemon."""
    from monitor.api.client import DaemonClient  # Not at the top, since `replay` imports this module.

    if html:
        check_writable(html)
    client = DaemonClient(url, token)
    document = client.get("/v1/report")
    if not isinstance(document, dict) or "models" not in document:
        raise UserError(f"{client.address} did not answer with a report. Is --url right?")
    if html:
        write_page(html, client.page("/report.html"))
    print_report(document, as_json, brief)  # type: ignore[arg-type]


def print_report(document: Report, as_json: bool, brief: bool) -> None:
    if as_json:
        print(json.dumps(document, indent=2, allow_nan=False))
        return
    printing.terminal().print(render(document, brief))


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises UserError if the page could not be written to `path`, or would replace one of `inputs`.

    Call this before building the report, so that a bad path wastes no work. It leaves the path as it is.
    """
    with _writing(path):
        existed = path.exists()
        if existed and any(other.exists() and path.samefile(other) for other in inputs):
            raise UserError(f"--html {path} is one of the files to read. Choose another path.")
        path.open("a").close()
        if not existed:
            path.resolve().unlink()


def write_page(path: Path, page: str) -> None:
    with _writing(path):
        path.write_bytes(page.encode())
    printing.say(f"Wrote {path}.", stderr=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Give --html another path.") from None
