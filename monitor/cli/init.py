"""Implements `init` and `schema`, which help to write a configuration."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from monitor.cli.options import Outcomes
from monitor.cli.printing import warn
from monitor.config.schema import json_schema
from monitor.core.errors import UserError
from monitor.ingest.batch import Document, Kind, Unreadable
from monitor.onboarding import samples
from monitor.onboarding.infer import configuration


def init(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Sample predictions: JSON lines, CSV, Parquet or xlsx.")],
    outcomes: Outcomes = None,
) -> None:
    """Print a commented configuration that suits some sample events."""
    predictions = _documents([file], "prediction")
    name = re.sub(r"\W+", "_", file.name.partition(".")[0]).strip("_") or "model"
    text = configuration(predictions, _documents(outcomes, "outcome") if outcomes else None, name)
    # The configuration is read as UTF-8, whatever the terminal's encoding is.
    typer.echo(text.encode())
    if questions := text.count("# CHECK"):
        warn(f"Settle the {questions} line{'s' * (questions > 1)} marked CHECK, and then run `model-monitor check`.")


def _documents(paths: list[Path], kind: Kind) -> list[Document]:
    read = samples.of_files([(path, kind) for path in paths], samples.ANY)
    rows = [(records, at, row) for records in read for at, row in enumerate(records.payloads)]
    bad = [f"{of.origin(int(of.positions[at]))}: {row.detail}" for of, at, row in rows if isinstance(row, Unreadable)]
    if len(bad) == len(rows):
        raise UserError(
            f"No event could be read from {', '.join(map(str, paths))}: {bad[0] if bad else 'it is empty'}."
        )
    warn(*(f"Left out {len(bad):,} rows that cannot be read, such as {first}." for first in bad[:1]))
    return [row for _, _, row in rows if isinstance(row, dict)]


def schema() -> None:
    """Print the configuration's JSON Schema, with which an editor completes and checks the file."""
    print(json.dumps(json_schema(), indent=2))
