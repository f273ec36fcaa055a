"""Holds everything that the daemon loads from its database, runs one batch through it, and commits it.

    Source.poll -> Engine.ingest -> outbox -> commit

If a commit fails, the writer drops the `LoadedState` and loads a new one. A reload changes only what it must.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import perf_counter

from monitor.alerting.receivers.grafana import GRAFANA
from monitor.alerting.routing import KnownReceivers
from monitor.checks.config_files import check_files, summary
from monitor.checks.disk import DiskWatch
from monitor.checks.findings import Breach
from monitor.checks.isolation import CheckIsolation
from monitor.config.settings import Settings
from monitor.core.times import MIN_TIME, MINUTE, WallClock
from monitor.engine import commands
from monitor.engine.counts import Answer
from monitor.engine.engine import Engine
from monitor.engine.forget.request import ForgetRequest, Forgotten
from monitor.engine.pipeline import StepResult
from monitor.ingest.batch import Batch, Records, References, Reject
from monitor.runtime.daemon.background import Background
from monitor.runtime.daemon.backlog import Uncommitted
from monitor.runtime.daemon.health import Health
from monitor.runtime.daemon.included import LAST_GOOD
from monitor.runtime.daemon.lost_commits import CommitCounter
from monitor.runtime.daemon.outbox import fill_outbox
from monitor.runtime.daemon.reload import Reload
from monitor.runtime.daemon.source import DirectSource, Input, OpenSource, SourceContext
from monitor.store.cluster import read_metadata
from monitor.store.database import Database
from monitor.store.logs import remove_from_outbox
from monitor.store.state import StateStore

log = logging.getLogger(__name__)

LOG_REJECTS_EVERY = MINUTE
MAX_COMMIT_INTERVAL = 10 * MINUTE
"""The stored time must be recent, or the next start would look like a leap of the clock."""
MAX_INBOX_FOR_KAFKA, MAX_INBOX_FOR_REQUESTS = 250_000, 500_000
"""While the inboxes' load is this high, Kafka is not read, and requests with events wait. See `Inbox.load`."""


@dataclass(frozen=True)
class DaemonContext:
    """The parts of a daemon that outlive a `LoadedState`."""

    database: Database
    clock: WallClock
    health: Health
    disk: DiskWatch
    open_source: OpenSource
    wake: Callable[[], None]  # asks the writer to take a step


class LoadedState:
    """The engine, its source and its receivers. Only the writer's thread may use this object.

    Loading raises UserError if the stored state cannot be continued under these settings.
    """

    def __init__(self, settings: Settings, references: References, context: DaemonContext, requests: int = 0) -> None:
        self.requests = requests
        """The number of the latest request or command. The count continues when the state is loaded again."""
        self.settings, self.references = settings, references
        self.database = database = context.database
        self.clock = context.clock
        self.changed = False
        """Whether there is something to commit."""
        self.uncommitted = Uncommitted()
        self._health, self._disk = context.health, context.disk
        self._rejects_logged_at = MIN_TIME
        if sharded := settings.cluster is not None:
            # Loading may extend the codebooks, so the other workers must not change them before the commit below.
            read_metadata(database, lock=True)

        self._store = store = StateStore(database)
        self._receivers = store.load("receivers", KnownReceivers())
        self._configure_receivers()
        self._note_files()

        isolations = {name: self._isolation_of(name) for name in settings.models}
        routes, models = self._receivers.routes, settings.daemon_models
        self.engine = Engine(
            models,
            database,
            routes,
            references,
            settings.experiments,
            isolations,
            sharded,
            settings.rows_disk,
            settings.files.suspended,
        )
        # A cluster's forwarders take its events, so its evaluator keeps nobody waiting.
        self.background = Background(database, self._health, context.wake, lends=not sharded)
        self.engine.checks_in_place, self.engine.recall = self.background.checks_in_place, self.background.recall
        self._last_input: Input | None = None
        self._health.isolations = isolations
        self.engine.alerting.notification_log.forget_other_alertmanagers(self._alertmanagers)
        self._commits = store.load("commits", CommitCounter())
        if database.is_local:
            self._commits.compare_with_file(database.folder)
        self.source = context.open_source(
            SourceContext(settings, self.engine, database, store, self.clock, context.wake)
        )
        if sharded:
            self.commit()

    @property
    def counted_requests(self) -> int:
        """The number up to which the events of all requests have been counted."""
        oldest = self.engine.oldest_request
        return self.requests if oldest is None else oldest - 1

    @property
    def has_room(self) -> bool:
        """Whether the inboxes can take more requests."""
        return self.engine.inbox_load < MAX_INBOX_FOR_REQUESTS

    def begin_reload(self, settings: Settings, references: References) -> Reload:
        """Commits the models that the settings change, for the returned reload to load. No model may be lent."""
        reload = Reload(self.engine, settings, references, {name: self._isolation_of(name) for name in settings.models})
        if reload.replaced:
            for model in reload.replaced.values():
                model.save()
            self.commit()
        return reload

    def finish_reload(self, reload: Reload) -> None:
        """Puts the settings of a loaded reload in force. No model may be lent.

        Raises UserError, having changed nothing, if a model's stored state cannot be continued.
        """
        assert isinstance(self.source, DirectSource), "a cluster's worker starts its evaluator again instead"
        engine, settings, specs, loaded = self.engine, reload.settings, reload.specs, reload.pipelines()
        self.settings, self.references, self.changed = settings, reload.references, True
        self._configure_receivers()
        self._note_files()
        engine.reconfigure(specs, loaded, self._receivers.routes, settings.rows_disk, settings.files.suspended)
        engine.alerting.notification_log.forget_other_alertmanagers(self._alertmanagers)
        self._health.isolations = {name: model.isolation for name, model in engine.models.items()}
        self.source.reconfigure(settings)
        self._last_input = None  # It lacks the watermarks of the models that now catch up.

    def close(self) -> None:
        """Stops reading, and drops what is not committed."""
        self.source.close()
        self.background.close()
        self.database.rollback()

    def notes(self) -> Iterator[str]:
        """Yields the report's notes on wrong files, lost input, lost commits and a doubted clock."""
        yield from map(summary, self.settings.files.wrong)
        yield from self.source.notes()
        yield from self._commits.notes()

    def catch_up(self) -> None:
        """Takes what the source has brought, unless the inboxes are full, and moves the models' clocks on."""
        if (last := self._last_input) and self.engine.inbox_load >= MAX_INBOX_FOR_KAFKA:
            self._process(replace(last, wall=self.clock.now()))
        else:
            self._process(self.source.poll())

    def settle(self, models: Collection[str]) -> None:
        """Catches up, and empties these models' inboxes by running their checks on this thread. None may be lent."""
        with self._checking_in_place(models):
            self.catch_up()

    def post(self, records: Records) -> tuple[Answer, list[Reject]]:
        """Takes the events of one HTTP request, and returns what became of them."""
        assert isinstance(self.source, DirectSource), "in a cluster, the forwarders take the requests"
        received = self.source.receive(records)
        rejects = received.batch.rejects
        self.requests += 1
        self.background.note_request()
        statuses = self._process(received, self.requests).answer
        return Answer(waiting=received.batch.waiting).add(statuses, rejects), rejects

    def reset_baseline(self, model: str, start: int | None, end: int | None) -> int:
        """Accepts a period as a model's new baseline, and returns how many alerts ended."""
        self.source.lock_codebooks()
        ended = commands.reset_baseline(self.engine, model, start, end)
        self.changed = True
        return ended

    def undo_reset(self, model: str, number: int | None) -> None:
        """Restores the baseline that a model had before its latest reset."""
        self.source.lock_codebooks()
        commands.undo_reset(self.engine, model, number)
        self.changed = True

    def forget(self, request: ForgetRequest, confirm: bool) -> Forgotten:
        """Returns what a request would remove, and removes it if `confirm` is set."""
        self.settle([request.model])
        self.changed = True  # Even a plan saves the model and compacts its buckets.
        if confirm and self.source.has_events_in_transit(request.model):
            # The plan is tried first, so that a refused request leaves the source undisturbed.
            commands.forget(self.engine, request, confirm=False)
            with self._checking_in_place([request.model]):
                for step_input in self.source.drain(request):
                    self._process(step_input)
        forgotten = commands.forget(self.engine, request, confirm)
        if confirm:
            self.source.forget(request)
        return forgotten

    def commit(self, delivered: Collection[int] = ()) -> None:
        """Makes events, offsets, alerts and the outbox durable together. `delivered` has the outbox ids to remove."""
        began, database = perf_counter(), self.database
        # 1. Remove the delivered notifications from the outbox. New ones were added as they arose.
        if delivered:
            remove_from_outbox(database, delivered)
        # 2. Write the source's progress, the receivers' state and the number of this commit.
        self._commits.count(self.clock.now())
        documents = {"commits": self._commits, "receivers": self._receivers}
        self._store.save({**self.source.save(), **documents})
        # 3. Write the records, buckets and documents of the models that have changed.
        self.engine.save(resting_too=False)
        # 4. Commit. A crash before this point loses all of the above, and Kafka's events are then read again.
        database.commit()
        self.changed, self.uncommitted = False, Uncommitted()
        # 5. Record the commit outside the database: in the file that shows a lost commit, and in Kafka's offsets.
        if database.is_local:
            self._commits.write_file(database.folder)
        self.source.on_commit()
        self._health.commits.observe(perf_counter() - began)

    @contextmanager
    def _checking_in_place(self, models: Collection[str]) -> Iterator[None]:
        """During the block, runs these models' due checks on this thread, so that their inboxes are emptied."""
        policy = self.engine.checks_in_place
        self.engine.checks_in_place = lambda model, is_live: model.name in models or policy(model, is_live)
        try:
            yield
        finally:
            self.engine.checks_in_place = policy

    def _note_files(self) -> None:
        """Stores the definitions that are now the last good ones, and has the next step alert on the wrong files."""
        if (last_good := self.settings.files.last_good).definitions:
            self._store.save({LAST_GOOD: last_good})
        self._are_files_checked = False

    def _configure_receivers(self) -> None:
        receivers = self.settings.receivers
        self._alertmanagers = {name: each.labels for name, each in receivers.items() if each.kind == "alertmanager"}
        others = {name: each.labels for name, each in receivers.items() if name not in self._alertmanagers}
        names = [*receivers, GRAFANA] if self.settings.grafana else [*receivers]
        self._receivers.configure(names, others, self.database)

    def _isolation_of(self, model: str) -> CheckIsolation:
        """Returns an isolation for a new pipeline. The counts of failed checks are the process's, and carry over."""
        return replace(self._health.isolations.get(model) or CheckIsolation(model), failing={})

    def _process(self, step_input: Input, request: int | None = None) -> StepResult:
        """Runs the engine and the check of the disk, and puts the resulting notifications in the outbox."""
        engine, wall, lifted_before = self.engine, step_input.wall, self.engine.silences.lifted
        result = engine.ingest(
            step_input.batch,
            step_input.watermark,
            wall,
            confirmed_until=step_input.confirmed_until,
            deltas=step_input.deltas,
            request=request,
            own_watermarks=step_input.own_watermarks,
        )
        self.uncommitted.add(step_input.batch)
        self._last_input = replace(step_input, batch=Batch(), deltas={}, needs_commit=False)
        self.changed |= bool(result.statuses.total())
        self.changed |= step_input.needs_commit or wall - self._commits.time > MAX_COMMIT_INTERVAL
        self.changed |= engine.silences.lifted != lifted_before
        self.changed |= self._receivers.expire(wall, step_input.confirmed_until, self.database)
        result.extend(self._check_disk(wall))
        if not self._are_files_checked:
            result.extend(self._check_files(wall))
        self.changed |= bool(result.records)
        for seconds in result.check_seconds:
            self._health.checks.observe(seconds)
            self._health.last_check, self.changed = wall, True
        self.changed |= fill_outbox(engine, self.settings, self._alertmanagers, result, wall)
        if step_input.batch.rejects and wall >= self._rejects_logged_at + LOG_REJECTS_EVERY:
            self._rejects_logged_at, first = wall, step_input.batch.rejects[0]
            log.warning("Rejected an event (%s): %s. /v1/rejects lists the latest", first.origin, first.detail)
        return result

    def _check_disk(self, wall: int) -> StepResult:
        usage, own_alerts = self.database.disk_usage(), self.engine.alerting.own_alerts
        self._health.disk_free = usage.free
        firing_before = set(own_alerts.firing)
        result = self.engine.alerting.record_own_findings([*self._disk.check(usage, wall, own_alerts.firing)], wall)
        self.changed |= set(own_alerts.firing) != firing_before
        return result

    def _check_files(self, wall: int) -> StepResult:
        own_alerts = self.engine.alerting.own_alerts
        findings = [*check_files(self.settings.files.wrong, wall, own_alerts.firing)]
        own_alerts.restate(finding for finding in findings if isinstance(finding, Breach))
        self._are_files_checked = True
        self.changed |= bool(findings)
        return self.engine.alerting.record_own_findings(findings, wall)
