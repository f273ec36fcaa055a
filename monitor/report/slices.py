"""Answers `GET /v1/slice`: summarises the rows that match a query, by group and against another period or version."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NotRequired, TypedDict

from monitor.aggregates.keys import ALL_VERSIONS
from monitor.config.limits import Basis
from monitor.core.arrays import Array
from monitor.core.errors import UserError
from monitor.core.times import iso
from monitor.report.comparisons import featured_metrics
from monitor.report.schema import Summary
from monitor.report.summaries import Summaries
from monitor.rows.fields import NumberField, TextField, built_in_names, fields_of
from monitor.rows.filters import unknown_field
from monitor.rows.groups import GroupField, Groups, find_groups
from monitor.rows.scan import RowQuery, RowSource, Scan
from monitor.rows.slices import SliceCounter
from monitor.tasks.base import ReferenceGroups
from monitor.windows.view import ModelView

DEFAULT_GROUPS, MAX_GROUPS = 100, 1000
MAX_FIELDS = 2
MAX_VERSIONS_LISTED = 5


@dataclass(frozen=True)
class SliceQuery:
    rows: RowQuery
    by: Sequence[str] = ()
    against: RowQuery | None = None
    limit: int = DEFAULT_GROUPS
    step: int | None = None  # of the groups of `ts`


class SliceGroup(TypedDict):
    by: dict[str, str]  # `FIELD=VALUE` is a condition that selects the group
    summary: Summary
    against: Summary | None
    pooled: NotRequired[int]  # how many small groups this one pools, if there were more than the limit


class Slice(TypedDict):
    sampled: bool
    basis: Basis
    against_basis: Basis | None
    mature_until: str | None
    since: str | None  # the time of the oldest row that is kept
    featured: list[str]  # the metrics to show first
    groups: list[SliceGroup]
    notes: list[str]


def measure_slice(view: ModelView, source: RowSource, query: SliceQuery) -> Slice:
    """Raises UserError for a bad query. Any thread may call this, since it reads none of the view's buckets."""
    by = _group_fields(source, query)
    sides = [query.rows] if query.against is None else [query.rows, query.against]
    scans = [Scan(source, side, by, cache=bool(by) and side is query.rows) for side in sides]
    groups = find_groups(scans, by, query.limit, query.step) if by else Groups([()], [])
    if view.settings.fairness:
        references = _reference_groups(view.settings.fairness, query.by, groups)
        view = replace(view, task=replace(view.task, reference_groups=references))
    summaries, notes = [], []
    is_by_version = any(field.name == built_in_names(source.settings)["version"] for field in by)
    for at, scan in enumerate(scans):
        own, versions = _summaries(view, source, scan, groups.of_rows[at] if by else None, len(groups.values))
        summaries.append(own)
        said = scan.notes if is_by_version else [*scan.notes, *_pooled_versions(versions)]
        notes += [f"Against: {note}" if at else note for note in said if note not in notes]
    answer: list[SliceGroup] = [
        {"by": dict(zip(query.by, values, strict=True)), "summary": summary, "against": next(iter(against), None)}
        for values, summary, *against in zip(groups.values, *summaries, strict=True)
    ]
    if groups.pooled:
        answer[-1]["pooled"] = groups.pooled
    return {
        "sampled": any(scan.sampled for scan in scans),
        "basis": scans[0].basis,
        "against_basis": scans[1].basis if query.against else None,
        "mature_until": None if source.mature_until is None else iso(source.mature_until),
        "since": None if scans[0].since is None else iso(scans[0].since),
        "featured": [*featured_metrics(view.settings), *_ratios(view)],
        "groups": answer,
        "notes": notes,
    }


def _group_fields(source: RowSource, query: SliceQuery) -> list[GroupField]:
    if len(query.by) > MAX_FIELDS or len(set(query.by)) < len(query.by):
        raise UserError("by: give one field, or two different fields.")
    if not 1 <= query.limit <= MAX_GROUPS:
        raise UserError(f"limit: a slice has from 1 to {MAX_GROUPS:,} groups.")
    fields, chosen = fields_of(source.settings), []
    for name in query.by:
        if name not in fields:
            raise unknown_field("by", name, fields)
        if not isinstance(field := fields[name], NumberField | TextField):
            raise UserError(f"by: rows cannot be grouped by {name}. To look up a row, use where={name}=VALUE.")
        chosen.append(field)
    if query.step and not any(isinstance(field, NumberField) and field.is_time for field in chosen):
        time = built_in_names(source.settings)["ts"]
        raise UserError(f"step: this is the length of each time group, so it requires `by={time}`.")
    return chosen


def _reference_groups(fairness: Mapping[str, str], by: Sequence[str], groups: Groups) -> ReferenceGroups:
    """Pairs each group with the one that has the reference value in each field of `fairness`, and is otherwise alike.

    Group g is segment g + 1. The group that pools the small ones has no reference.
    """
    if not fairness.keys() & by:
        return ()
    codes = {values: code for code, values in enumerate(groups.values, 1)}
    pairs = [(code, codes.get(tuple(map(fairness.get, by, values)), 0)) for code, values in enumerate(groups.values, 1)]
    return (*pairs[:-1], (len(pairs), 0)) if groups.pooled else tuple(pairs)


def _ratios(view: ModelView) -> list[str]:
    return [name for name, metric in view.metrics.items() if metric.compares_groups and view.task.reference_groups]


def _summaries(
    view: ModelView, source: RowSource, scan: Scan, groups: Array | None, size: int
) -> tuple[list[Summary], list[str]]:
    """Returns each group's summary, and the versions that have rows in any. Only an ungrouped slice has curves."""
    counted = SliceCounter(view.task, view.codebook.value_codes, source.deadline).count(scan, groups, size)
    cells = counted.cells.recoded({}, {1: 0}) if groups is None else counted.cells
    summaries = Summaries(view, view.task.stats_by_group(view.task.with_references(cells)))
    own = [summaries.summary(ALL_VERSIONS, 0 if groups is None else at + 1) for at in range(size)]
    if scan.sampled:
        for summary, traffic in zip(own, counted.traffic.tolist(), strict=True):
            summary["estimated_predictions"] = round(traffic)
    return own, counted.versions


def _pooled_versions(versions: list[str]) -> list[str]:
    if len(versions) < 2:
        return []
    listed = ", ".join(versions if len(versions) <= MAX_VERSIONS_LISTED else [*versions[:MAX_VERSIONS_LISTED], "..."])
    return [f"The figures are of {len(versions):,} versions together: {listed}."]
