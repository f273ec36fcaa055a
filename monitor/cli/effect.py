"""Implements `effect did` and `effect match`, which read a file's columns and pass them to `monitor.causal`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import RenderableType

from monitor.causal import matching
from monitor.causal.did import Difference, difference_in_differences
from monitor.causal.effect import Column
from monitor.cli.printing import plural, terminal, warn
from monitor.core.errors import UserError
from monitor.export.terminal import effects
from monitor.ingest import parse
from monitor.ingest.files.table import Parser, Table, category, flag, unit_name
from monitor.ingest.timestamps import parse_timestamp

DEFAULT_TIME_COLUMN = "ts"

File = Annotated[Path, typer.Argument(metavar="FILE", help="CSV, JSON lines or Parquet.")]
Outcome = Annotated[str, typer.Option(metavar="COL", help="The number that may have been affected.")]
Treated = Annotated[str, typer.Option(metavar="COL", help="1 for the treated group, and 0 for the controls.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

effect = typer.Typer()


@effect.command()
def did(
    file: File,
    outcome: Outcome,
    treated: Treated,
    post: Annotated[str, typer.Option(metavar="COL", help="1 after the change, and 0 before, in both groups.")],
    unit: Annotated[
        str | None, typer.Option(metavar="COL", help="What several rows may share: a user, a store.")
    ] = None,
    time: Annotated[str | None, typer.Option(metavar="COL", help="A time or a period's number. Default: ts.")] = None,
    as_json: Json = False,
) -> None:
    """Difference in differences: how much more the treated changed than the controls did."""
    _require_distinct([outcome, treated, post])
    table = Table(
        file,
        [outcome],
        [treated, post, *filter(None, (unit, time))],
        [DEFAULT_TIME_COLUMN],
        [time or DEFAULT_TIME_COLUMN],
    )
    time = time or (DEFAULT_TIME_COLUMN if table.is_complete(DEFAULT_TIME_COLUMN, parse_timestamp) else None)
    optional: list[tuple[str | None, Parser]] = [(unit, unit_name), (time, parse_timestamp)]
    parsers = [
        (outcome, parse.number),
        (treated, flag),
        (post, flag),
        *((name, parser) for name, parser in optional if name),
    ]
    (outcome_column, treated_column, post_column, *rest), left_out = _read_columns(table, parsers)
    result = difference_in_differences(
        outcome_column, treated_column, post_column, rest[0] if unit else None, rest[-1] if time else None
    )
    _print_result(result, left_out, None if as_json else effects.difference(outcome, result))


@effect.command()
def match(
    file: File,
    outcome: Outcome,
    treated: Treated,
    covariates: Annotated[str, typer.Option(metavar="A,B,...", help="What was known before the treatment.")],
    as_json: Json = False,
) -> None:
    """Propensity-score matching: each of the treated against the control that was as likely to be treated."""
    names = [name.strip() for name in covariates.split(",") if name.strip()]
    if not names:
        raise UserError("--covariates: name at least one column.")
    _require_distinct([outcome, treated, *names])
    table = Table(file, [outcome, *names], [treated])
    parsers: list[tuple[str, Parser]] = [(outcome, parse.number), (treated, flag)]
    parsers += [(name, parse.number if table.is_numeric(name) else category) for name in names]
    (outcome_column, treated_column, *covariate_columns), left_out = _read_columns(table, parsers)
    result = matching.match(outcome_column, treated_column, covariate_columns)
    _print_result(result, left_out, None if as_json else effects.matching(outcome, result))


def _require_distinct(names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"The column {name} is given twice; each has one part to play.")


def _read_columns(table: Table, parsers: Sequence[tuple[str, Parser]]) -> tuple[list[Column], dict[str, int]]:
    """Returns the columns of the complete rows, and for each column how many rows were left out for lacking it."""
    columns, left_out = table.complete_rows(parsers)
    return [Column(name, np.array(values)) for (name, _), values in zip(parsers, columns, strict=True)], left_out


def _print_result(
    result: Difference | matching.Matching, left_out: dict[str, int], text: RenderableType | None
) -> None:
    """Prints `text`, or the result as JSON if there is no text. Warnings go to standard error."""
    if text:
        terminal().print(text)
    else:
        fields = asdict(result)
        print(json.dumps({**fields.pop("estimate"), **fields, "left_out": left_out}, indent=2, allow_nan=False))
    notes = [f"Left out {plural(count, 'row')} with no {name}." for name, count in left_out.items()]
    warn(*notes, *result.warnings)
