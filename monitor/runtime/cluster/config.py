"""What the workers must agree on, and how a new one comes to be among them."""

from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_hexdigest

from monitor.config.settings import ClusterSettings, KafkaSettings, Settings
from monitor.core.errors import UserError
from monitor.core.times import MINUTE, about, from_datetime, now
from monitor.engine.delayed_settings import DelayedSettings
from monitor.ingest.kafka.connection import client_options
from monitor.join.codebook import Codebook
from monitor.store import postgres
from monitor.store.cluster import ClusterMetadata, create_cluster, is_cluster, read_metadata, update_metadata
from monitor.store.database import STORE_ERRORS, Database, explain
from monitor.store.state import StateStore, stored_models

MAX_CLOCK_AHEAD = 10 * MINUTE


class ConfigMismatch(Exception):
    """The cluster is not running under this worker's settings."""


@dataclass(frozen=True)
class ClusterConfig:
    settings: Settings
    kafka: KafkaSettings
    cluster: ClusterSettings
    fingerprint: str  # of the settings that decide what is counted

    @classmethod
    def of(cls, settings: Settings) -> "ClusterConfig":
        assert settings.kafka
        assert settings.cluster
        models = {name: model.model_dump_json(exclude={"reference"}) for name, model in settings.models.items()}
        experiments = {name: each.model_dump_json() for name, each in settings.experiments.items()}
        shared = repr([models, experiments, settings.topics])
        return cls(settings, settings.kafka, settings.cluster, xxh3_64_hexdigest(shared.encode()))

    @property
    def topic(self) -> str:
        """Between the workers. The consumer group that shares out its partitions has the same name."""
        return self.cluster.topic or f"{self.kafka.group}-shards"

    @property
    def timeout_ms(self) -> int:
        return self.cluster.session_timeout // 1000

    def options(self, client: Any) -> dict[str, Any]:
        return client_options(self.kafka, client)

    def connect(self) -> Database:
        return Database(self.settings.state, exclusive=False, patience=self.cluster.session_timeout)

    def codebook(self, model: str, documents: StateStore) -> Codebook:
        """Under the settings that the evaluator has put in force."""
        settings = documents.read("delayed settings", DelayedSettings()).applied_to(self.settings.models[model])
        return Codebook(model, settings, documents, len(self.settings.experiments_of(model)))

    def charter(self, database: Database, lock: bool = False) -> ClusterMetadata:
        """Raises NotInForce."""
        charter = read_metadata(database, lock)
        if charter.wanted != self.fingerprint:
            raise ConfigMismatch(
                "Another worker was started with other models, experiments or topics, so this one stands by. "
                "Give it the same configuration, and reload it"
            )
        if charter.prepared != self.fingerprint:
            raise ConfigMismatch("Waiting for a worker to become the evaluator")
        return charter


def enlist(terms: ClusterConfig) -> None:
    """The newest settings are the cluster's. Raises UserError, having changed nothing, if they cannot be."""
    with terms.connect() as database:
        try:
            postgres.lock_schema(database.connection)
            _require_right_clock(database)
            if not is_cluster(database):
                _require_unused(database)
                create_cluster(database, terms.cluster.shards)
            charter, names = read_metadata(database), f"the group {terms.kafka.group} and the topic {terms.topic}"
            if charter.names not in ("", names):
                raise UserError(
                    f"The cluster in {database.name} has its offsets in {charter.names}, and this configuration names "
                    f"{names}. Change `kafka.group` and `cluster.topic` back."
                )
            if (shards := charter.shards) != terms.cluster.shards:
                raise UserError(
                    f"The cluster in {database.name} has {shards} shards, and `cluster.shards` is "
                    f"{terms.cluster.shards}. Change that back, or start a new cluster with an empty database and "
                    "another `cluster.topic`; it reads Kafka's history again."
                )
            for model in terms.settings.models:
                terms.codebook(model, StateStore(database, model))
            update_metadata(database, names=names, wanted=terms.fingerprint)
            database.commit()
        except STORE_ERRORS as error:
            raise UserError(f"Cannot join the cluster in {database.name}: {explain(error)}.") from None


def _require_right_clock(database: Database) -> None:
    """A worker whose clock is far ahead would expire the ids of every shard."""
    ahead = now() - from_datetime(postgres.current_time(database.connection))
    if ahead > MAX_CLOCK_AHEAD:
        raise UserError(
            f"This machine's clock is {about(ahead)} ahead of the clock of {database.name}. "
            "Correct whichever is wrong, and start the worker again."
        )


def _require_unused(database: Database) -> None:
    if stored_models(database) or postgres.has_writer(database.connection):
        raise UserError(
            f"The state in {database.name} is a single daemon's. Give the cluster an empty database, and carry the "
            "state over with `model-monitor move`."
        )
