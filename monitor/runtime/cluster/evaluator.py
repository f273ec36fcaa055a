"""Feeds the engine of a cluster's evaluator with the shards' outputs. `election` chooses the evaluator."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import msgspec

from monitor.core.errors import UserError
from monitor.core.times import MIN_TIME, MINUTE, iso
from monitor.engine.forget.request import ForgetRequest
from monitor.ingest.batch import Batch
from monitor.ingest.kafka.client import ClientError
from monitor.ingest.kafka.connection import Connection, SourceCheckpoint
from monitor.join.delta import JoinDelta, merge_deltas
from monitor.join.records import prediction_dtype
from monitor.runtime.cluster.config import ClusterConfig
from monitor.runtime.cluster.messages import ControlData, ShardOutput
from monitor.runtime.daemon.bookmarks import load_bookmarks
from monitor.runtime.daemon.catch_up import Progress
from monitor.runtime.daemon.checkpoints import CheckpointStore, Losses
from monitor.runtime.daemon.source import Input, SourceContext
from monitor.store.blocks import unpack_deltas
from monitor.store.cluster import fence_shards, has_shard_outputs, read_metadata, take_shard_outputs, update_metadata
from monitor.store.state import Documents

log = logging.getLogger(__name__)

RELOAD_SAMPLES_EVERY = MINUTE
"""The forwarders add to the feature samples without a new codebook revision, so they are reloaded this often."""


class ShuffleLosses(msgspec.Struct):
    """What the cluster's topic has lost before the shards had read it."""

    messages: int = msgspec.field(default=0, name="parcels")
    remade_as: list[str] = []  # the topic's new id, for each time that it was deleted and created again
    noticed_at: int = msgspec.field(default=MIN_TIME, name="found")


class ShardSource:
    """The evaluator's `Source`: the outputs that the shards have left in the database.

    The forwarders add to the codebooks too, so the evaluator changes a codebook only while it has locked the cluster's
    metadata row. It has that lock when the state is loaded, and takes it again for a baseline reset or for maintenance.
    The next commit releases the lock and publishes a new revision of the codebooks.
    """

    reader = None

    def __init__(self, context: SourceContext) -> None:
        self._config = ClusterConfig.from_settings(context.settings)
        self._engine, self._database, self._clock = context.engine, context.database, context.clock
        self._revision, self._has_lock = read_metadata(self._database, lock=True).revision, True
        self._reloaded_at = self._clock.now()
        self._checkpoints = CheckpointStore(self._database, context.store)
        self._shuffle_losses = context.store.load("gaps", ShuffleLosses())
        settings, checkpoint = context.settings, self._checkpoints.latest
        self._bookmarks = load_bookmarks(self._database, context.store, settings, checkpoint)
        self._bookmarks.configure(settings, checkpoint, self._clock.now())
        self._bookmarks.give_up(settings, checkpoint, self._clock.now())
        self._set_start_offsets()

    @property
    def catching_up(self) -> dict[str, Progress]:
        """Always empty. The shards have one clock for all the models, so no model can be behind the others."""
        return {}

    @property
    def losses(self) -> Losses:
        inputs, shuffle = self._checkpoints.losses, self._shuffle_losses
        return Losses(
            inputs.records + shuffle.messages + self._bookmarks.lost, inputs.remade_topics + len(shuffle.remade_as)
        )

    def notes(self) -> Iterator[str]:
        yield from self._checkpoints.notes()
        yield from self._bookmarks.notes(self._engine.models, self._clock.now())
        topic_ids, losses = self._checkpoints.latest.topic_ids, self._shuffle_losses
        yield from (f"Kafka has no topic {name}." for name in self._config.settings.topics if not topic_ids.get(name))
        if losses.messages or losses.remade_as:
            what = "was deleted" if losses.remade_as else f"lost {losses.messages:,} messages"
            yield (
                f"The cluster's topic {self._config.topic} {what} before the shards had read it all (noticed at "
                f"{iso(losses.noticed_at)}). The unread events are missing from every metric."
            )

    def poll(self, also_early: bool = False) -> Input:
        """Takes the shards' outputs up to the slowest shard's watermark, and merges their deltas by model."""
        bodies, watermark = take_shard_outputs(self._database, also_early)
        # The codebooks are reloaded after the outputs are read, so that they have every code that the outputs use.
        self._reload_codebooks(lock=self._engine.needs_maintenance)
        if self._has_lock:
            self._engine.maintain()
        batch, checkpoint, wall = Batch(), self._checkpoints.latest, self._clock.now()
        deltas: dict[str, list[JoinDelta]] = defaultdict(list)
        for output in (msgspec.msgpack.decode(body, type=ShardOutput) for body in bodies):
            for name, packed in output.deltas.items():
                if model := self._engine.models.get(name):
                    model.set_shard_stats(output.shard, packed.stats)
                    deltas[name].append(packed.unpack(prediction_dtype(model.settings, model.codebook)))
                else:
                    batch.skipped += sum(packed.statuses.values())
            for name, cells in output.sampled_cells.items():
                deltas[name].append(JoinDelta(sampled_cells=[unpack_deltas(cells)]))
            for control in output.control:
                batch.extend(Batch(rejects=control.rejects, skipped=control.skipped))
                checkpoint = _advance_checkpoint(checkpoint, control)
                self._count_shuffle_losses(control, wall)
        has_moved = self._checkpoints.update(checkpoint, wall)
        merged = {name: merge_deltas(parts) for name, parts in deltas.items()}
        return Input(batch, wall, watermark, deltas=merged, needs_commit=has_moved or bool(bodies) or self._has_lock)

    def forget(self, request: ForgetRequest) -> None:
        if request.is_whole_model:
            self._bookmarks.forget(request.model, self._checkpoints.latest, self._clock.now())

    def lock_codebooks(self) -> None:
        self._reload_codebooks(lock=True)

    def has_events_in_transit(self, model: str) -> bool:
        """Always true, since a shard may commit an output at any moment."""
        return True

    def drain(self, request: ForgetRequest) -> Iterator[Input]:
        """Keeps the shards from changing the join until the commit, and yields all that they have joined."""
        self.lock_codebooks()
        fence_shards(self._database)
        while has_shard_outputs(self._database):
            yield self.poll(also_early=True)

    def save(self) -> Documents:
        if self._has_lock:
            self._revision, self._has_lock = self._revision + 1, False
            update_metadata(self._database, revision=self._revision, prepared=self._config.fingerprint)
        return {**self._checkpoints.documents, "gaps": self._shuffle_losses, "bookmarks": self._bookmarks}

    def on_commit(self) -> None:
        """Does nothing: the forwarders commit their own offsets to Kafka."""

    def close(self) -> None:
        """Does nothing: the database belongs to the service."""

    def _reload_codebooks(self, lock: bool) -> None:
        """Loads what the forwarders have added to the codebooks. With `lock`, blocks additions until the commit."""
        revision = read_metadata(self._database, lock).revision
        is_stale = revision != self._revision or self._clock.now() >= self._reloaded_at + RELOAD_SAMPLES_EVERY
        if is_stale and not self._has_lock:
            for model in self._engine.models.values():
                model.reload_codebook()
            self._revision, self._reloaded_at = revision, self._clock.now()
        self._has_lock |= lock

    def _set_start_offsets(self) -> None:
        """Decides once, for all the workers, the offsets at which `kafka.start` begins a new input topic."""
        kafka, checkpoint = self._config.kafka, self._checkpoints.latest
        if new := {
            name: kind for name, kind in self._config.settings.topics.items() if name not in checkpoint.topic_ids
        }:
            try:
                with closing(Connection(kafka, new, checkpoint, self._clock, None)) as connection:
                    self._checkpoints.update(connection.start_checkpoint(), self._clock.now())
            except ClientError as error:
                raise UserError(f"Kafka at {','.join(kafka.servers)} cannot be read: {error}") from None

    def _count_shuffle_losses(self, control: ControlData, wall: int) -> None:
        losses = self._shuffle_losses
        is_remade = control.remade_as not in ("", *losses.remade_as)
        if is_remade:
            losses.remade_as.append(control.remade_as)
        if control.lost_messages or is_remade:
            log.error("The cluster's topic %s lost events before the shards had read them", self._config.topic)
            losses.messages += control.lost_messages
            losses.noticed_at = wall


def _advance_checkpoint(checkpoint: SourceCheckpoint, control: ControlData) -> SourceCheckpoint:
    """Returns the checkpoint with a forwarder's progress. A topic that has a new id loses its old offsets."""
    ids = checkpoint.topic_ids | {name: topic_id for name, topic_id in control.topic_ids.items() if topic_id}
    kept = {key: at for key, at in checkpoint.offsets.items() if checkpoint.topic_ids.get(key[0]) == ids.get(key[0])}
    lost = checkpoint.lost + control.lost_records
    return replace(checkpoint, offsets=kept | dict(control.offsets), topic_ids=ids, lost=lost)
