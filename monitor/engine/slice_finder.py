"""Gives a model's firing drops their slices and examples, from its stored rows.

The pipeline calls `SliceFinder.update` after the checks and before it notifies, so the first notification has them.
This file decides which alerts are searched and when, and which rows count as the normal past. `rows.explain` does the
search. All times are event times.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np

from monitor.alerting.alert import Alert, Slice
from monitor.alerting.incidents import incidents_of
from monitor.alerting.tracker import AlertTracker
from monitor.baseline.period import RECENT_DAYS, SEARCHED_DAYS, Baseline
from monitor.checks.findings import EARLY_DROP, METRIC_DECAY, Suspect
from monitor.checks.isolation import CheckIsolation
from monitor.rows.explain import Explainer
from monitor.rows.filters import version_condition
from monitor.rows.reader import CommittedRows, Rows, RowSelection
from monitor.rows.scan import with_absent_outcomes
from monitor.rows.store import RowStore
from monitor.store.database import STORE_ERRORS
from monitor.windows.view import ModelView

MAX_ALERTS = 4
"""Only an incident's most important drops are searched."""
MAX_ROWS, MAX_NUMBERS = 150_000, 3_000_000
"""The latest rows of each period are read, up to this many, and up to this many outputs and fields in all."""
MIN_OWN_PAST = 500
"""A version with fewer rows in the past is compared with the past of all versions."""


@dataclass(frozen=True)
class SliceFinder:
    view: ModelView
    rows: RowStore | CommittedRows
    baseline: Baseline | None  # the outcomes' baseline, which has the periods of earlier drops

    def update(self, tracker: AlertTracker, isolation: CheckIsolation) -> None:
        """Searches for the alerts that are due. A search that fails is logged, and is not repeated until it is due."""
        drops = [alert for alert in tracker.firing_alerts.values() if self._can_search(alert)]
        together = defaultdict(list)
        for alert in _due(drops):
            end = _period(alert)[1]
            together[alert.incident, alert.key.name, end].append(alert)
            tracker.amend(msgspec.structs.replace(alert, searched_until=end))
        for (incident, name, _), alerts in together.items():
            began = min(_period(alert)[0] for alert in drops if (alert.incident, alert.key.name) == (incident, name))
            for alert in replace(isolation, strict=False).run("slices", partial(self._search, alerts, began)) or ():
                tracker.amend(alert)

    def _can_search(self, alert: Alert) -> bool:
        """Says whether the rows can be compared with a similar past. With early labels, only unadjusted recall can."""
        key = alert.key
        if not (alert.values and key.metric in self.view.metrics and self.view.settings.rows.per_day):
            return False
        if key.metric in self.view.task.ratio_metrics:
            return False  # A ratio is not a mean over rows.
        if key.name == EARLY_DROP:
            return key.metric == "recall" and not self.view.task.adjustments
        return key.name in ("MetricDrop", METRIC_DECAY)

    def _search(self, alerts: Sequence[Alert], began: int) -> list[Alert]:
        """Explains some alerts of one name whose data ends at the same time. They share the rows that are read.

        `began` is the earliest onset in their incident, where the normal past ends.
        """
        view, (onset, end), is_early = self.view, min(map(_period, alerts)), alerts[0].key.name == EARLY_DROP
        past, now = self._read_past(alerts[0], began, is_early), self._read(onset, end, details=True)
        if not is_early:
            past, now = (with_absent_outcomes(rows, view.settings, view.mature_until) for rows in (past, now))
        explained = []
        for alert in alerts:
            key, start = alert.key, _period(alert)[0]
            own_now, own_past = now.take(now.ts >= start), past
            if key.version:
                version = version_condition(key.version)
                own_now, is_own = own_now.take(version.matches(own_now)), version.matches(past)
                own_past = past.take(is_own) if np.count_nonzero(is_own) >= MIN_OWN_PAST else past
            if is_early:
                own_past = _at_same_ages(own_past, view.clock - end, view.clock - start)
            segment = {key.segment: key.value or ""} if key.segment else {}
            found = Explainer(view, view.metrics[key.metric or ""], segment).explain(own_past, own_now)
            alert = msgspec.structs.replace(alert, searched_until=end)
            if found.slices is not None:
                slices = (Slice(tuple(map(Suspect, where, where.values())), *rest) for where, *rest in found.slices)
                alert = alert.with_slices(tuple(slices))
            if found.examples and (found.slices is not None or not alert.slices):
                alert = msgspec.structs.replace(alert, examples=tuple(found.examples))
            explained.append(alert)
        return explained

    def _read_past(self, alert: Alert, onset: int, details: bool) -> Rows:
        """Reads the latest normal rows before the onset. A slow decay is compared with the baseline's own rows."""
        day, baseline = self.view.timing.day, self.baseline
        gaps = [gap for gap in baseline.period.excluded if gap.feature is None] if baseline else []
        start, end = onset - SEARCHED_DAYS * day, onset
        was_drop = any(gap.persisted and gap.start < alert.window_end <= gap.end for gap in gaps)
        if alert.key.name == METRIC_DECAY and not was_drop and baseline:
            start = baseline.period.start
            end = start if baseline.is_reference else min(baseline.period.end, onset)
        # A drop that has persisted is the new normal, so the past begins with it.
        start = max([start, *(gap.start for gap in gaps if gap.persisted and gap.end <= end)])
        gaps = [gap for gap in gaps if not (gap.persisted and gap.end <= end)]
        # This drop's own gap starts up to a day before its onset. Those hours may be all the past of a young model.
        gaps = [gap for gap in gaps if gap.start < onset - day or gap.end <= onset]
        for gap in sorted(gaps, key=lambda gap: -gap.start):
            if gap.start < end <= gap.end:
                end = gap.start
        rows = self._read(max(start, end - RECENT_DAYS * day), end, details)
        is_normal = np.ones(len(rows), bool)
        for gap in gaps:
            is_normal &= (rows.ts < gap.start) | (rows.ts >= gap.end)
        return rows if is_normal.all() else rows.take(is_normal)

    def _read(self, start: int, end: int, details: bool) -> Rows:
        """Reads the latest rows of a period, up to about the limit."""
        settings = self.view.settings
        _, (outputs,) = settings.ml_task.output_dtype(max(settings.k, default=0))
        limit = min(MAX_ROWS, MAX_NUMBERS // (outputs + len(settings.features) + len(settings.segments)))
        start = min(start, end - 1)
        try:
            span = min(self.view.timing.day, end - start)
            while (count := self.rows.count(RowSelection(end - span, end))) < limit and span < end - start:
                span = min(4 * span, end - start)
            return self.rows.read(end - self._span_within(limit, count, span, end), end, details=details)
        except STORE_ERRORS as error:
            if isinstance(self.rows, RowStore):
                raise  # The writer's own transaction may be broken.
            raise RuntimeError("The shards' rows cannot be read") from error

    def _span_within(self, limit: int, count: int, span: int, end: int) -> int:
        """Shortens a span that has `count` rows, unless that would leave hardly any, as after a daily batch."""
        if count <= limit:
            return span
        shorter = span * limit // count
        return shorter if self.rows.count(RowSelection(end - shorter, end)) >= limit // 10 else span


def _due(drops: Sequence[Alert]) -> Iterator[Alert]:
    """Yields the new drops, and those that have lasted twice as long as when they were last searched."""
    for incident in incidents_of(drops):
        for alert in incident.ranked_alerts[:MAX_ALERTS]:
            assert alert.values
            (onset, end), last = _period(alert), alert.searched_until
            # The rows of a drop that is nearly over would only dilute what was found.
            goes_on = alert.recovering_since is None and 2 * alert.values.latest.size > alert.values.first.size
            if last is None or (goes_on and end > last and end - onset >= 2 * (last - onset)):
                yield alert


def _period(alert: Alert) -> tuple[int, int]:
    """Returns a drop's onset, and the end of its latest data."""
    assert alert.values
    return alert.values.latest.onset, alert.values.window_end


def _at_same_ages(past: Rows, youngest: int, oldest: int) -> Rows:
    """Hides the labels that would not have come yet, if each row had an age drawn evenly from this range."""
    assert past.outcome_ts is not None
    age = youngest + (past.key % np.uint64(max(oldest - youngest, 1))).astype(np.int64)
    return replace(past, label=np.where(past.outcome_ts <= past.ts + age, past.label, np.nan))
