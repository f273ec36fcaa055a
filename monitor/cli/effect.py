"""Implements `effect did` and `effect match`, which run `monitor.causal` on a file and print its estimate."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import Group, RenderableType

from monitor.causal import matching
from monitor.causal.did import Difference, difference_in_differences
from monitor.causal.effect import Column, Effect
from monitor.cli.options import Json
from monitor.cli.printing import print_json, show, warn
from monitor.core.errors import UserError
from monitor.export.format import UNDEFINED, literal, number, plural, table
from monitor.ingest import parse
from monitor.ingest.files.table import Parser, Table, category, flag, unit_name
from monitor.ingest.timestamps import parse_timestamp

DEFAULT_TIME_COLUMN = "ts"
_STANDARD_ERROR_NOTES = {
    "units": "Standard errors are clustered by unit.",
    "periods": "Standard errors come from the gap between the groups in each period.",
    "rows": "Standard errors treat the rows as independent.",
}

File = Annotated[Path, typer.Argument(metavar="FILE", help="CSV, JSON lines or Parquet.")]
Outcome = Annotated[str, typer.Option(metavar="COL", help="The numeric outcome, such as revenue.")]
Treated = Annotated[str, typer.Option(metavar="COL", help="1 for the treated group, and 0 for the controls.")]

effect = typer.Typer()


@effect.command()
def did(
    file: File,
    outcome: Outcome,
    treated: Treated,
    post: Annotated[str, typer.Option(metavar="COL", help="1 after the change, and 0 before, in both groups.")],
    unit: Annotated[
        str | None, typer.Option(metavar="COL", help="The user or store that several rows may share.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COL", help="A timestamp or a period's number. Default: ts.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Difference in differences: estimate how much more the treated group changed than the control group."""
    _require_distinct([outcome, treated, post])
    data = Table(
        file,
        [outcome],
        [treated, post, *filter(None, (unit, time))],
        [DEFAULT_TIME_COLUMN],
        [time or DEFAULT_TIME_COLUMN],
    )
    time = time or (DEFAULT_TIME_COLUMN if data.is_complete(DEFAULT_TIME_COLUMN, parse_timestamp) else None)
    optional: list[tuple[str | None, Parser]] = [(unit, unit_name), (time, parse_timestamp)]
    parsers = [
        (outcome, parse.number),
        (treated, flag),
        (post, flag),
        *((name, parser) for name, parser in optional if name),
    ]
    (outcome_column, treated_column, post_column, *rest), left_out = _read_columns(data, parsers)
    result = difference_in_differences(
        outcome_column, treated_column, post_column, rest[0] if unit else None, rest[-1] if time else None
    )
    _print_result(result, left_out, None if as_json else _render_difference(outcome, result))


@effect.command()
def match(
    file: File,
    outcome: Outcome,
    treated: Treated,
    covariates: Annotated[str, typer.Option(metavar="A,B,...", help="Columns known before the treatment.")],
    as_json: Json = False,
) -> None:
    """Propensity-score matching: compare each treated row with a control that was as likely to be treated."""
    names = [name.strip() for name in covariates.split(",") if name.strip()]
    if not names:
        raise UserError("--covariates: name at least one column.")
    _require_distinct([outcome, treated, *names])
    data = Table(file, [outcome, *names], [treated])
    parsers: list[tuple[str, Parser]] = [(outcome, parse.number), (treated, flag)]
    parsers += [(name, parse.number if data.is_numeric(name) else category) for name in names]
    (outcome_column, treated_column, *covariate_columns), left_out = _read_columns(data, parsers)
    result = matching.match(outcome_column, treated_column, covariate_columns)
    _print_result(result, left_out, None if as_json else _render_matching(outcome, result))


def _require_distinct(names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"The column {name} is given twice. Each option needs a different column.")


def _read_columns(data: Table, parsers: Sequence[tuple[str, Parser]]) -> tuple[list[Column], dict[str, int]]:
    """Returns the columns of the complete rows, and for each column how many rows were left out for lacking it."""
    columns, left_out = data.complete_rows(parsers)
    return [Column(name, np.array(values)) for (name, _), values in zip(parsers, columns, strict=True)], left_out


def _print_result(
    result: Difference | matching.Matching, left_out: dict[str, int], text: RenderableType | None
) -> None:
    """Prints `text`, or the result as JSON if there is no text. Warnings go to standard error."""
    if text:
        show(text)
    else:
        fields = asdict(result)
        print_json({**fields.pop("estimate"), **fields, "left_out": left_out})
    notes = [f"Left out {plural(count, 'row')} with no {name}." for name, count in left_out.items()]
    warn(*notes, *result.warnings)


def _render_difference(outcome: str, result: Difference) -> RenderableType:
    rows = []
    for group in ("treated", "control"):
        before, after = result.means[f"{group}_before"], result.means[f"{group}_after"]
        rows.append([group, *map(number, (before, after, after - before))])
    return Group(
        literal(_effect_sentence(f"Effect on {outcome}", result.estimate), "bold"),
        _STANDARD_ERROR_NOTES[result.errors],
        *([literal(_effect_sentence("Placebo, before the change", result.placebo))] if result.placebo else []),
        "",
        table("mean", ["before", "after", "change"], rows),
    )


def _render_matching(outcome: str, result: matching.Matching) -> RenderableType:
    rows = ([name, _format_gap(gaps.before), _format_gap(gaps.after)] for name, gaps in result.balance.items())
    return Group(
        literal(_effect_sentence(f"Effect on {outcome}, among the treated", result.estimate), "bold"),
        f"Without matching, the difference is {number(result.naive)}.",
        f"{result.treated:,} treated rows were matched with {result.controls_used:,} of {result.controls:,} controls; "
        f"{result.off_support:,} had no similar control.",
        "",
        table("difference in standard deviations", ["before", "after"], rows),
    )


def _effect_sentence(title: str, estimate: Effect) -> str:
    if estimate.p is None:
        return (
            f"{title}: {number(estimate.effect)}, from {estimate.n:,} rows, "
            "which are too few or too alike for an interval."
        )
    return (
        f"{title}: {number(estimate.effect)} (95% interval {number(estimate.low)} to {number(estimate.high)}; "
        f"standard error {number(estimate.se)}; p = {estimate.p:.2g}), from {estimate.n:,} rows."
    )


def _format_gap(gap: float | None) -> str:
    return UNDEFINED if gap is None else f"{gap:z.2f}"
