"""Implements `report`, and the output of a report as text, JSON or a page, which `replay` shares."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from monitor.cli import printing
from monitor.cli.options import DEFAULT_URL, Brief, Full, Html, Json, OnlyModel, Token, Url
from monitor.core.errors import UserError
from monitor.export.terminal import overview
from monitor.export.terminal.context import Context, narrowed
from monitor.export.terminal.report import render
from monitor.report.schema import Report


@dataclass(frozen=True)
class Output:
    """The options that choose what is printed of a report."""

    as_json: bool
    full: bool
    brief: bool
    model: str | None

    def check(self, models: Collection[str]) -> None:
        """Raises UserError if `--model` cannot be followed."""
        if self.model is not None and self.as_json:
            raise UserError("--model applies only to text. --json always prints every model.")
        if self.model is not None and self.model not in models:
            raise UserError(f"--model: there is no model {self.model!r}. The models are {', '.join(models)}.")

    def print(self, document: Report, context: Context) -> None:
        if self.model is not None:
            document, context = narrowed(document, context, self.model)
        if self.as_json:
            printing.print_json(document)
        elif self.full:
            printing.show(render(document, context, self.brief))
        else:
            printing.show(overview.overview(document, context), max_width=overview.WIDTH)


def report(
    url: Url = DEFAULT_URL,
    model: OnlyModel = None,
    full: Full = False,
    brief: Brief = False,
    as_json: Json = False,
    html: Html = None,
    token: Token = None,
) -> None:
    """Print a running daemon's incidents, its experiments' verdicts and each model's main figures."""
    from monitor.api.client import DaemonClient  # Not at the top, since `replay` imports this module.

    if html:
        check_writable(html)
    client, output = DaemonClient(url, token), Output(as_json, full, brief, model)
    document = client.get("/v1/report")
    if not isinstance(document, dict) or "models" not in document:
        raise UserError(f"{client.address} did not answer with a report. Is --url right?")
    output.check(document["models"])
    if html:
        write_page(html, client.page("/report.html"))
    output.print(cast(Report, document), Context(url=None if client.address == DEFAULT_URL else client.address))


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
