"""Formats numbers and users' text for all the outputs, and hides the test results of an invalid experiment.

Every command imports this module as it starts, so it imports the rest of the package only for type checking.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from monitor.experiments.results import Comparison, Day, Rate, Result
    from monitor.report.schema import Bin, CalibrationBin, Figure, NowcastFigure, Report, Summary, VersionRanking

UNDEFINED = "-"
MAX_LISTED = 3
PROVISIONAL = "* Provisional: some labels are still to come."
NOWCAST = "A nowcast is what the metric will be once all labels have come. Some metrics have only a range."
ADJUSTED = "Adjusted: each label is weighted, since some scores get fewer labels than others."
UNDEFINED_RATIO = "A ratio is undefined where either group has too few cases, or lacks the labels that the rate needs."
SEVERITY_COLOURS = {"critical": "red", "warning": "yellow", "info": "cyan"}
LEVEL_COLOURS = {"ok": "green", "warning": "yellow", "critical": "red"}
"""The colours of the advice on an experiment."""
THRESHOLD_GOALS = {"f1": "F1", "f_beta": "F-beta", "cost": "cost per prediction"}
"""What each of the report's `best_thresholds` is best at, in words."""
_NO_TEST: Any = {
    "verdict": "invalid",
    "equivalent": False,
    **dict.fromkeys(("low", "high", "relative_low", "relative_high", "p", "fixed_p", "detectable", "waiting_for")),
}


def literal(text: str, style: str = "") -> Text:
    """Wraps a user's text so that neither Rich's markup nor a terminal's control codes in it take effect."""
    return Text("".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text), style)


def readable_id(text: str) -> str:
    """Formats an id of several fields, which is stored with U+001F between its parts, as in "(c-55, 2026-01-11)"."""
    parts = text.split("\x1f")
    return f"({', '.join(parts)})" if len(parts) > 1 else text


def plural(count: int, noun: str) -> str:
    """Returns "0 rows", "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}s" if count != 1 else f"{count:,} {noun}"


def thousands(amount: float) -> str:
    """Formats a count, or a sum of weights: 12,345 or 0.25."""
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def number(value: float | None) -> str:
    """Formats four significant digits, as in 0.5000, or a whole number from 1,000 up to a trillion, as in 12,346."""
    if value is None:
        return UNDEFINED
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:#.4g}" if value else "0"


def percent(share: float, sign: str = "") -> str:
    """Formats a share as in 12.3%, or with two digits if it is tiny, as in 0.042%. The `sign` "+" shows a plus."""
    return f"{100 * share:{sign}.2g}%" if 1e-6 <= abs(share) < 0.001 else f"{share:{sign},.1%}"


def duration_in_words(seconds: float, adjective: str = "") -> str:
    """Formats a duration roughly, as in "80 minutes" or, with the adjective "more ", "2 more hours"."""
    units = {"day": 86_400, "hour": 3_600, "minute": 60}
    unit = next((unit for unit, length in units.items() if seconds >= 2 * length), "second")
    amount = max(round(seconds / units.get(unit, 1)), 1)
    return f"{amount} {adjective}{unit}{'' if amount == 1 else 's'}"


def listed(names: Sequence[str], conjunction: str = "and") -> str:
    """Joins names as in "a, b and c" or, if there are too many, "a, b and 5 more"."""
    if len(names) > MAX_LISTED:
        names = [*names[: MAX_LISTED - 1], f"{len(names) - MAX_LISTED + 1} more"]
    return f" {conjunction} ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def interval(figure: Figure | NowcastFigure | Comparison | Rate) -> str:
    return UNDEFINED if figure["low"] is None else f"{number(figure['low'])} to {number(figure['high'])}"


def undefined_sentences(summaries: Iterable[Summary], metrics: Sequence[str] = ()) -> list[str]:
    """Returns a sentence for each reason why some of `metrics`, by default all, are undefined in these summaries."""
    by_reason: dict[str, dict[str, None]] = {}
    for summary in summaries:
        for name, figure in summary["metrics"].items():
            if "reason" in figure and (not metrics or name in metrics):
                by_reason.setdefault(figure["reason"], {})[name] = None
    return [f"Some figures of {', '.join(names)} are undefined, since {reason}." for reason, names in by_reason.items()]


def threshold_label(threshold: float) -> str:
    """Names a row of the threshold table, with two decimals unless a narrow scale of scores needs more."""
    return f"{threshold:.2f}" if round(threshold, 2) == threshold else f"{threshold:.6g}"


def bin_range(histogram_bin: Bin | CalibrationBin) -> str:
    """Names a bin by its edges, as in "under 0", "0 to 5" and "over 5"."""
    start, end = histogram_bin["start"], histogram_bin["end"]
    if start is None:
        return f"under {end:g}"
    return f"over {start:g}" if end is None else f"{start:g} to {end:g}"


def day_label(day: Day) -> str:
    """Names one of an experiment's days by the date of its start, which the report gives in ISO 8601."""
    return day["start"][: len("YYYY-MM-DD")]


def table(first: str, others: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    """Builds a terminal table with names in the column `first`, and right-aligned figures in the `others`.

    In a narrow terminal a cell wraps, and is never truncated.
    """
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    result.add_column(literal(first), overflow="fold")
    for name in others:
        result.add_column(literal(name), justify="right", overflow="fold")
    for row in rows:
        result.add_row(*map(literal, row))
    return result


def displayable(result: Result) -> Result:
    """Removes an invalid experiment's verdicts, p-values and intervals, and keeps what each arm measured.

    After a sample ratio mismatch the arms are not comparable, so a test of their difference means nothing.
    """
    if result["verdict"] != "invalid":
        return result
    arms = {
        arm: {metric: comparison | _NO_TEST for metric, comparison in comparisons.items()}
        for arm, comparisons in result["arms"].items()
    }
    return {**result, "arms": arms, "by_day": {}}


def displayable_ranking(report: Report, model: str) -> VersionRanking | None:
    """Returns a model's ranking of versions, unless an invalid experiment compares two of the versions.

    The ranking would then name the winner that the experiment withholds.
    """
    ranking = report["models"][model]["version_ranking"]
    if ranking is None:
        return None
    versions = {ranked["version"] for ranked in ranking["versions"]}
    for result in report["experiments"].values():
        if (result["model"], result["verdict"]) == (model, "invalid") and len(versions & result["traffic"].keys()) > 1:
            return None
    return ranking
