"""Finds the cells of a period or a version in a model's buckets and totals, and refuses if they cannot be separated.

A removal is refused in three cases. An edge of the period may split a bucket. The period may reach into time whose
buckets have expired, so that only the total has its predictions. And a version may have been pooled as `__other__`.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.cells import Cells
from monitor.aggregates.statistics import Stat
from monitor.config.spelling import OTHER, canonical_text
from monitor.core.arrays import Bools, Ints
from monitor.core.errors import UserError
from monitor.core.times import DAY, MAX_TIME, MIN_TIME, ceil, floor, format_duration, iso
from monitor.engine.forget.joins import StoredJoins
from monitor.join.dictionary import Dictionary, Status
from monitor.join.scope import Scope
from monitor.windows.activity import VersionActivity
from monitor.windows.buckets import Buckets
from monitor.windows.removal import RemovedTraffic, read_unexpired, remove_from_buckets, split_bucket
from monitor.windows.view import ModelView

MAX_VERSIONS_LISTED = 20


def in_stored_spelling(scope: Scope, versions: Dictionary) -> Scope:
    """Returns the scope with its version spelt as it is stored. Raises UserError unless that has sums of its own."""
    if scope.version is None:
        return scope
    own = [entry.text for _, entry in versions.items() if entry.text != OTHER and entry.status is not Status.MERGED]
    for text in sorted(own, key=lambda text: text != scope.version):
        if canonical_text(text) == canonical_text(scope.version):
            return replace(scope, version=text)
    known = f"the versions are {', '.join(own[-MAX_VERSIONS_LISTED:])}" if own else "the model has had no prediction"
    if versions.code("", OTHER):
        known += f". To remove a version that is pooled as {OTHER}, forget its period for all versions"
    raise UserError(f"version: no version {scope.version!r} has metrics of its own; {known}.")


def require_whole_buckets(scope: Scope, all_buckets: Iterable[Buckets]) -> None:
    """Raises UserError, with the nearest periods that would do, if an edge splits a bucket in any of `all_buckets`."""
    at_start = at_end = 1
    for buckets in all_buckets:
        buckets.compact()
        at_start = max(at_start, split_bucket(buckets, scope.start) or 1)
        at_end = max(at_end, split_bucket(buckets, scope.end) or 1)
    if at_start == at_end == 1:
        return
    name, edge, length = ("from", scope.start, at_start) if at_start > 1 else ("to", scope.end, at_end)
    choices = _period(floor(scope.start, at_start), ceil(scope.end, at_end))
    if (start := ceil(scope.start, at_start)) < (end := floor(scope.end, at_end)):
        choices += f", which removes more, or {_period(start, end)}, which removes less"
    raise UserError(
        f"{name}: {iso(edge)} splits a stored bucket of {format_duration(length)}. "
        f"The nearest valid period is {choices}."
    )


class TotalsRemoval:
    """A scope's part of one model's cells. Creating it changes nothing, and raises UserError if it cannot be removed.

    The scope's edges must have passed `require_whole_buckets`.
    """

    def __init__(self, view: ModelView, activity: VersionActivity, scope: Scope, joins: StoredJoins) -> None:
        self._buckets, self._codebook, self._scope = view.buckets, view.codebook, scope
        self._version = 0 if scope.version is None else view.codebook.versions.code("", scope.version) or 0
        self._watched_since = view.health.since
        self._filter = self._of_version if self._version else None
        self._merged = _merged_codes(view.codebook.versions), _merged_codes(view.codebook.segments)
        spans = [span for code, span in activity.versions.items() if self._version in (0, code)]
        self._first = activity.first if not self._version else min((span.first for span in spans), default=MAX_TIME)
        self._last = max((span.last for span in spans), default=MIN_TIME)

        self._require_unpooled_version()
        self._takes_expired, remembered = self._judge_expired(joins)
        counts = remembered + _predictions_by_version(self._removed_from_total())
        self.predictions = {view.codebook.versions[code].text: count for code, count in counts.items()}
        """The number of predictions to remove, by their version."""
        self._require_unmerged_values()

    def traffic(self) -> RemovedTraffic:
        """Returns the predictions by bucket. Call it before anything is removed."""
        cells, scope = self._buckets.by_bucket(_is_prediction_count), self._scope
        cells = cells.where(cells.count > 0)
        is_removed = (cells.starts >= scope.start) & (cells.starts < scope.end)
        if self._version:
            is_removed &= cells.versions == self._version
        first, end = max(scope.start, self._first), min(scope.end, self._last + 1)
        return RemovedTraffic(cells.starts, cells.versions, cells.count, is_removed, self._version, first, end)

    def finish(self) -> Cells:
        """Removes what is left of the scope after the join's own rows were subtracted. Returns the new total."""
        buckets, scope, versions = self._buckets, self._scope, self._codebook.versions
        total = (self._total() - self._removed_from_total()).without_empty()
        for code, count in _predictions_by_version(read_unexpired(buckets, scope.start, scope.end)).items():
            if not self._version and code in self._merged[0]:
                versions[self._merged[0][code]].merged -= count
        remove_from_buckets(buckets, scope.start, scope.end, self._filter)
        buckets.replace_total(total)
        if other := versions.code("", OTHER):
            versions[other].merged = max(min(versions[other].merged, _predictions_by_version(total)[other]), 0)
        return total

    def _of_version(self, cells: Cells) -> Bools:
        chosen: Bools = cells.versions == self._version
        return chosen

    def _total(self) -> Cells:
        return self._buckets.read(MIN_TIME, MAX_TIME, segments=True)

    def _as_in_total(self, start: int, end: int) -> Cells:
        """Reads the unexpired buckets under the codes that the total has, which pools the values that were merged."""
        return read_unexpired(self._buckets, start, end, self._filter).recoded(*self._merged)

    def _expired(self) -> Cells:
        """Returns the part of the total whose buckets have expired, for the scope's versions."""
        total = self._total()
        total = total.where(self._of_version(total)) if self._version else total
        return (total - self._as_in_total(MIN_TIME, MAX_TIME)).without_empty()

    def _removed_from_total(self) -> Cells:
        cells = self._as_in_total(self._scope.start, self._scope.end)
        return cells + self._expired() if self._takes_expired else cells

    def _judge_expired(self, joins: StoredJoins) -> tuple[bool, Counter[int]]:
        """Returns whether the scope takes all that is expired, or else the join's predictions of the expired time."""
        scope, kept_since = self._scope, self._buckets.kept_since
        if scope.start >= kept_since or not _predictions_by_version(self._expired()):
            return False, Counter()
        if scope.start <= self._first and scope.end >= min(kept_since, self._last + 1):
            return True, Counter()
        remembered = joins.count(replace(scope, end=min(scope.end, kept_since)))
        # Format 1 stored no list of the periods whose ids had expired.
        is_listed = self._codebook.settings_versions[0].sums_by_unit or scope.end <= self._watched_since
        if scope.end <= self._first or (is_listed and not remembered.has_expired):
            return False, Counter(remembered.versions.tolist())
        choices = _period(floor(min(self._first, scope.start), DAY), max(scope.end, kept_since))
        if scope.end > kept_since:
            choices += f", which removes more, or {_period(kept_since, scope.end)}, which removes less"
        raise UserError(
            f"from: the buckets before {iso(kept_since)} are past `retention`, so their predictions remain only as "
            f"one total, which cannot be split. The nearest valid period is {choices}."
        )

    def _require_unpooled_version(self) -> None:
        versions, scope = self._codebook.versions, self._scope
        if not self._version or not (other := versions.code("", OTHER)):
            return
        entry = versions[self._version]
        was_pooled = entry.since > max(scope.start, 0) or (entry.status is Status.DISPLACED and versions[other].day > 0)
        is_recent = scope.start >= self._buckets.kept_since and scope.has_period
        cells = read_unexpired(self._buckets, scope.start, scope.end) if is_recent else self._total()
        if was_pooled and _predictions_by_version(cells)[other]:
            since = f", or the version from {iso(ceil(entry.since, DAY))} on" if entry.since else ""
            raise UserError(
                f"version: some predictions of {entry.text} may be pooled as {OTHER}, and cannot be separated from "
                f"other versions. Forget a period for all versions{since}."
            )

    def _require_unmerged_values(self) -> None:
        """Refuses the early predictions of a value that was merged into `__other__`, and then came back.

        The buckets have them under the value's code, and the total has them pooled.
        """
        scope = self._scope
        inside, unexpired = self._as_in_total(scope.start, scope.end), self._as_in_total(MIN_TIME, MAX_TIME)
        excess = (unexpired - self._total()).select(Stat.PREDICTIONS)
        returned = excess.where((excess.count > 0) & np.isin(excess.keys, inside.keys))
        for version, segment in zip(returned.versions.tolist(), returned.segments.tolist(), strict=True):
            entries = [self._codebook.versions[version], *([self._codebook.segments[segment]] if segment else [])]
            if (entry := max(entries, key=lambda each: each.since)).since > max(scope.start, 0):
                raise UserError(
                    f"The early predictions of the {entry.field or 'version'} {entry.text} are pooled as {OTHER} "
                    f"in the totals. Forget a period from {iso(ceil(entry.since, DAY))} on, or the whole model."
                )


def _merged_codes(dictionary: Dictionary) -> dict[int, int]:
    """Maps the code of each merged value to that of its `__other__`."""
    merged = {code: entry for code, entry in dictionary.items() if entry.status is Status.MERGED}
    return {code: dictionary.code(entry.field, OTHER) or code for code, entry in merged.items()}


def _predictions_by_version(cells: Cells) -> Counter[int]:
    counted, counts = cells.overall().select(Stat.PREDICTIONS), Counter[int]()
    for version, count in zip(counted.versions.tolist(), counted.count.tolist(), strict=True):
        counts[version] += round(count)
    return +counts


def _is_prediction_count(cell_keys: Ints) -> Bools:
    chosen: Bools = (keys.statistic_of(cell_keys) == Stat.PREDICTIONS.code) & (keys.segment_of(cell_keys) == 0)
    return chosen


def _period(start: int, end: int) -> str:
    return f"from {iso(start)} to {iso(end)}"
