"""Implements `replay`, which runs the pipeline over files and prints the report."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from monitor.cli import printing
from monitor.cli.options import LOCATIONS, Brief, Config, Full, Html, Json, OnlyModel, Outcomes
from monitor.cli.printing import ProgressDisplay
from monitor.cli.report import Output, check_writable, write_page
from monitor.config.load import load
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.engine.engine import Engine
from monitor.export.terminal.context import Context
from monitor.ingest.files.listing import Listing, list_files
from monitor.report.incidents import IncidentSummary
from monitor.report.schema import Report
from monitor.runtime.replay import run


def replay(
    config: Config,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help=f"Predictions: {LOCATIONS}.")],
    outcomes: Outcomes = None,
    model: OnlyModel = None,
    full: Full = False,
    brief: Brief = False,
    as_json: Json = False,
    html: Html = None,
    fail_on_alert: Annotated[
        bool,
        typer.Option(
            "--fail-on-alert", help="Exit with 1 if any alert fired, or else with 2 if a model could not be checked."
        ),
    ] = False,
) -> None:
    """Evaluate files of past events, and print the incidents that the daemon would have raised.

    The events' timestamps serve as the clock. No notification is sent, and the daemon's state is not touched.
    """
    settings, listing = load(config), list_files(files, outcomes or [])
    output = Output(as_json, full, brief, model)
    output.check(settings.models)
    printing.warn(*listing.notes)
    pages: list[str] = []
    unjudged: list[str] = []
    summaries: list[IncidentSummary] = []

    def draw(engine: Engine, report: Report) -> None:
        from monitor.export.page.contents import replay_contents
        from monitor.export.page.render import standalone_page

        pages.append(
            standalone_page(replay_contents(engine, report, files=[Path(name).name or name for name in listing.names]))
        )

    if html:
        check_writable(html, [config, *(Path(file.path) for file, _ in listing.files if not file.bucket)])
    report = replay_with_progress(settings, listing, draw if html else None, unjudged.append, summaries.append)
    if html:
        write_page(html, pages[0])
    output.print(report, Context(summaries[0], unjudged))
    if fail_on_alert and report["alerts"]:
        printing.warn(*unjudged)
        raise typer.Exit(1)
    if fail_on_alert and unjudged:
        raise UserError("\n".join(unjudged))


def replay_with_progress(
    settings: Settings,
    listing: Listing,
    finished: Callable[[Engine, Report], None] | None = None,
    unjudged: Callable[[str], None] = lambda reason: None,
    incidents: Callable[[IncidentSummary], None] = lambda summary: None,
) -> Report:
    """Replays with a progress bar, and with warnings about rejected rows. Raises UserError if no event is accepted."""
    with ProgressDisplay() as display:
        callbacks = run.ReplayCallbacks(
            display.progress, display.rejected, unjudged, finished, incidents, printing.warn
        )
        report = run.replay_listing(settings.models, listing, callbacks, settings.experiments)
    if not report["events"]["accepted"]:
        cause = "every row was rejected" if display.reasons else "the files hold no rows, or none that `where` wants"
        raise UserError(f"No event was accepted from {', '.join(listing.names)}: {cause}.")
    return report
