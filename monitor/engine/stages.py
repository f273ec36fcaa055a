"""Loads one model's stages from the database, saves them, and shows them to readers. `pipeline` runs them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from monitor.alerting.alert import Alert
from monitor.alerting.notification_log import Router
from monitor.alerting.tracker import AlertTracker, TrackerState
from monitor.checks.arrivals import RejectCounts
from monitor.checks.isolation import CheckIsolation
from monitor.checks.runner import CheckFigures, CheckRunner
from monitor.config.model import ModelSettings
from monitor.core.times import MIN_TIME, iso
from monitor.engine.aggregator import Aggregator
from monitor.engine.delayed_settings import load_delayed_settings
from monitor.engine.encoder import Encoder
from monitor.engine.inbox import Inbox
from monitor.engine.loans import follow_codes
from monitor.engine.resets import Resets, restore_bins
from monitor.engine.schedule import Schedule, load_clock
from monitor.engine.specs import ModelSpec
from monitor.experiments.aggregator import ModelContext
from monitor.experiments.experiment_set import ExperimentSet, configure_experiments
from monitor.experiments.state import ExperimentSetState, experiment_owner
from monitor.join.codebook import Codebook
from monitor.join.joiner import Joiner, JoinStats
from monitor.join.records import prediction_dtype
from monitor.rows.reader import CommittedRows
from monitor.rows.store import RowStore
from monitor.store.buckets import BucketStore, delete_owner
from monitor.store.database import Database
from monitor.store.fits import FitStore
from monitor.store.state import StateStore
from monitor.windows.view import ModelView


@dataclass
class ShardJoinStats:
    """The join gauges that each shard of a cluster last reported for a model."""

    by_shard: dict[int, JoinStats] = field(default_factory=dict)


class ModelStages:
    """One model's stages. Creating them only reads the database, and `open` must follow.

    A model that is `sharded` belongs to a cluster's evaluator. It has no joiner, no inbox and no row store.
    """

    def __init__(
        self, name: str, spec: ModelSpec, database: Database, router: Router, isolation: CheckIsolation, sharded: bool
    ) -> None:
        configured, hold_outs, experiments = spec.settings, spec.hold_outs, spec.experiments
        self.name, self._database, self._sharded = name, database, sharded
        self.timing = configured.timing
        self._store = store = StateStore(database, name)
        self.clock = clock = load_clock(store)
        self.schedule = Schedule(clock, self.timing, configured.alerts)
        self._delayed = load_delayed_settings(store, name, configured, clock.confirmed)
        settings = self._delayed.applied_to(configured)
        self._experiment_state = running = store.load("experiments", ExperimentSetState())
        self._deleted = configure_experiments(running, experiments, settings, clock.last_event, clock.confirmed)
        self.codebook = Codebook(name, settings, store, max(running.slots, default=-1) + 1)

        self.encoder = Encoder(name, self.codebook, database, running)
        self._shard_stats = store.load("censuses", ShardJoinStats())
        buckets, fits = BucketStore(database, name), FitStore(database, name) if database.durable else None
        self.aggregator = aggregator = Aggregator(
            self.encoder, buckets, store, hold_outs, self._delayed.longest_window, fits
        )
        context = ModelContext(name, settings, self.codebook, aggregator.metrics, database)
        self.experiments = ExperimentSet(running, context)
        self.isolation = isolation
        self.checks = CheckRunner(settings, aggregator.baselines, isolation, store)
        self.alert_state = store.load("alerts", TrackerState())
        self.alerts = AlertTracker(name, self.alert_state, self.timing.longest, router, self.timing.day, settings.tags)
        self.resets = Resets(store, self.view().buckets.pins)
        aggregator.baselines.update(self.view())

    def open(self) -> None:
        """Loads the stages that the lender of a model keeps, and deletes what the settings no longer allow."""
        name, database, codebook = self.name, self._database, self.codebook
        for experiment in self._deleted:
            delete_owner(database, experiment_owner(name, experiment))
        self._joiner = None if self._sharded else Joiner(name, codebook, database, self._store, self.clock.confirmed)
        self.row_store = None if self._sharded else RowStore(name, codebook, database)
        self.rows = self.row_store or CommittedRows(database, name, codebook.settings)
        """Reads the joined rows. In a cluster, the shards keep them, and may be ahead of this process."""
        self.inbox: Inbox | None = None
        if self._joiner and self.row_store:
            dtype = prediction_dtype(codebook.settings, codebook)
            self.inbox = Inbox(name, database, self._joiner, dtype, self.row_store.offer)

    def succeed(self, old: "ModelStages") -> bool:
        """Adopts the codes that `old` has stored while this model was loading. Save `old` first, and `open` afterwards.

        Returns False if the codes cannot be adopted. This model must then be dropped and loaded again.
        """
        loaded_from, self._store = self._store, StateStore(self._database, self.name)
        if not follow_codes(self.encoder, loaded_from, self._store):
            return False
        self.encoder = Encoder(self.name, self.codebook, self._database, self._experiment_state, old.encoder.traffic)
        return True

    def _save_stages(self) -> None:
        if self.inbox and self.clock.last_event == MIN_TIME and not self.inbox.has_events:
            # A model that has had no event stores no codebook, so that any of its settings may still change. A cluster
            # cannot wait, since its forwarders need the codebook for the first event.
            self._store.save({"alerts": self.alert_state, "pulse": self.aggregator.health})
            return
        join = self._joiner.save(self.clock.confirmed) if self._joiner else {"censuses": self._shard_stats}
        self.encoder.binning.save(self.clock.time)
        aggregates = self.aggregator.save()
        self.experiments.save()
        if self.row_store:
            self.row_store.save(min(self.clock.confirmed, self.aggregator.end))
        own = {
            "clock": self.clock,
            "delayed settings": self._delayed,
            "experiments": self._experiment_state,
            "alerts": self.alert_state,
            **self.resets.save(),
        }
        self._store.save({**own, **self.codebook.documents, **join, **aggregates, **self.checks.save()})

    # Reading

    @property
    def settings(self) -> ModelSettings:
        """The settings in force. They differ from the configured ones for a day after a destructive edit."""
        return self.aggregator.settings

    @property
    def joiner(self) -> Joiner | None:
        """The model's join, or None in a cluster, whose shards have it."""
        return self._joiner

    def view(self) -> ModelView:
        return self.aggregator.view(self.clock)

    def check_figures(self, view: ModelView, has_times: bool) -> CheckFigures:
        """Returns what the checks see in a view, for the report to show."""
        return self.checks.figures(view, has_times)

    def notes(self) -> Iterator[str]:
        """Yields the report's notes on delayed edits, on producers whose clocks are off, and on deleted rows."""
        yield from self._delayed.notes()
        yield from self.experiments.notes()
        yield from self.aggregator.notes(self.clock.time)
        if (trimmed_until := self.rows.summary().trimmed_until) is not None:
            yield (
                f"rows from before {iso(trimmed_until)} were deleted early, since all models' rows reached "
                "`rows_disk`. Metrics and alerts are not affected. Raise `rows_disk`, or lower `rows.per_day`."
            )

    # Changes that no event brings

    def reset_baseline(self, start: int | None, end: int | None) -> tuple[list[Alert], bool]:
        """Accepts a period as the new baseline. Raises UserError, having changed nothing.

        Returns the alerts that ended, and whether the model must be saved and loaded again to fit new bins.
        """
        view = self.view()
        baselines, memories = self.aggregator.baselines.copy(view), self.checks.copy_memories()
        reset = self.checks.reset_baselines(view, self.alerts.firing, start, end)
        ended = self.alerts.end(reset.accepted, self.clock.time, "accepted")
        incidents = tuple(dict.fromkeys(alert.incident for alert in ended))
        self.resets.add(self.clock.time, incidents, baselines, memories, dict(self.codebook.feature_codes))
        return ended, reset.has_new_bins

    def undo_reset(self, number: int | None) -> None:
        """Restores what the latest reset replaced. Raises UserError, having changed nothing.

        The caller must then save and reload. Alerts that the reset ended fire anew, if their cause is still there.
        """
        saved, view = self.resets.pop(number), self.view()
        ended_alerts = bool(saved.reset.incidents)
        self.aggregator.baselines.restore(saved.baselines, view, ended_alerts)
        self.checks.restore_memories(saved.checks, view, saved.reset.time if ended_alerts else None)
        restore_bins(self.codebook.features, saved.feature_codes)

    def count_rejects(self, rejects: RejectCounts, other_events: int) -> None:
        """Records the model's rejects for the check on the reject rate. `other_events` counts its remaining events."""
        rate, span = self.aggregator.health.rejected, self.timing.resolve_after
        rate.record(other_events + rejects.total, rejects.total, self.clock.time, span, rejects.cause)

    @property
    def must_reopen(self) -> bool:
        """Whether the time to undo an edit is over. The edit takes effect when the pipeline is saved and loaded."""
        return self._delayed.is_due(self.clock.confirmed) or self.experiments.is_deletion_due(self.clock.confirmed)

    def rewind(self, now: int) -> None:
        """Moves the stored times back to `now`, after a wrong clock. The caller must then save and reload."""
        for stage in (self.clock, self.aggregator, self.alerts, self.experiments, self.resets):
            stage.rewind(now)
