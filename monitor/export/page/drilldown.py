"""Reads the page's drill-down from the stored rows: a history, the metrics before and after, and the worst rows.

`question_of` turns the address into queries, with defaults from its incident. `read_drilldown` runs them on one commit,
with the code behind `GET /v1/slice` and `GET /v1/rows`, so the page agrees with both. Times are event times, and a
period includes its start and excludes its end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal
from urllib.parse import urlencode

from monitor.alerting.alert import Alert
from monitor.checks.findings import EARLY_DROP, INPUT_ALERTS
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, MINUTE, SECOND, ceil, floor, iso
from monitor.export.page.charts import Scale, fit_scale
from monitor.export.page.contents import PageContents
from monitor.export.page.formats import timestamp
from monitor.export.page.history import HistoryCharts
from monitor.export.page.incident import leading_alert, named_incident
from monitor.export.page.marks import Json, milliseconds, rule
from monitor.export.page.panel import VersionPanel, optimistic_bound
from monitor.ingest.timestamps import parse_timestamp
from monitor.report.build import ModelTimes
from monitor.report.history import Span, Step, Timeline
from monitor.report.schema import Figure, Summary
from monitor.report.serialize import UNDEFINED_FIGURE
from monitor.report.slices import Slice, SliceGroup, SliceQuery, measure_slice
from monitor.rows.export import export_rows
from monitor.rows.fields import IdField, TextField, built_in_names, fields_of
from monitor.rows.scan import RowQuery, RowSource
from monitor.tasks.metric import Better
from monitor.windows.view import ModelView

MAX_CONDITIONS = 20
MAX_ROWS, MAX_GROUPS, MAX_COLUMNS = 50, 50, 12
MAX_CHARTS = 2
MIN_ROWS_BEFORE = 30
MIN_STEPS, MAX_STEPS, ROWS_PER_STEP = 10, 60, 100
MIN_STEPS_AFTER = 4
"""A young incident gets about this many steps, however long the time before it is."""
CHOSEN, EVERYTHING = "these rows", "all traffic"
_STEPS = [
    *(count * unit for unit in (SECOND, MINUTE) for count in (1, 2, 5, 10, 15, 30)),
    *(count * HOUR for count in (1, 2, 3, 6, 12)),
]


@dataclass(frozen=True)
class Question:
    model: str
    version: str | None
    where: Sequence[str]
    after: Span
    before: Span
    now: int
    metrics: list[str]  # the first is the one that groups are compared by
    by: str | None
    inputs: list[str]  # the features and segments, the most relevant first

    @property
    def is_filtered(self) -> bool:
        return bool(self.where or self.version)

    def rows(self, span: Span) -> RowQuery:
        return RowQuery(*span, self.version, self.where)

    def download(self, to: str) -> str:
        """Returns the address of a file with every matching row."""
        period = {"model": self.model, "from": iso(self.after[0]), "to": iso(self.after[1]), "version": self.version}
        pairs = [*period.items(), *(("where", text) for text in self.where), ("format", to)]
        return "v1/rows?" + urlencode([pair for pair in pairs if pair[1]], errors="backslashreplace")


def question_of(contents: PageContents) -> Question:
    """Raises UserError if the address has an unknown model or metric, or a bad period."""
    address, incident = contents.address, named_incident(contents)
    if (model := address.model) is None or model not in contents.settings:
        raise UserError("The URL does not name a configured model.")
    if len(address.where) > MAX_CONDITIONS:
        raise UserError(f"There are {len(address.where):,} filters, and the maximum is {MAX_CONDITIONS}.")
    settings, times = contents.settings[model], contents.times[model]
    if not (versions := contents.versions_by_interest(model)):
        raise UserError(f"{model} has had no prediction yet.")
    panel, lead = VersionPanel(contents, model, versions[0]), leading_alert(incident) if incident else None
    if address.metric and address.metric not in panel.descriptions:
        raise UserError(f"metric: {model} has no metric {address.metric!r}.")
    metrics = [
        name for name in (address.metric, lead and lead.key.metric, *panel.featured) if name in panel.descriptions
    ]

    usual = _period_of(lead, times) if lead else _latest_period(times)
    after = _period("from", address.start, "to", address.end, usual)
    # An incident's "before" stays before its onset, whichever part of the incident is chosen.
    onset = min(usual[0], after[0]) if lead else after[0]
    length = max(after[1] - after[0], *times.windows.values())
    before = _period("against_from", address.against_start, "against_to", address.against_end, (onset - length, onset))

    named = [suspect.field for suspect in (incident.suspects if incident else ())]
    named += [each.field for found in (lead.slices if lead else ()) for each in found.where]
    configured = [*settings.segments, *settings.scalar_features]
    filtered = [name for name in configured if any(text.startswith(name) for text in address.where)]
    inputs = [name for name in dict.fromkeys([*filtered, *named, *configured]) if name in configured]
    by = address.by or next((name for name in inputs if name not in filtered), None)
    # The filtered rows as a whole have no fairness ratio.
    chosen = [name for name in dict.fromkeys(map(str, metrics)) if name not in panel.task.ratio_metrics]
    return Question(model, address.version or None, address.where, after, before, times.now, chosen, by, inputs)


def _latest_period(times: ModelTimes) -> Span:
    end = times.window_end("mature")
    return end - max(times.windows.values()), end


def _period_of(alert: Alert, times: ModelTimes) -> Span:
    """Returns the time from an alert's onset to its latest evidence. An alert on labels gets only mature time."""
    window = times.windows.get(alert.key.window or "", min(times.windows.values()))
    start = min(alert.window_end, alert.started) - window if alert.onset is None else alert.onset
    end = times.window_end("provisional" if alert.key.name in (*INPUT_ALERTS, EARLY_DROP) else "mature")
    if alert.ended is not None:
        end = alert.values.window_end if alert.values else min(alert.ended, end)
    return start, end if end > start else max(times.now, start + window)


def _period(first: str, start_text: str | None, last: str, end_text: str | None, default: Span) -> Span:
    """Reads a period. With no start, it starts where `default` does, or else has the length of `default`."""
    start, end = _time(first, start_text), _time(last, end_text)
    length = default[1] - default[0]
    if end is None:
        end = default[1] if start is None or start < default[1] else start + length
    if start is None:
        start = default[0] if default[0] < end else end - length
    if start >= end:
        raise UserError(f"`{first}` must be before `{last}`.")
    return start, end


def _time(name: str, text: str | None) -> int | None:
    try:
        return parse_timestamp(text) if text else None
    except ValueError as error:
        raise UserError(f"{name}: {error}.") from None


@dataclass(frozen=True)
class DrillDown:
    question: Question
    directions: dict[str, Better | None]  # of every metric
    groupable: list[str]
    chosen: Slice
    everything: Slice | None  # the same periods with no filter, if there is one
    before_has_all_versions: bool  # the version had no matching row before
    groups: list[SliceGroup]
    history: HistoryCharts | None
    rows: list[dict[str, Any]]  # as `GET /v1/rows` has them, the worst first if they have a loss
    named_outputs: list[str]  # such as a forecast's `p10`
    built_in_names: dict[str, str]  # such as `$score` for `score`, if a feature has that name

    @property
    def total(self) -> SliceGroup:
        return self.chosen["groups"][0]

    @property
    def notes(self) -> list[str]:
        """Says which rows are absent, and why."""
        if self.chosen["since"] is None:
            return ["No row of this model is stored. None has arrived since `rows` was turned on, or all have expired."]
        since, notes = parse_timestamp(self.chosen["since"]) or 0, []
        (start, end), (_, before_end) = self.question.after, self.question.before
        oldest = f"The oldest stored row is from {timestamp(since)}"
        if end <= since:
            return [f"The rows of this period have expired, or were never kept. {oldest}."]
        if start < floor(since, DAY):
            notes.append(f"{oldest}, so the start of this period is missing.")
        elif before_end <= since:
            notes.append(f"{oldest}, so there is nothing to compare with.")
        elif _is_new(self.chosen):
            notes.append("The earlier period has too few such rows to compare with. Compare with all traffic instead.")
        # The other notes of a slice say what the table and the sentences above already do.
        return notes + [note for note in self.chosen["notes"] if not note.startswith(("Against:", "The oldest"))]

    def share_of_traffic(self, side: Literal["summary", "against"]) -> float | None:
        """Returns the filtered rows' share of all predictions. A fault may show as a slice that has grown."""
        if not self.everything or not (own := self.total[side]) or not (whole := self.everything["groups"][0][side]):
            return None
        return _predictions(own) / _predictions(whole) if whole["predictions"] else None

    @property
    def other_metrics(self) -> list[str]:
        figures = self.total["summary"]["metrics"]
        return [name for name in figures if name not in self.question.metrics and figures[name]["value"] is not None]

    @property
    def charted_metrics(self) -> list[str]:
        return self.history.metrics if self.history else []

    @cached_property
    def scale(self) -> Scale:
        sides = (side for group in self.groups for side in (group["summary"], group["against"]) if side)
        return fit_scale(side["metrics"][metric] for side in sides for metric in self.question.metrics[:1])

    @property
    def columns(self) -> list[str]:
        """The rows' own keys that are worth a column."""
        keys = ("score", "prediction", *self.named_outputs, "label", "loss")
        versions = ["version"] if len({row["version"] for row in self.rows}) > 1 else []
        return [*versions, *(key for key in keys if any(row.get(key) is not None for row in self.rows))]

    def trend(self, metric: str, before: Figure, after: Figure) -> Literal["better", "worse", ""]:
        """Says whether a metric has clearly moved, which is when the two intervals do not overlap."""
        if not (better := self.directions[metric]):
            return ""
        for lower, upper, direction in ((before, after, "higher"), (after, before, "lower")):
            if lower["high"] is not None and upper["low"] is not None and lower["high"] < upper["low"]:
                return "better" if better == direction else "worse"
        return ""

    def metric_chart(self, metric: str) -> Json:
        assert self.history
        against = self.total["against"]
        return self._marked(self.history.metric_chart(metric, against["metrics"][metric]["value"] if against else None))

    def traffic_chart(self, with_labelled: bool) -> Json:
        assert self.history
        return self._marked(self.history.traffic_chart(with_labelled))

    def _marked(self, chart: Json) -> Json:
        """Draws a line at each end of the chosen period."""
        edges = [rule("x", milliseconds(edge), "--segment-0", "solid") for edge in self.question.after]
        return chart | {"marks": [*chart["marks"], *edges]}


def read_drilldown(view: ModelView, source: RowSource, question: Question) -> DrillDown:
    """Raises UserError for a bad filter, or for a period that is too long. Any thread may call this."""
    rows, before = question.rows(question.after), question.rows(question.before)
    chosen = measure_slice(view, source, SliceQuery(rows, against=before))
    if is_new_version := bool(question.version) and not _counts(chosen)[1]:
        before = replace(before, version=None)
        chosen = measure_slice(view, source, SliceQuery(rows, against=before))
    everything = None
    if question.is_filtered:
        everything = measure_slice(view, source, SliceQuery(RowQuery(*question.after), (), RowQuery(*question.before)))
    fields, directions = fields_of(source.settings), {name: metric.better for name, metric in view.metrics.items()}
    groups = []
    if question.by:
        groups = measure_slice(view, source, SliceQuery(rows, [question.by], before, MAX_GROUPS))["groups"]
        if isinstance(fields[question.by], TextField) and question.metrics:
            metric = question.metrics[0]
            groups.sort(key=lambda group: optimistic_bound(group["summary"]["metrics"][metric], directions[metric]))
        groups.sort(key=lambda group: not group["summary"]["predictions"])
    if _is_new(chosen):
        for against in filter(None, (group["against"] for group in (*chosen["groups"], *groups))):
            against["metrics"] = dict.fromkeys(against["metrics"], UNDEFINED_FIGURE)
    worst = export_rows(question.model, source, rows, "loss" if view.task.has_labels else "ts", MAX_ROWS)
    groupable = [name for name, field in fields.items() if name == field.name and not isinstance(field, IdField)]
    history = _history(view, source, question, chosen)
    listed, outputs, names = worst.as_json(), [*view.task.named_outputs], built_in_names(source.settings)
    return DrillDown(
        question, directions, groupable, chosen, everything, is_new_version, groups, history, listed, outputs, names
    )


def _predictions(summary: Summary) -> int:
    """Returns how many predictions a summary's rows stand for. In a sample, they are more than the rows."""
    return summary.get("estimated_predictions", summary["predictions"])


def _counts(answer: Slice) -> tuple[int, int]:
    """Returns how many rows an ungrouped slice has after and before."""
    (group,) = answer["groups"]
    return group["summary"]["predictions"], group["against"]["predictions"] if group["against"] else 0


def _is_new(answer: Slice) -> bool:
    """Says whether a slice had only stray rows before. Those are often the fault's own first rows."""
    after, before = _counts(answer)
    return before < MIN_ROWS_BEFORE <= after / 3


def _history(view: ModelView, source: RowSource, question: Question, chosen: Slice) -> HistoryCharts | None:
    """Reads both periods in steps, and as much time again after them, in which a recovery would show."""
    if not (matched := sum(_counts(chosen))):
        return None
    since = parse_timestamp(chosen["since"] or "") or 0
    start = max(min(question.before[0], question.after[0]), since)
    end = max(question.before[1], question.after[1])
    end = max(min(2 * end - start, question.now), start + SECOND)
    wanted = (end - start) // max(matched // ROWS_PER_STEP, MIN_STEPS)
    least = max(min(wanted, (question.after[1] - question.after[0]) // MIN_STEPS_AFTER), (end - start) // MAX_STEPS)
    step = next((each for each in _STEPS if each >= least), ceil(least, DAY))
    edges = range(floor(start, step), end + step, step)
    spans = [(low, min(high, end)) for low, high in pairwise(edges)]
    metrics = question.metrics[:MAX_CHARTS]
    timeline = Timeline(spans, step, start, source.mature_until, metrics, [None])
    queries = {CHOSEN: question.rows((edges[0], end))}
    if question.is_filtered:
        queries[EVERYTHING] = RowQuery(edges[0], end)
    time = built_in_names(source.settings)["ts"]
    for name, rows in queries.items():
        track = timeline.tracks[name, None] = {}
        for group in measure_slice(view, source, SliceQuery(rows, [time], limit=len(spans), step=step))["groups"]:
            summary, first = group["summary"], parse_timestamp(group["by"][time].partition(" to ")[0]) or 0
            predictions = _predictions(summary)
            labelled = round(summary["labelled"] * predictions / summary["predictions"])
            track[edges.index(first)] = Step(predictions, labelled, summary["metrics"])
    return HistoryCharts(timeline, CHOSEN, [*queries], alerts=(), limits=(), has_outcomes=bool(metrics))
