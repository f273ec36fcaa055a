"""Implements `replay`, which runs the pipeline over files and prints the report."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from monitor.cli import printing
from monitor.cli.options import LOCATIONS, Brief, Config, Html, Json, Outcomes
from monitor.cli.printing import ProgressDisplay
from monitor.cli.report import check_writable, print_report, write_page
from monitor.config.load import load
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.engine.engine import Engine
from monitor.export.terminal.incidents import render_incidents
from monitor.ingest.files.listing import Listing, list_files
from monitor.report.incidents import IncidentSummary
from monitor.report.schema import Report
from monitor.runtime.replay import run


def replay(
    config: Config,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help=f"Predictions: {LOCATIONS}.")],
    outcomes: Outcomes = None,
    as_json: Json = False,
    brief: Brief = False,
    html: Html = None,
    fail_on_alert: Annotated[
        bool, typer.Option("--fail-on-alert", help="Exit with 1 if any alert fired, and with 2 if no drop could have.")
    ] = False,
) -> None:
    """Run the engine over files, on their own time. The daemon's state is left alone."""
    settings, listing = load(config), list_files(files, outcomes or [])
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
    if not as_json:
        printing.terminal().print(render_incidents(summaries[0], unjudged), "")
    print_report(report, as_json, brief)
    if not as_json and summaries[0].incidents:
        # The report is long, so the count is repeated where a terminal leaves it in sight.
        printing.say("")
        printing.say(summaries[0].headline)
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
