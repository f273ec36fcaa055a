"""Delivers simulated events to a daemon, to Kafka or to files. A sink is a function that takes a list of events."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from kafka import KafkaAdminClient, KafkaProducer
from kafka.errors import KafkaError

from monitor.api.client import DaemonClient
from monitor.config.kafka import KafkaSettings
from monitor.config.kafka_options import KAFKA_PYTHON_NAMES
from monitor.core.errors import UserError
from monitor.ingest.batch import Kind
from monitor.ingest.kafka.kafka_python import client_options
from monitor.simulate.traffic import CONFIGURATION, Event

log = logging.getLogger(__name__)

Sink = Callable[[list[Event]], None]
_PLURALS: dict[Kind, str] = {"prediction": "predictions", "outcome": "outcomes"}
_PARTITIONS = 3


def _lines(events: list[Event], kind: Kind) -> bytes:
    return msgspec.json.Encoder().encode_lines([event.document for event in events if event.kind == kind])


def to_daemon(client: DaemonClient) -> Sink:
    def sink(events: list[Event]) -> None:
        for kind, plural in _PLURALS.items():
            if lines := _lines(events, kind):
                client.post_lines(f"/v1/{plural}", lines)

    return sink


@contextmanager
def to_kafka(servers: str, login: KafkaSettings | None = None) -> Iterator[Sink]:
    """Yields a sink that produces to the topics `predictions` and `outcomes`, and creates them if they are missing.

    The login and the TLS options are those of `login`, if it is given.
    """

    def options(client: type) -> dict[str, Any]:
        given = client_options(_for_kafka_python(login), client) if login else {}
        return given | {"bootstrap_servers": servers.split(",")}

    def sink(events: list[Event]) -> None:
        futures = [
            producer.send(_PLURALS[kind], msgspec.json.encode(document), timestamp_ms=time // 1000)
            for time, kind, document in events
        ]
        producer.flush()
        for future in futures:
            future.get()

    try:
        with KafkaAdminClient(**options(KafkaAdminClient)) as admin:
            if missing := set(_PLURALS.values()) - set(admin.list_topics()):
                admin.create_topics({name: {"num_partitions": _PARTITIONS} for name in missing}, wait_for_metadata=True)
        with KafkaProducer(**options(KafkaProducer), linger_ms=20) as producer:
            yield sink
    except KafkaError as error:
        raise UserError(f"Cannot send to Kafka at {servers}: {error}.") from None


def _for_kafka_python(settings: KafkaSettings) -> KafkaSettings:
    """Renames confluent-kafka's options for TLS and SASL, and drops its others. kafka-python is the only producer."""
    if settings.client == "kafka-python":
        return settings
    if others := [name for name in settings.options if name not in KAFKA_PYTHON_NAMES and re.search("ssl|sasl", name)]:
        raise UserError(f"`simulate` sends with kafka-python, which has nothing like the option {others[0]}.")
    given = {ours: str(settings.options[name]) for name, ours in KAFKA_PYTHON_NAMES.items() if name in settings.options}
    if "security_protocol" in given:
        given["security_protocol"] = given["security_protocol"].strip().upper()
    return settings.model_copy(update={"client": "kafka-python", "options": given})


@contextmanager
def to_folder(folder: Path) -> Iterator[Sink]:
    """Yields a sink that writes predictions.jsonl and outcomes.jsonl, beside a monitor.yml. No file is overwritten."""

    def sink(events: list[Event]) -> None:
        for kind, file in files.items():
            file.write(_lines(events, kind))

    paths = {kind: folder / f"{plural}.jsonl" for kind, plural in _PLURALS.items()}
    configuration = folder / "monitor.yml"
    if existing := [path for path in (configuration, *paths.values()) if path.exists()]:
        raise UserError(f"{existing[0]} exists already. Delete it, or choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        configuration.write_bytes(CONFIGURATION.read_bytes())
        with ExitStack() as opened:
            files = {kind: opened.enter_context(path.open("wb")) for kind, path in paths.items()}
            yield sink
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
    log.info("Next: model-monitor replay %s %s --outcomes %s", configuration, *paths.values())
