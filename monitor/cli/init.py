"""Implements `init`, which reads sample files and prints the configuration that `monitor.onboarding` infers."""

import re
from pathlib import Path
from typing import Annotated

import typer

from monitor.cli.options import LOCATIONS, Outcomes
from monitor.cli.printing import warn
from monitor.core.errors import UserError
from monitor.export.format import plural
from monitor.ingest.batch import Document, Kind, Records, Unreadable
from monitor.ingest.files.listing import Listing, list_files
from monitor.onboarding import samples
from monitor.onboarding.bentoml import read_schema
from monitor.onboarding.infer import infer_configuration
from monitor.onboarding.meeting import read_meeting_samples


def init(
    file: Annotated[str, typer.Argument(metavar="FILE", help=f"Sample predictions: {LOCATIONS}.")],
    outcomes: Outcomes = None,
) -> None:
    """Draft a configuration from sample events, and print it with comments."""
    listing = list_files([file], outcomes or [])
    warn(*listing.notes, *listing.unreadable)
    read = read_meeting_samples(listing.files, samples.ANY)
    predictions = _messages(read.sources, listing, "prediction")
    schema = read_schema([file for file, kind in listing.files if kind == "prediction"], predictions)
    name = (
        re.sub(r"\W+", "_", (schema and schema.name) or Path(listing.names[0]).name.partition(".")[0]).strip("_")
        or "model"
    )
    known = _messages(read.sources, listing, "outcome") if outcomes else None
    text, questions = infer_configuration(predictions, known, name, schema, "prediction" in read.cut)
    # The configuration is read as UTF-8, whatever the terminal's encoding is.
    typer.echo(text.encode())
    if questions:
        warn(f"Settle the {plural(questions, 'line')} marked CHECK, and then run `model-monitor check`.")


def _messages(read: list[Records], listing: Listing, kind: Kind) -> list[Document]:
    """Returns the messages of one kind, and warns of unreadable rows. Raises UserError if none can be read."""
    paths = [file for file, of_kind in listing.files if of_kind == kind]
    rows = [
        (records, index, row) for records in read if records.kind == kind for index, row in enumerate(records.payloads)
    ]
    bad = [
        f"{records.origin(int(records.positions[index]))}: {row.detail}"
        for records, index, row in rows
        if isinstance(row, Unreadable)
    ]
    if len(bad) == len(rows):
        raise UserError(
            f"No event could be read from {', '.join(map(str, paths[:3]))}: {bad[0] if bad else 'it is empty'}."
        )
    if bad:
        warn(f"Left out {len(bad):,} rows that cannot be read, such as {bad[0]}.")
    return [row for _, _, row in rows if isinstance(row, dict)]
