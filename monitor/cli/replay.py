"""`replay`."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from monitor.cli import printing
from monitor.cli.options import Brief, Config, Html, Json, Outcomes
from monitor.cli.report import check_writable, show, write_page
from monitor.cli.watching import Watching
from monitor.config.load import load
from monitor.config.settings import Settings
from monitor.engine.engine import Engine
from monitor.errors import UserError
from monitor.outputs.page.contents import of_engine
from monitor.outputs.page.render import whole_page
from monitor.replay import run
from monitor.report.schema import Report


def replay(
    config: Config,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Predictions: JSON lines, CSV or Parquet.")],
    outcomes: Outcomes = None,
    as_json: Json = False,
    brief: Brief = False,
    html: Html = None,
    fail_on_alert: Annotated[bool, typer.Option("--fail-on-alert", help="Exit with 1 if any alert fired.")] = False,
) -> None:
    """Run the engine over files, on their own time. The daemon's state is left alone."""
    settings, inputs = load(config), [*files, *(outcomes or [])]
    pages: list[str] = []

    def draw(engine: Engine, report: Report) -> None:
        pages.append(whole_page(of_engine(engine, report, files=[path.name for path in inputs])))

    if html:
        check_writable(html, [config, *inputs])
    report = watched_replay(settings, files, outcomes or [], draw if html else None)
    if html:
        write_page(html, pages[0])
    show(report, as_json, brief)
    if fail_on_alert:
        printing.warn(*_unjudged(report))
    if fail_on_alert and report["alerts"]:
        raise typer.Exit(1)


def _unjudged(report: Report) -> Iterator[str]:
    """A gate that passes should say what it could not look at."""
    for name, model in report["models"].items():
        if not model["versions"] or "outcomes" not in model["baseline"]:
            continue
        if not model["clock"]:
            yield f"{name}: no alert could fire, since the predictions have no ts."
        elif not model["mature_until"]:
            yield f"{name}: no drop could fire, since no window is mature. Set `labels.mature_after`."
        elif model["baseline"]["outcomes"]["state"] == "learning":
            yield f"{name}: no drop could fire, since the baseline is not learned. Shorten `baseline`."


def watched_replay(
    settings: Settings,
    files: Sequence[Path],
    outcomes: Sequence[Path],
    finished: Callable[[Engine, Report], None] | None = None,
) -> Report:
    """With a progress bar, and warnings about the rows that are rejected."""
    with Watching() as watching:
        watcher = run.Watcher(watching.progress, watching.rejected, finished)
        report = run.replay(settings.models, files, outcomes, watcher, settings.experiments)
    if not report["events"]["accepted"]:
        cause = "every row was rejected" if watching.reasons else "the files hold no rows, or none that `where` wants"
        raise UserError(f"No event was accepted from {', '.join(map(str, [*files, *outcomes]))}: {cause}.")
    return report
