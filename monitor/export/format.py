"""Numbers and users' text as they appear in a table.

What may be shown of an experiment that is invalid.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Table
from rich.text import Text

_NO_TEST: Any = {
    "verdict": "invalid",
    "equivalent": False,
    **dict.fromkeys(("low", "high", "relative_low", "relative_high", "p", "fixed_p", "detectable", "waiting_for")),
}

if TYPE_CHECKING:
    # Every command loads this module, and these imports would load most of the package.
    from monitor.experiments.results import Comparison, Rate, Result
    from monitor.report.schema import Bin, CalibrationBin, Figure, Report, VersionRanking

UNDEFINED = "-"
PROVISIONAL = Text("* Provisional: some labels are still to come.", "dim")


def displayable(result: Result) -> Result:
    """Removes an invalid experiment's verdicts, p-values and intervals, and keeps what each arm measured.

    After a sample ratio mismatch the arms are not comparable, so a test of their difference means nothing.
    """
    if result["verdict"] != "invalid":
        return result
    arms = {arm: {name: found | _NO_TEST for name, found in each.items()} for arm, each in result["arms"].items()}
    return {**result, "arms": arms, "by_day": {}}


def displayable_ranking(report: Report, model: str) -> VersionRanking | None:
    """A model's ranking of versions, or None if an invalid experiment compares two of them: it would name a winner."""
    ranking = report["models"][model]["version_ranking"]
    versions = {each["version"] for each in ranking["versions"]} if ranking else set()
    invalid = (
        each for each in report["experiments"].values() if (each["model"], each["verdict"]) == (model, "invalid")
    )
    return None if any(len(versions & each["traffic"].keys()) > 1 for each in invalid) else ranking


def literal(text: str, style: str = "") -> Text:
    """Neither markup nor a terminal's control codes are acted on."""
    return Text("".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text), style)


def number(value: float | None) -> str:
    if value is None:
        return UNDEFINED
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}" if value else "0"


def interval(figure: Figure | Comparison | Rate) -> str:
    return UNDEFINED if figure["low"] is None else f"{number(figure['low'])} to {number(figure['high'])}"


def step_name(threshold: float) -> str:
    """Of a row in the threshold table. Scores on a narrow scale need more than two decimals."""
    return f"{threshold:.2f}" if round(threshold, 2) == threshold else f"{threshold:.6g}"


def bin_range(found: Bin | CalibrationBin) -> str:
    start, end = found["start"], found["end"]
    return f"under {end:g}" if start is None else f"over {start:g}" if end is None else f"{start:g} to {end:g}"


def table(first: str, others: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    """Names on the left and figures on the right. In a narrow terminal a cell folds, and is never cut short."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    made.add_column(literal(first), overflow="fold")
    for name in others:
        made.add_column(literal(name), justify="right", overflow="fold")
    for row in rows:
        made.add_row(*map(literal, row))
    return made
