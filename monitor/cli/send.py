"""Implements `send`, which reads files and posts their rows to a running daemon as history."""

from collections import Counter
from pathlib import Path
from typing import Annotated, cast

import msgspec
import typer

from monitor.api.client import DaemonClient
from monitor.cli.follow import follow
from monitor.cli.options import DEFAULT_URL, LOCATIONS, Outcomes, Token, Url
from monitor.cli.posting import Poster, describe_counts, describe_late
from monitor.cli.printing import ProgressDisplay, say, warn
from monitor.core.errors import UserError
from monitor.ingest.batch import Document, Unreadable
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.listing import describe_unreadable, list_files
from monitor.ingest.files.reader import Files


def send(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE...", help=f"Predictions, each with an id: {LOCATIONS}.")
    ] = None,
    outcomes: Outcomes = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
    follows: Annotated[bool, typer.Option("--follow", help="Keep sending new files and lines until stopped.")] = False,
    progress: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Where --follow records what it sent. [default: ~/.local/state/model-monitor]"
        ),
    ] = None,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.01, max=86_400, help="How often --follow checks for new data.")
    ] = 10,
) -> None:
    """Send files to a running daemon. Sending them again counts nothing twice."""
    if not files and not outcomes:
        raise UserError("Name a file of predictions, or one of outcomes after --outcomes.")
    if follows:
        follow(files or [], outcomes or [], DaemonClient(url, token), progress, interval)
    elif progress:
        raise UserError("--progress needs --follow. Without it, `send` keeps no record and sends every file.")
    else:
        _send_once(files or [], outcomes or [], DaemonClient(url, token))


def _send_once(predictions: list[str], outcomes: list[str], client: DaemonClient) -> None:
    headers, counts = msgspec.convert(client.get("/-/columns"), Headers), Counter[str]()
    listing = list_files(predictions, outcomes)
    warn(*listing.notes)
    source = Files(listing.files, headers)
    with ProgressDisplay() as display:
        # A named file that cannot be read to its end is refused before any of it is sent.
        named = Files([(file, kind) for file, kind in listing.files if file.is_named], headers)
        for _ in named.read(lambda share: display.progress("Reading", share)):
            pass
        for records in source.read(lambda share: display.progress("Sending", share)):
            poster = Poster(records.kind or "prediction", client.post_lines, display)
            for position, row in zip(records.positions.tolist(), records.payloads, strict=True):
                poster.add(cast(Document | Unreadable, row), records.origin, position)
                if poster.is_full:
                    poster.flush()
            poster.flush()
            counts += poster.counts
    say(describe_counts(counts))
    warn(*describe_late(counts))
    if unreadable := [*listing.unreadable, *source.unreadable.values()]:
        raise UserError("\n".join(describe_unreadable(unreadable)))
    if not counts["accepted"] + counts["duplicate"] + counts["late"]:
        raise UserError("The daemon took no event from these files.")
