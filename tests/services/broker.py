"""Runs a single Apache Kafka node on loopback."""

import base64
import fcntl
import itertools
import os
import secrets
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from filelock import FileLock
from kafka import KafkaAdminClient

from tests.services import programs
from tests.services.process import Process
from tests.services.waiting import free_port

# A short-lived broker that shares its cores with the tests gains nothing from the optimising compiler.
JVM_OPTIONS = ("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
STARTED = b"Kafka Server started"
TIMEOUT_MS = 60_000
OAUTH_SCOPE = "kafka"

SETTINGS = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SECURE:SASL_SSL",
    "auto.create.topics.enable": "false",
    # Retention goes by the records' own timestamps, and tests write old ones.
    "log.retention.ms": -1,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
}


class Broker:
    """A Kafka broker that keeps its port and data across `stop` and `start`. A `with` block starts and stops it."""

    def __init__(self, folder: Path, address: str | None = None):
        """With `address`, this only connects to the broker that another process runs in `folder`."""
        self.address = address or f"127.0.0.1:{free_port()}"
        self._folder = folder
        self._topic_numbers = itertools.count(1)
        self._starts_logged = 0

        java = [programs.java(), *JVM_OPTIONS, "-cp", programs.kafka_jars() / "*"]
        properties = folder / "server.properties"
        if address is None:
            properties.write_text("".join(f"{key}={value}\n" for key, value in self._settings().items()))
            cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
            _run(*java, "kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}", f"--config={properties}")
        self.process = Process("kafka", [*java, "kafka.Kafka", properties], folder, self._serves)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.process.kill()

    def start(self) -> None:
        self.process.start()
        self._starts_logged = self._count_starts()

    def stop(self) -> None:
        self.process.stop()

    def create(self, name: str, partitions: int = 1) -> None:
        """Create a topic, and return once every partition has a leader."""
        with closing(KafkaAdminClient(bootstrap_servers=self.address)) as admin:
            topics = {name: {"num_partitions": partitions, "replication_factor": 1}}
            admin.create_topics(topics, timeout_ms=TIMEOUT_MS, wait_for_metadata=True)

    def topic(self, partitions: int = 1) -> str:
        """Create a topic that no other test uses, and return its name."""
        name = f"topic-{os.getpid()}-{next(self._topic_numbers)}"
        self.create(name, partitions)
        return name

    def _listeners(self) -> list[str]:
        return [f"PLAINTEXT://{self.address}"]

    def _settings(self) -> dict[str, object]:
        controller = f"127.0.0.1:{free_port()}"
        return SETTINGS | {
            "controller.quorum.voters": f"1@{controller}",
            "listeners": ",".join([*self._listeners(), f"CONTROLLER://{controller}"]),
            "advertised.listeners": ",".join(self._listeners()),
            "log.dirs": self._folder / "data",
        }

    def _count_starts(self) -> int:
        return self.process.log.read_bytes().count(STARTED)

    def _serves(self) -> bool:
        # The port opens before the broker answers on it, so the log is the better sign.
        return self._count_starts() > self._starts_logged


class SecureBroker(Broker):
    """A broker that also listens on `secure_address`, with SASL over TLS.

    Connect with `client_options`, or under confluent-kafka with `confluent_options`. OAUTHBEARER takes an unsigned JWT
    with the scope OAUTH_SCOPE, and the session ends when that expires.
    """

    def __init__(self, folder: Path):
        self.secure_address = f"127.0.0.1:{free_port()}"
        self._keystore = folder / "broker.p12"
        self._password = secrets.token_hex(12)
        certificate = folder / "broker.pem"
        self.client_options = {
            "security_protocol": "SASL_SSL",
            "ssl_cafile": str(certificate),
            "sasl_mechanism": "PLAIN",
            "sasl_plain_username": "monitor",
            "sasl_plain_password": self._password,
        }
        self.confluent_options = {
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(certificate),
            "sasl.mechanism": "PLAIN",
            "sasl.username": "monitor",
            "sasl.password": self._password,
        }
        store = ("-keystore", self._keystore, "-storepass", self._password, "-alias", "broker")
        subject = ("-dname", "CN=localhost", "-ext", "SAN=ip:127.0.0.1,dns:localhost")
        _run(programs.keytool(), "-genkeypair", "-keyalg", "EC", *store, *subject)
        _run(programs.keytool(), "-exportcert", "-rfc", "-file", certificate, *store)
        super().__init__(folder)

    def _listeners(self) -> list[str]:
        return [*super()._listeners(), f"SECURE://{self.secure_address}"]

    def _settings(self) -> dict[str, object]:
        login = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_monitor="{self._password}";'
        oauth = (
            "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
            f'unsecuredLoginStringClaim_sub="broker" unsecuredValidatorRequiredScope="{OAUTH_SCOPE}";'
        )
        return super()._settings() | {
            "sasl.enabled.mechanisms": "PLAIN,OAUTHBEARER",
            "listener.name.secure.oauthbearer.sasl.jaas.config": oauth,
            "listener.name.secure.oauthbearer.connections.max.reauth.ms": 3_600_000,
            "listener.name.secure.plain.sasl.jaas.config": login,
            "ssl.keystore.type": "PKCS12",
            "ssl.keystore.location": self._keystore,
            "ssl.keystore.password": self._password,
        }


@contextmanager
def shared_broker(folder: Path) -> Iterator[Broker]:
    """Yield one running broker, which all the processes that pass this folder share.

    The first process starts the broker. On leaving the block, it waits until the others have left, and then stops it.
    """
    record = folder / "kafka.address"
    with (folder / "kafka.users").open("w") as users, ExitStack() as owned:
        with FileLock(folder / "kafka.lock"):
            fcntl.flock(users, fcntl.LOCK_SH)
            if record.exists():
                home, address = record.read_text().splitlines()
                broker = Broker(Path(home), address)
            else:
                home = tempfile.mkdtemp(prefix="kafka-", dir=folder)
                broker = owned.enter_context(Broker(Path(home)))
                record.write_text(f"{home}\n{broker.address}")
                owned.callback(record.unlink)
                owned.callback(fcntl.flock, users, fcntl.LOCK_EX)
        yield broker


def _run(*command) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} exited with status {done.returncode}:\n{done.stdout}{done.stderr}")
