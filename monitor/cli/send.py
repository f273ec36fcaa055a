"""Implements `send`, which reads files and posts their rows to a running daemon as history."""

from collections import Counter
from typing import Annotated, cast

import msgspec
import typer

from monitor.api.client import DaemonClient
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
) -> None:
    """Send files to a running daemon. Sending them again counts nothing twice."""
    if not files and not outcomes:
        raise UserError("Name a file of predictions, or one of outcomes after --outcomes.")
    client, counts = DaemonClient(url, token), Counter[str]()
    headers = msgspec.convert(client.get("/-/columns"), Headers)
    listing = list_files(files or [], outcomes or [])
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
