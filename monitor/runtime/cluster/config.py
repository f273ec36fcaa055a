"""Holds the configuration that a cluster's workers must agree on, and registers a worker under it.

A *fingerprint* is a hash of the models, experiments and topics in the settings. The cluster's metadata row has two.
`wanted` is normally the fingerprint of the worker that registered last. `prepared` is the fingerprint under which an
evaluator has stored the codebooks. A worker forwards and joins events only while both equal its own fingerprint.
"""

from dataclasses import dataclass
from typing import Any, Self

from xxhash import xxh3_64_hexdigest

from monitor.config.kafka import KafkaSettings
from monitor.config.settings import ClusterSettings, Settings
from monitor.core.errors import UserError
from monitor.core.times import MINUTE, WallClock, about, from_datetime
from monitor.engine.delayed_settings import DelayedSettings
from monitor.ingest.kafka.kafka_python import client_options
from monitor.join.codebook import Codebook
from monitor.store import postgres
from monitor.store.cluster import ClusterMetadata, create_cluster, is_cluster, read_metadata, update_metadata
from monitor.store.database import STORE_ERRORS, Database, explain_store_error
from monitor.store.state import StateStore, stored_models

MAX_CLOCK_AHEAD = 10 * MINUTE
"""How far a worker's clock may be ahead of the database's."""


class ConfigMismatch(Exception):
    """The cluster is not running under this worker's settings."""


@dataclass(frozen=True)
class ClusterConfig:
    """A worker's settings, with the `kafka` and `cluster` sections known to be present."""

    settings: Settings
    kafka: KafkaSettings
    cluster: ClusterSettings
    fingerprint: str  # a hash of the settings that decide what is counted

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        settings = settings.model_copy(update={"models": settings.daemon_models})
        assert settings.kafka
        assert settings.cluster
        models = {name: model.model_dump_json(exclude={"reference"}) for name, model in settings.models.items()}
        experiments = {name: experiment.model_dump_json() for name, experiment in settings.experiments.items()}
        shared = repr([models, experiments, settings.topics])
        return cls(settings, settings.kafka, settings.cluster, xxh3_64_hexdigest(shared.encode()))

    @property
    def topic(self) -> str:
        """The cluster's topic, from the forwarders to the shards. The shards' consumer group has the same name."""
        return self.cluster.topic or f"{self.kafka.group}-shards"

    @property
    def timeout_ms(self) -> int:
        return self.cluster.session_timeout // 1000

    def client_options(self, client_class: Any) -> dict[str, Any]:
        """Returns the connection options that this kafka-python class accepts."""
        return client_options(self.kafka, client_class)

    def connect(self) -> Database:
        """Opens the shared database, without the writer's lock."""
        return Database(self.settings.state, exclusive=False, idle_timeout=self.cluster.session_timeout)

    def load_codebook(self, model: str, store: StateStore) -> Codebook:
        """Loads a model's codebook under the settings that the evaluator has put in force."""
        settings = store.load("delayed settings", DelayedSettings()).applied_to(self.settings.models[model])
        return Codebook(model, settings, store, len(self.settings.experiments_of(model)))

    def agreed_metadata(self, database: Database, lock: bool = False) -> ClusterMetadata:
        """Reads the cluster's metadata. Raises ConfigMismatch unless the cluster runs under this configuration."""
        metadata = read_metadata(database, lock)
        if metadata.wanted != self.fingerprint:
            raise ConfigMismatch(
                "Another worker was started with other models, experiments or topics, so this one stands by. "
                "Give it the same configuration, and reload it"
            )
        if metadata.prepared != self.fingerprint:
            raise ConfigMismatch("Waiting for a worker to become the evaluator")
        return metadata


def register(config: ClusterConfig, clock: WallClock) -> None:
    """Makes this configuration the one that the cluster wants, and creates the cluster if the database is empty.

    Raises UserError, having changed nothing, if the worker cannot join.
    """
    with config.connect() as database:
        try:
            postgres.lock_schema(database.connection)
            _require_right_clock(database, clock.now())
            if not is_cluster(database):
                _require_unused(database)
                create_cluster(database, config.cluster.shards)
            metadata, names = read_metadata(database), f"the group {config.kafka.group} and the topic {config.topic}"
            if metadata.names not in ("", names):
                raise UserError(
                    f"The cluster in {database.name} uses {metadata.names}, but this configuration names {names}. "
                    "Change `kafka.group` and `cluster.topic` back."
                )
            if metadata.shards != config.cluster.shards:
                raise UserError(
                    f"The cluster in {database.name} has {metadata.shards} shards, and `cluster.shards` is "
                    f"{config.cluster.shards}. Change that back, or start a new cluster with an empty database and "
                    "another `cluster.topic`; it reads Kafka's history again."
                )
            # Loading a codebook raises UserError if the stored sums cannot be continued under the new settings.
            for model in config.settings.models:
                config.load_codebook(model, StateStore(database, model))
            update_metadata(database, names=names, wanted=config.fingerprint)
            database.commit()
        except STORE_ERRORS as error:
            raise UserError(f"Cannot join the cluster in {database.name}: {explain_store_error(error)}.") from None


def _require_right_clock(database: Database, wall: int) -> None:
    """Raises UserError if this worker's clock is far ahead of the database's: it would expire every shard's ids."""
    ahead = wall - from_datetime(postgres.current_time(database.connection))
    if ahead > MAX_CLOCK_AHEAD:
        raise UserError(
            f"This machine's clock is {about(ahead)} ahead of the clock of {database.name}. "
            "Correct whichever is wrong, and start the worker again."
        )


def _require_unused(database: Database) -> None:
    if stored_models(database) or postgres.has_writer(database.connection):
        raise UserError(
            f"The state in {database.name} belongs to a single daemon. Give the cluster an empty database, and "
            "copy the state into it with `model-monitor move`."
        )
