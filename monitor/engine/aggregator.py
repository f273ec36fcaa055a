"""Applies a model's join deltas to its buckets, and updates the running statistics about its input.

This is the stage after the join. It owns everything that a `ModelView` shows to the checks and the report: the buckets,
the baselines, when each version served, how mature the labels are, and how steadily events arrive.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from monitor.aggregates.cells import Cells, merge
from monitor.aggregates.deltas import CellDeltas, combine
from monitor.aggregates.statistics import Stat
from monitor.baseline.fits import Fits
from monitor.baseline.placement import Baselines
from monitor.baseline.start import BaselinesState
from monitor.checks.findings import AlertKey, key_codes
from monitor.config.model import LET_THROUGH
from monitor.config.spelling import OTHER
from monitor.core.arrays import Array
from monitor.core.times import DAY, MAX_TIME, MIN_TIME, ceil
from monitor.engine.encoder import Encoder
from monitor.engine.schedule import Clock
from monitor.ingest.batch import NO_TIME, HoldOut
from monitor.join.delta import JoinDelta
from monitor.join.dictionary import Dictionary, Status
from monitor.join.records import received
from monitor.store.buckets import BucketStore
from monitor.store.fits import FitStore
from monitor.store.state import Documents, StateStore
from monitor.tasks.base import with_adjustments
from monitor.tasks.values import value_metric
from monitor.windows.activity import VersionActivity
from monitor.windows.buckets import Buckets, RetentionState
from monitor.windows.health import IngestHealth, offset_notes
from monitor.windows.label_ages import LabelAges, LabelAgeState
from monitor.windows.maturity import Maturity, MaturityState, mature_lookback
from monitor.windows.reference import count_reference
from monitor.windows.selection import Selection, SelectionState
from monitor.windows.view import ModelView


class Aggregator:
    """One model's aggregates.

    `hold_outs` has the model's reference files by version. `longest_window` is the longest window whose buckets must
    be kept. For a day after an edit shortens the longest window, it is still the old, longer value. Without a
    `fit_store`, as in a replay, no fits are stored.
    """

    def __init__(
        self,
        encoder: Encoder,
        bucket_store: BucketStore,
        store: StateStore,
        hold_outs: Mapping[str, HoldOut],
        longest_window: int,
        fit_store: FitStore | None,
    ) -> None:
        self._codebook = codebook = encoder.codebook
        self.settings = settings = codebook.settings
        self._timing = settings.timing
        values = [value_metric(name, code, settings.values[name].better) for name, code in codebook.value_codes.items()]
        self._task = codebook.task
        self.metrics = {metric.name: metric for metric in [*self._task.metrics, *values]}

        self._retention = store.load("kept", RetentionState())
        self._buckets = Buckets(bucket_store, self._retention, self._timing.bucket)
        self._fits = Fits(fit_store, self._buckets) if fit_store else None
        self.activity = store.load("traffic", VersionActivity())
        self.maturity = Maturity(store.load("maturity", MaturityState()), settings, codebook.value_codes)
        self.label_ages: LabelAges | None = None
        if self._task.has_positive_class:
            ages = store.load("label ages", LabelAgeState())
            self.label_ages = LabelAges(ages, settings, self._buckets, self.activity.last)
        self.selection = Selection(store.load("selection", SelectionState()), settings)
        self._watch_what_is_let_through()
        self.health = store.load("pulse", IngestHealth())
        baseline_state = store.load("baselines", BaselinesState())
        if not baseline_state.was_reset:
            encoder.binning.fit_to(events.predictions for file in hold_outs.values() for events in file.events)
        self._references = {
            version: count_reference(file, settings, self.metrics, codebook, encoder.binning)
            for version, file in hold_outs.items()
        }
        self.baselines = Baselines(
            baseline_state, settings, self._buckets, codebook, self._references, self.activity, self._fits
        )

        self.lookback = mature_lookback(settings) + longest_window - self._timing.longest
        """How far behind the clock a mature window can begin. Buckets stay at full resolution for this long."""
        self.end = MAX_TIME
        """In a replay, the end of the last prediction's bucket. No window goes beyond it."""
        self.is_final = False
        """Whether a replay has ended."""
        self._revised = 0.0  # counts the predictions and outcomes that came for time that was already mature

    def apply(self, delta: JoinDelta, clock: int) -> None:
        """Adds a delta's cells to the buckets, and records its events' times. `clock` is the model's clock."""
        # The times are recorded first: the baselines must pin their buckets before the cells arrive.
        if len(delta.predictions):
            self._track_predictions(delta.predictions, clock)
        if len(delta.outcomes):
            self._track_outcomes(delta.outcomes, delta.late_outcomes, clock)
        if delta.sampled_cells and self.baselines.inputs:
            self.baselines.inputs.revise()
        self._add_cells(combine([*delta.cells, *delta.sampled_cells]))

    def expire(self, confirmed: int) -> None:
        """Rolls up and deletes old buckets, as of the model's confirmed clock."""
        self._buckets.expire(min(confirmed, self.end), self.lookback, self.settings.retention)
        if self.label_ages:
            self.label_ages.keep_buckets(min(confirmed, self.end), self.maturity.state.until)

    def read_arrivals(self, start: int, end: int) -> Cells:
        """Returns the cells that count the predictions of a range of event time, and their outcomes' delays."""
        return self._buckets.read_statistics((Stat.PREDICTIONS, Stat.UNLABELLABLE, Stat.DELAY), start, end)

    def update_maturity(self, clock: Clock) -> None:
        self.maturity.update(self.read_arrivals, clock.time, clock.confirmed)

    def update_selection(self, view: ModelView) -> None:
        """Learns which predictions get a label. The adjustments may change as a result, which outdates the view."""
        self.selection.update(view, self.activity.first)
        self._watch_what_is_let_through()

    def _watch_what_is_let_through(self) -> None:
        """Adds LET_THROUGH to the default watched metrics, once the model is known to block its flagged cases."""
        settings = self.settings
        if self.selection.state.blocked_from is not None and settings.checks.metrics is None:
            checks = settings.checks.model_copy(update={"metrics": (*settings.watched, LET_THROUGH)})
            self.settings = settings.model_copy(update={"checks": checks})

    def view(self, clock: Clock) -> ModelView:
        """Returns a read-only view, which is valid until the next delta is applied."""
        mature_until = self.maturity.state.until
        adjustments = tuple(self.selection.adjustments(self._codebook.marks_unlabellable))
        references = self._codebook.reference_groups
        return ModelView(
            settings=self.settings,
            task=with_adjustments(self._task, adjustments, references) if adjustments or references else self._task,
            timing=self._timing,
            metrics=self.metrics,
            codebook=self._codebook,
            buckets=self._buckets,
            health=self.health,
            clock=clock.time,
            confirmed=clock.confirmed,
            now=self.end if self.is_final else min(ceil(clock.time, self._timing.bucket), self.end),
            mature_until=None if mature_until is None else min(mature_until, self.end),
            retired=self.activity.retired(clock.time, self._timing.shortest),
            new_versions=self.activity.new_versions,
            references=self._references,
            revised=self._revised,
            blocks=self.selection.blocks,
            is_final=self.is_final,
            label_ages=self.label_ages,
        )

    def notes(self, clock: int) -> Iterator[str]:
        """Yields notes on predictions that the baseline leaves out, and on timestamps that are steadily off."""
        yield from self.baselines.notes()
        if self.health.predictions.last > clock - self._timing.longest:
            yield from offset_notes(np.array(self.health.offsets.latest, np.int64), self._timing)

    def recycle_codes(self, clock: Clock, firing: Iterable[AlertKey]) -> None:
        """Retires the versions and segment values that have lost their place, so that their codes can be reused.

        A value's totals are first merged into `__other__`. Its code is freed later, once no bucket refers to it (see
        `join.dictionary`). A version or a value that has a firing alert is left alone.
        """
        view, versions, segments = self.view(clock), self._codebook.versions, self._codebook.segments
        alerting = [key_codes(view, key) for key in firing]
        segments.make_room((clock.confirmed - self.settings.retention) // DAY - 1)
        merged_versions = _mark_merged(versions, view, {version for version, _ in alerting})
        merged_segments = _mark_merged(segments, view, {segment for _, segment in alerting})
        if merged_versions or merged_segments:
            total = view.total()
            for version, count in zip(total.versions.tolist(), total.predictions.tolist(), strict=True):
                if version in merged_versions:
                    versions[merged_versions[version]].merged += round(count)
            self._buckets.recode_total(merged_versions, merged_segments)
        if merged_versions:
            self.activity.remove(merged_versions)
        self._release_codes()

    def rewind(self, now: int) -> None:
        """Moves every stored time that is after `now` back to `now`."""
        for part in (self._retention, self.activity, self.maturity, self.health, self.baselines):
            part.rewind(now)
        if self.label_ages:
            self.label_ages.state.rewind(now)

    def save(self) -> Documents:
        """Writes the changes to the buckets and the fits, and returns the documents to store."""
        self._buckets.save()
        if self._fits:
            self._fits.save()
        return {
            "kept": self._retention,
            "traffic": self.activity,
            "maturity": self.maturity.state,
            "selection": self.selection.state,
            "pulse": self.health,
            "baselines": self.baselines.state,
            **({"label ages": self.label_ages.state} if self.label_ages else {}),
        }

    def _track_predictions(self, predictions: Array, clock: int) -> None:
        first_arrival, last_arrival = int(predictions["arrival"][0]), int(predictions["arrival"][-1])
        received_at = received(predictions)
        self.activity.record(predictions, self._timing.shortest)
        self.baselines.record_predictions(predictions, max(clock, first_arrival))
        self.health.predictions.record(np.sort(received_at), self._timing)
        self.health.offsets.record(predictions["ts"] - received_at)
        self.maturity.record_predictions(len(predictions), first_arrival, last_arrival)

    def _track_outcomes(self, outcomes: Array, late: int, clock: int) -> None:
        received_at = np.sort(received(outcomes))
        self.health.outcomes.record(received_at, self._timing)
        self.health.record_late(len(outcomes), late, clock, self._timing)
        # An outcome with no timestamp may belong to any prediction, even the first.
        times = np.where(outcomes["ts"] == NO_TIME, min(self.activity.first, clock), outcomes["ts"])
        self.baselines.record_outcomes(times)
        self.maturity.record_outcomes(int(received_at[-1]))

    def _add_cells(self, deltas: CellDeltas) -> None:
        self.baselines.count_late_events(deltas)
        mature_until = self.maturity.state.until
        if mature_until is not None and len(deltas) and deltas.first < mature_until:
            mature = deltas.between(MIN_TIME, mature_until).cells().overall()
            self._revised += abs(mature.total(Stat.PREDICTIONS)) + abs(mature.total(Stat.DELAY))
        self._buckets.add(deltas)
        if self.label_ages:
            self.label_ages.add(deltas)

    def _release_codes(self) -> None:
        """Frees the codes of merged values that no bucket and no baseline refers to any more."""
        buckets, dictionaries = self._buckets, (self._codebook.versions, self._codebook.segments)
        expired = [_expired_codes(dictionary, buckets.kept_since) for dictionary in dictionaries]
        if any(expired):
            buckets.compact()
            pinned = merge(
                buckets.read(pin.start, pin.end, segments=True, pinned=True) for pin in buckets.pins.values()
            )
            for dictionary, codes, in_use in zip(
                dictionaries, expired, (pinned.versions, pinned.segments), strict=True
            ):
                for code in np.setdiff1d(np.array(codes, np.int64), in_use).tolist():
                    dictionary.release(code)


def _mark_merged(dictionary: Dictionary, view: ModelView, keep: Collection[int]) -> dict[int, int]:
    """Marks as merged the displaced values that no id or window refers to, except for the codes in `keep`.

    Returns a map from each marked value's code to the code of its `__other__`.
    """
    today = view.confirmed // DAY
    settled_day = min(view.confirmed - mature_lookback(view.settings), view.end("mature")) // DAY
    due = {
        code: entry
        for code, entry in dictionary.items()
        if entry.status is Status.DISPLACED
        and entry.needed_until <= today
        and entry.day < settled_day
        and code not in keep
    }
    for entry in due.values():
        entry.status = Status.MERGED
    return {code: dictionary.add(entry.field, OTHER) for code, entry in due.items()}


def _expired_codes(dictionary: Dictionary, kept_since: int) -> list[int]:
    """Returns the codes of the merged values that were last seen before the day of the oldest bucket."""
    oldest_day = kept_since // DAY
    return [code for code, entry in dictionary.items() if entry.status is Status.MERGED and entry.day < oldest_day]
