"""Draws the answer of `GET /v1/slice` for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType

from monitor.export.format import ADJUSTED, interval, literal, number, table, undefined_sentences

if TYPE_CHECKING:
    from monitor.report.schema import Summary
    from monitor.report.slices import Slice, SliceGroup
from monitor.report.serialize import UNDEFINED_FIGURE


def render_slice(answer: Slice, metrics: Sequence[str] = ()) -> RenderableType:
    """Without `metrics`, an ungrouped slice shows all of them, and groups show the featured ones, a table for each."""
    groups = answer["groups"]
    notes = [literal(note, "dim") for note in _notes(answer)]
    if not any(summary["predictions"] for group in groups for summary in _sides(group)):
        return Group(literal("No row matches."), *(literal(note, "dim") for note in answer["notes"]))
    first = groups[0]
    against = ["against", "95% interval", "n"] if first["against"] else []
    if not first["by"]:
        rows = [["predictions", *_cells(first)]]
        rows += [[name, *_cells(first, name)] for name in metrics or first["summary"]["metrics"]]
        return Group(table("", ["value", "95% interval", "n", *against], rows), *notes)
    tables: list[RenderableType] = []
    for name in metrics or answer["featured"]:
        rows = [[_name(group), f"{group['summary']['predictions']:,}", *_cells(group, name)] for group in groups]
        tables += [table(", ".join(first["by"]), ["predictions", name, "95% interval", "n", *against], rows), ""]
    if not tables:
        rows = [[_name(group), *(f"{side['predictions']:,}" for side in _sides(group))] for group in groups]
        tables.append(table(", ".join(first["by"]), ["predictions", *against[:1]], rows))
    return Group(*tables, *notes)


def _sides(group: SliceGroup) -> list[Summary]:
    return [group["summary"], group["against"]] if group["against"] else [group["summary"]]


def _name(group: SliceGroup) -> str:
    return f"{group['pooled']:,} others" if "pooled" in group else ", ".join(group["by"].values())


def _cells(group: SliceGroup, metric: str = "") -> Iterator[str]:
    """Yields a metric's value, interval and cases on each side. Without one, yields the number of predictions."""
    for summary in _sides(group):
        if not metric:
            yield from (f"{summary['predictions']:,}", "", "")
        else:
            figure = summary["metrics"].get(metric, UNDEFINED_FIGURE)
            yield from (number(figure["value"]), interval(figure), f"{figure['n']:,}")


def _notes(answer: Slice) -> Iterator[str]:
    summaries = [summary for group in answer["groups"] for summary in _sides(group)]
    if "provisional" in (answer["basis"], answer["against_basis"]):
        until = answer["mature_until"]
        remedy = f"For mature figures, end the period at {until}." if until else "Nothing is mature yet."
        yield f"Provisional: some labels are still to come. {remedy}"
    else:
        yield "Mature: all labels have arrived."
    if answer["sampled"]:
        yield "The rows are a sample of the traffic. The metrics are weighted for that, and the counts are of rows."
    if any(summary.get("adjusted") for summary in summaries):
        yield ADJUSTED
    yield from undefined_sentences(summaries)
    yield from answer["notes"]
