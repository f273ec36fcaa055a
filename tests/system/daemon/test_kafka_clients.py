"""The contract of a Kafka client: every test here runs with each one, through the reader, against a real broker.

The file has a broker of its own, since one test stops it.
"""

import json
import re
import socket
import ssl
from contextlib import ExitStack, closing, contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Thread
from typing import NamedTuple

import pytest
from kafka import KafkaAdminClient, KafkaProducer, TopicPartition
from kafka.errors import KafkaError

from monitor.config.kafka import KafkaSettings
from monitor.config.settings import Settings
from monitor.core.times import HOUR, MINUTE, SECOND, WallClock, now
from monitor.ingest.batch import Unreadable
from monitor.ingest.decoder import reads_calls
from monitor.ingest.kafka.client import ClientError
from monitor.ingest.kafka.connection import Connection, SourceCheckpoint, client_class
from monitor.ingest.kafka.login import login_for
from monitor.ingest.kafka.messages import partitions_of
from monitor.ingest.kafka.reader import Reader
from tests.running import command, produce
from tests.scenario.limits.test_kafka_batches import RECORDS_AT, send_damaged
from tests.services.identity import CLIENT_SECRET, TokenServer, use_made_up_aws_credentials, verify_msk_token
from tests.services.waiting import wait_for
from tests.system.cluster.workers import clustered, report_after, settle

CLIENTS = ("kafka-python", "confluent")


class Seen(NamedTuple):
    partition: int
    value: object
    arrival: int
    origin: str
    envelope: object


class Reading:
    """A reader of one topic, and all that it has given."""

    def __init__(self, settings, topic, checkpoint=None):
        self.polls = []
        self.reader = Reader(
            settings, {topic: "prediction"}, checkpoint or SourceCheckpoint(), WallClock(), lambda: None
        )

    def until(self, condition, what):
        def holds():
            self.polls += self.reader.take()
            return self.polls and condition(self.polls[-1])

        wait_for(holds, what)
        return self

    def catch_up(self):
        """Reads until the watermark says that everything produced so far has been given."""
        asked = now()
        return self.until(lambda polled: polled.watermark >= asked, "the watermark to reach the present")

    @property
    def checkpoint(self):
        return self.polls[-1].checkpoint

    @property
    def seen(self):
        return [
            Seen(
                int(partition),
                records.payloads[at],
                int(records.arrivals[at]),
                records.origin(int(records.positions[at])),
                lambda records=records, at=at: records.envelope(at),
            )
            for polled in self.polls
            for records in polled.records
            for at, partition in enumerate(partitions_of(records))
        ]

    @property
    def numbers(self):
        return sorted(int(each.value) for each in self.seen)


@pytest.fixture(autouse=True)
def _ask_often(monkeypatch):
    monkeypatch.setattr("monitor.ingest.kafka.connection.PROBE_EVERY", SECOND // 10)
    monkeypatch.setattr("monitor.ingest.kafka.connection.DISCOVER_EVERY", SECOND // 2)
    monkeypatch.setattr("monitor.ingest.kafka.reader.PUBLISH_EVERY", SECOND // 2)
    monkeypatch.setattr("monitor.ingest.kafka.reader.RETRY_SECONDS", 0.1)


@pytest.fixture(scope="module")
def broker(secure_kafka):
    return secure_kafka


@pytest.fixture(params=CLIENTS)
def client(request):
    return request.param


@pytest.fixture
def admin(broker):
    with KafkaAdminClient(bootstrap_servers=broker.address) as admin:
        yield admin


@pytest.fixture
def read_with(broker):
    with ExitStack() as readers:

        def start(client, topic, checkpoint=None, **more):
            settings = KafkaSettings(**{"bootstrap_servers": broker.address, "client": client, "group": topic} | more)
            reading = Reading(settings, topic, checkpoint)
            readers.callback(reading.reader.stop)
            return reading

        yield start


@pytest.fixture
def read(read_with, client):
    return lambda *args, **more: read_with(client, *args, **more)


def send(broker, topic, numbers, partitions=1, time_of=None, **options):
    """Sends each number as text, to the partition that is its remainder. `time_of` gives its Kafka timestamp."""
    with KafkaProducer(bootstrap_servers=broker.address, linger_ms=20, **options) as producer:
        sent = [
            producer.send(topic, b"%d" % n, partition=n % partitions, timestamp_ms=time_of and time_of(n) // 1000)
            for n in numbers
        ]
        producer.flush()
        assert all(each.succeeded() for each in sent)


def recreate(broker, admin, topic):
    admin.delete_topics([topic])
    wait_for(lambda: topic not in admin.list_topics(), "the deletion")
    broker.create(topic)


def test_a_record_comes_with_its_place_key_headers_and_time(broker, read):
    topic, time = broker.topic(2), (now() - MINUTE) // 1000
    with KafkaProducer(bootstrap_servers=broker.address) as producer:
        headers = [("model", "é".encode()), ("raw", b"\xff"), ("empty", b"")]
        for at, (value, key, its_headers) in enumerate(
            [(b"a", b"k", headers), (None, b'{"id": 7}', []), (b"", None, []), (b"\xff\x00", b"", [])]
        ):
            producer.send(topic, value, key, its_headers, partition=1, timestamp_ms=time + at).get()
    reading = read(topic).catch_up()
    assert [(each.value, each.envelope()) for each in reading.seen] == [
        (b"a", ("k", {"model": "é", "raw": "\\xff", "empty": ""})),
        (None, ({"id": 7}, {})),
        (b"", (None, {})),
        (b"\xff\x00", ("", {})),
    ]
    assert [each.arrival for each in reading.seen] == [(time + at) * 1000 for at in range(4)]
    assert [each.origin for each in reading.seen] == [f"topic {topic}, partition 1, offset {at}" for at in range(4)]
    assert reading.checkpoint.offsets == {(topic, 0): 0, (topic, 1): 4}
    assert reading.reader.lag == {(topic, 0): 0, (topic, 1): 0}


def test_every_codec_is_read_also_from_the_middle_of_a_batch(broker, read):
    topic = broker.topic()
    for at, codec in enumerate(("gzip", "snappy", "lz4", "zstd", None)):
        send(broker, topic, range(200 * at, 200 * at + 200), compression_type=codec)
    assert read(topic, SourceCheckpoint({(topic, 0): 77})).catch_up().numbers == [*range(77, 1000)]


@pytest.mark.parametrize(("start", "expected"), [("earliest", [0, 1, 2, 3]), ("1h", [2, 3]), ("latest", [3])])
def test_start_applies_only_where_no_offset_is_stored(broker, read, start, expected):
    topic = broker.topic(2)
    send(broker, topic, [0, 1, 2], 2, lambda n: now() - (MINUTE if n == 2 else 2 * HOUR))
    first = read(topic, start=start).catch_up()
    send(broker, topic, [3], 2)
    assert first.numbers + read(topic, first.checkpoint, start=start).catch_up().numbers == expected


def test_only_committed_records_are_read_and_an_open_transaction_is_waited_for(broker, read):
    topic = broker.topic()
    with KafkaProducer(bootstrap_servers=broker.address, transactional_id=topic) as producer:
        producer.init_transactions()
        for value, end in {b"1": producer.commit_transaction, b"2": producer.abort_transaction}.items():
            producer.begin_transaction()
            producer.send(topic, value).get()
            end()
        producer.begin_transaction()
        producer.send(topic, b"3").get()
        send(broker, topic, [4])
        reading = read(topic).catch_up()
        # Each ended transaction has a marker, which takes an offset.
        assert (reading.numbers, reading.checkpoint.offsets) == ([1], {(topic, 0): 4})
        producer.commit_transaction()
    reading.until(lambda polled: polled.checkpoint.offsets == {(topic, 0): 7}, "the last marker")
    assert reading.numbers == [1, 3, 4]


def test_on_a_backlog_no_record_is_behind_the_watermark_and_no_partition_runs_far_ahead(broker, read, monkeypatch):
    monkeypatch.setattr("monitor.ingest.kafka.connection.RECORD_BATCH_SIZE", 100)
    topic, start = broker.topic(3), now() - 100 * HOUR
    # Each partition has 600 records in 30 hours, so that a batch spans 5 hours.
    send(broker, topic, range(1800), 3, lambda n: start + n * MINUTE)
    reading = read(topic).catch_up()
    assert reading.numbers == [*range(1800)]
    for earlier, polled in zip(reading.polls, reading.polls[1:], strict=False):
        assert all(records.arrivals.min() >= earlier.watermark for records in polled.records)
        offsets = [polled.checkpoint.offsets[topic, number] for number in range(3)]
        assert max(offsets) - min(offsets) <= 150


def test_a_batch_is_limited_in_bytes(broker, read, monkeypatch):
    monkeypatch.setattr("monitor.ingest.kafka.connection.MAX_BATCH_BYTES", 1 << 20)
    topic = broker.topic()
    produce(broker.address, topic, [b" " * 100_000] * 100)
    reading = read(topic).catch_up()
    assert (len(reading.seen), sum(polled.size for polled in reading.polls)) == (100, 10_000_000)
    assert max(polled.size for polled in reading.polls) < 3 << 20


def test_a_batch_is_smaller_where_a_message_may_hold_many_events(broker, client):
    topic, polls = broker.topic(), []
    produce(broker.address, topic, [b" " * 100_000] * 100)
    kafka = {"bootstrap_servers": broker.address, "predictions": topic, "client": client, "start": "earliest"}
    settings = Settings.model_validate({"kafka": kafka, "models": {"m": {"predictions": {"each": "rows"}}}})
    connection = Connection(
        settings.kafka, settings.topics, SourceCheckpoint(), WallClock(), None, has_calls=reads_calls(settings)
    )
    with closing(connection):
        wait_for(lambda: polls.append(connection.poll().size) or sum(polls) >= 10_000_000, "all messages")
    assert (sum(polls), max(polls) < 4 << 20) == (10_000_000, True)


def test_a_topic_that_appears_and_grows_is_read_whole(broker, admin, read, client):
    topic = f"later-{client}"
    reading = read(topic, start="latest").catch_up()
    assert (reading.reader.missing, topic in admin.list_topics()) == ([topic], False)
    broker.create(topic)
    send(broker, topic, range(10))
    reading.until(lambda _: len(reading.seen) >= 10, "the first records")
    admin.create_partitions({topic: 3})
    reading.until(lambda polled: len(polled.partitions) == 3, "the new partitions")
    send(broker, topic, range(10, 40), 3)
    assert (reading.catch_up().numbers, reading.reader.missing) == ([*range(40)], [])


def test_deleted_records_are_counted_before_and_while_reading(broker, admin, client, read):
    topic = broker.topic()
    send(broker, topic, range(20))
    admin.delete_records({TopicPartition(topic, 0): 9})
    reading = read(topic, SourceCheckpoint({(topic, 0): 5})).catch_up()
    assert (reading.numbers, reading.checkpoint.lost) == ([*range(9, 20)], 4)

    # A client must not jump over the gap by itself.
    settings = KafkaSettings(bootstrap_servers=broker.address, client=client)
    with closing(client_class(settings)(settings)) as raw:
        raw.assign({(topic, 0): 5})
        raw.pause(set())
        with pytest.raises(ClientError, match=r"(?i)out ?of ?range"):
            raw.fetch(1, 1000, 30 * SECOND)


@pytest.mark.parametrize("size", [3, 300], ids=["smaller", "past the old offset"])
def test_a_topic_that_is_made_again_is_read_once_from_its_start(broker, admin, read, size):
    topic = broker.topic(2)
    send(broker, topic, range(60), 2)
    reading = read(topic).catch_up()
    old_id = reading.checkpoint.topic_ids[topic]
    wait_for(reading.reader._polls.full, "the reader to be held up")
    recreate(broker, admin, topic)
    send(broker, topic, range(100, 100 + size))
    reading.until(lambda polled: polled.checkpoint.topic_ids[topic] != old_id, "the new topic").catch_up()
    assert reading.numbers == [*range(60), *range(100, 100 + size)]
    assert (reading.checkpoint.offsets, reading.checkpoint.lost) == ({(topic, 0): size}, 0)


def test_the_records_of_damaged_batches_are_unreadable_and_the_others_are_read(broker, read):
    def scramble(batch):
        return batch[:RECORDS_AT] + b"\xff" * (len(batch) - RECORDS_AT)

    topic = broker.topic()
    send_damaged(broker, topic, "a", None, lambda batch: batch.replace(b"0.5", b"0.9"), keeps_checksum=True)
    send(broker, topic, range(10, 20))
    send_damaged(broker, topic, "b", "zstd", scramble, keeps_checksum=False)
    send_damaged(broker, topic, "c", None, lambda batch: batch.replace(b"0.5", b"0.9"), keeps_checksum=True)
    send(broker, topic, range(40, 50))
    send_damaged(broker, topic, "d", None, lambda batch: batch.replace(b"0.5", b"0.9"), keeps_checksum=True)
    seen = read(topic).catch_up().seen
    assert [each.origin.rpartition(" ")[2] for each in seen] == [str(at) for at in range(60)]
    values = [each.value.reason if isinstance(each.value, Unreadable) else int(each.value) for each in seen]
    assert values == [at if at // 10 in (1, 4) else "bad_batch" for at in range(60)]


def test_a_header_whose_name_is_not_text_spoils_only_its_own_record(broker, read):
    def spoil(batch):
        return batch.replace(b"header9", b"\xff" * 7)

    topic = broker.topic()
    send_damaged(broker, topic, "a", None, spoil, keeps_checksum=False)
    *others, spoiled = read(topic).catch_up().seen
    assert [each.envelope()[1] for each in others] == [{f"header{at}": ""} for at in range(9)]
    if not isinstance(spoiled.value, Unreadable):
        for _ in range(2):
            with pytest.raises(ValueError, match="not UTF-8"):
                spoiled.envelope()


def test_the_group_gets_the_committed_offsets_and_not_the_read_ones(broker, admin, read):
    def group_offset():
        with suppress(KafkaError):
            found = admin.list_group_offsets(topic)[topic].get(TopicPartition(topic, 0))
            return found and found.offset

    topic = broker.topic()
    send(broker, topic, range(10))
    reading = read(topic).catch_up()
    assert not group_offset()
    reading.reader.committed_offsets = {(topic, 0): 4}
    reading.until(lambda _: group_offset() == 4, "the group's offset")
    # The group's offset is never read.
    assert read(topic).catch_up().numbers == [*range(10)]


def test_a_reader_skips_forward_to_a_start_time_once(broker, read):
    topic, start = broker.topic(3), now() - HOUR
    send(broker, topic, range(90), 3, lambda n: start + n * SECOND)
    checkpoint = SourceCheckpoint({(topic, 0): 20, (topic, 1): 29}, start_times={topic: start + 81 * SECOND})
    reading = read(topic, checkpoint, start="latest").catch_up()
    assert reading.numbers == [81, 83, 84, 86, 87, 88, 89]
    assert (reading.checkpoint.passed_over, reading.checkpoint.start_times) == ({topic: 7}, {})


def test_the_clients_store_the_same_checkpoint(broker):
    topics = {broker.topic(): None for _ in range(8)}  # several, so that some ids have their highest bits set
    found = []
    for client in CLIENTS:
        settings = KafkaSettings(bootstrap_servers=broker.address, client=client)
        with closing(Connection(settings, topics, SourceCheckpoint(), WallClock(), None)) as connection:
            found.append(connection.start_checkpoint())
    assert found[0] == found[1]
    assert len({*found[0].topic_ids.values()}) == 8


def test_a_switch_of_client_after_a_kill_or_by_a_reload_loses_and_doubles_nothing(broker, start_daemon):
    def settings(client):
        kafka = {"bootstrap_servers": broker.address, "predictions": topic, "client": client}
        return {"kafka": kafka, "models": {"m": {"task": "binary"}}}

    topic = broker.topic(3)
    daemon = start_daemon(settings("kafka-python"))
    for turn, client in enumerate(["confluent", "kafka-python", "confluent"]):
        produce(broker.address, topic, [{"id": f"{turn}-{at}", "score": 0.5} for at in range(2000)])
        daemon.wait_until_read(2000 * turn + 1)
        daemon.configure(settings(client))
        if turn < 2:
            daemon.process.kill()
            daemon.process.start()
        else:
            assert daemon.post("/-/reload").ok
    produce(broker.address, topic, [{"id": "last", "score": 0.5}])
    daemon.wait_until_read(6001)
    wait_for(lambda: daemon.series("kafka_lag_records", topic=topic) == [0, 0, 0], "the lag to go")
    events = daemon.report()["events"]
    assert events["read"] == events["accepted"] == 6001
    assert (daemon.series("kafka_remade_topics_total"), daemon.series("kafka_lost_records_total")) == ([0], [0])
    daemon.process.stop()
    assert "Traceback" not in daemon.log


def test_check_takes_samples_over_tls_and_sasl(broker, client, tmp_path):
    topic, config = broker.topic(), tmp_path / "monitor.yml"
    produce(broker.address, topic, [{"id": at, "score": 0.5, "label": 1} for at in range(37)])
    options = broker.confluent_options if client == "confluent" else broker.client_options
    kafka = {"bootstrap_servers": broker.secure_address, "predictions": topic, "client": client, "options": options}
    config.write_text(json.dumps({"kafka": kafka, "models": {"m": {"task": "binary"}}}))
    done = command("check", config, "--topics")
    assert (done.returncode, done.stderr) == (0, "")
    assert "37" in done.stdout.replace(topic, "").replace(broker.secure_address, "").replace(str(config), "")
    assert "Kafka has no topic outcomes." in done.stdout


def test_a_wrong_password_is_named_and_not_shown(broker, read, client, monkeypatch, capfd):
    monkeypatch.setattr("monitor.ingest.kafka.confluent.TIMEOUT_SECONDS", 2)
    options = {
        "kafka-python": broker.client_options | {"sasl_plain_password": "not-it", "bootstrap_timeout_ms": 2000},
        "confluent": broker.confluent_options | {"sasl.password": "not-it"},
    }
    reader = read(broker.topic(), bootstrap_servers=broker.secure_address, options=options[client]).reader
    wait_for(lambda: "authentication" in (reader.failure or "").lower(), "the cause")
    assert "not-it" not in reader.failure
    assert "not-it" not in capfd.readouterr().err


def test_an_outage_is_reported_and_holds_the_watermark_and_then_reading_goes_on(broker, read_with):
    topic = broker.topic()
    send(broker, topic, range(5))
    readings = [read_with(client, topic).catch_up() for client in CLIENTS]
    broker.stop()
    stopped = now()
    try:
        for reading in readings:
            reading.until(lambda _, reading=reading: reading.reader.failure, "the failure")
            assert f"Cannot read Kafka at {broker.address}" in reading.reader.failure
            assert reading.polls[-1].watermark < stopped
    finally:
        broker.start()
    send(broker, topic, range(5, 10))
    for reading in readings:
        assert (reading.catch_up().numbers, reading.reader.problem) == ([*range(10)], None)


@pytest.fixture
def tokens():
    with TokenServer() as server:
        yield server


def logging_in(broker, client, oauth):
    """Returns the keys of `kafka` for the secure listener. They name neither the protocol nor the mechanism."""
    trust = {"ssl.ca.location" if client == "confluent" else "ssl_cafile": broker.client_options["ssl_cafile"]}
    return {"bootstrap_servers": broker.secure_address, "options": trust, "oauth": oauth}


def test_reading_outlasts_its_tokens(broker, read_with, tokens):
    """The broker ends a session when its token expires, so only a renewal lets the readers go on."""
    tokens.lifetime, topic = 4, broker.topic()
    send(broker, topic, range(5))
    readings = [read_with(each, topic, **logging_in(broker, each, tokens.login())).catch_up() for each in CLIENTS]
    expired_at = now() + tokens.lifetime * SECOND
    while now() < expired_at:
        for reading in readings:
            reading.catch_up()
    send(broker, topic, range(5, 10))
    assert [reading.catch_up().numbers for reading in readings] == [[*range(10)]] * 2
    assert len(tokens.issued) > 1


def test_reading_stops_with_the_cause_when_no_token_comes_and_then_goes_on(broker, read_with, tokens, monkeypatch):
    monkeypatch.setattr("monitor.ingest.kafka.login.MAX_RETRY_DELAY", SECOND)
    monkeypatch.setattr("monitor.ingest.kafka.confluent.TIMEOUT_SECONDS", 2)
    monkeypatch.setattr("monitor.ingest.kafka.kafka_python.TIMEOUT_MS", 2000)
    tokens.lifetime, topic = 3, broker.topic()
    send(broker, topic, range(5))
    readings = [read_with(each, topic, **logging_in(broker, each, tokens.login())).catch_up() for each in CLIENTS]
    tokens.reply = 503, b""

    def both_name_the_cause():
        for reading in readings:
            reading.polls += reading.reader.take()
        return all(f":{tokens.server_port} answered 503" in (reading.reader.problem or "") for reading in readings)

    wait_for(both_name_the_cause, "the cause")
    send(broker, topic, range(5, 10))
    tokens.lifetime, tokens.reply = 3600, None
    for reading in readings:
        assert (reading.catch_up().numbers, reading.reader.problem) == ([*range(10)], None)


def test_a_wrong_secret_shows_in_readiness_until_it_is_right(broker, client, tokens, start_daemon):
    topic, tokens.secret = broker.topic(), "another"
    produce(broker.address, topic, [{"id": at, "score": 0.5} for at in range(37)])
    kafka = logging_in(broker, client, tokens.login()) | {"client": client, "predictions": topic, "group": topic}
    daemon = start_daemon({"kafka": kafka, "models": {"m": {"task": "binary"}}})
    wait_for(lambda: "answered 401 (invalid_client)" in daemon.get("/-/ready").text, "the cause")
    ready, refused = daemon.get("/-/ready"), command("check", daemon.config, "--topics")
    assert (ready.status_code, refused.returncode, daemon.series("kafka_up")) == (503, 2, [0])
    assert "invalid_client" in refused.stderr
    tokens.secret = CLIENT_SECRET
    wait_for(lambda: daemon.get("/-/ready").ok and daemon.report()["events"]["accepted"] == 37, "the events")
    checked = command("check", daemon.config, "--topics")
    assert (checked.returncode, checked.stderr) == (0, "")
    daemon.process.stop()
    shown = "".join([ready.text, refused.stdout, refused.stderr, checked.stdout, daemon.log])
    assert [text for text in ("hush", "Traceback", *tokens.issued) if text in shown] == []


@contextmanager
def tapped(broker):
    """Yields an address that passes plain connections on to the secure listener, and the blocks that clients sent."""
    sent, context = [], ssl.create_default_context(cafile=broker.client_options["ssl_cafile"])
    host, port = broker.secure_address.split(":")

    class Relay(BaseRequestHandler):
        def handle(self):
            with (
                suppress(OSError),
                context.wrap_socket(socket.create_connection((host, port)), server_hostname=host) as to,
            ):
                while len(size := self.request.recv(4, socket.MSG_WAITALL)) == 4:
                    sent.append(request := self.request.recv(int.from_bytes(size), socket.MSG_WAITALL))
                    to.sendall(size + request)
                    with to.makefile("rb") as replies:
                        self.request.sendall((size := replies.read(4)) + replies.read(int.from_bytes(size)))

    with ThreadingTCPServer((host, 0), Relay) as server:
        server.daemon_threads = True
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{host}:{server.server_address[1]}", sent
        finally:
            server.shutdown()


@pytest.mark.parametrize("login", ["oauth", "msk_iam"])
def test_the_broker_is_sent_the_token_and_the_extensions(broker, read, client, tokens, login, monkeypatch, tmp_path):
    use_made_up_aws_credentials(monkeypatch, tmp_path)
    extensions = {"logicalCluster": "lkc-1", "identityPoolId": "pool-1"}
    region = f"made-up-{CLIENTS.index(client)}"
    keys = {"oauth": tokens.login(extensions=extensions), "msk_iam": {"region": region}}[login]
    options = {"security.protocol" if client == "confluent" else "security_protocol": "SASL_PLAINTEXT"}
    with tapped(broker) as (address, sent):
        # The token is signed now, with the made-up keys, since the reader may outlast them.
        settings = KafkaSettings(bootstrap_servers=address, client=client, options=options, **{login: keys})
        login_for(settings).token()
        read(broker.topic(), bootstrap_servers=address, options=options, **{login: keys})
        found = wait_for(lambda: re.search(rb"n,,\x01(auth=.*?)\x01\x01", b"".join(sent)), "the login")
    pairs = dict(pair.split("=", 1) for pair in found[1].decode().split("\x01"))
    token = pairs.pop("auth").removeprefix("Bearer ")
    if login == "oauth":
        assert ([token], pairs) == (tokens.issued, extensions)
    else:
        verify_msk_token(token, region)


def test_simulate_logs_in_as_a_configuration_does(broker, client, tokens, tmp_path):
    kafka, config = logging_in(broker, client, tokens.login()) | {"client": client}, tmp_path / "monitor.yml"
    config.write_text(json.dumps({"kafka": kafka, "models": ["m"]}))
    done = command("simulate", "--kafka", broker.secure_address, "--login", config, "--duration", "1s", "--rate", "50")
    with KafkaAdminClient(bootstrap_servers=broker.address) as admin:
        assert {"predictions", "outcomes"} <= {*admin.list_topics()}, done.stderr
        admin.delete_topics(["predictions", "outcomes"])
    assert (done.returncode, len(tokens.issued)) == (0, 1)


def test_a_cluster_logs_in_with_every_client_that_it_makes(broker, tokens, postgres, start_daemon):
    topics = broker.topic(), broker.topic()
    settings = clustered(broker, postgres.database(), topics, models={"m": {"task": "binary"}})
    settings["kafka"] |= logging_in(broker, "kafka-python", tokens.login())
    tokens.lifetime, tokens.secret = 4, "another"
    worker = start_daemon(settings)
    wait_for(lambda: "invalid_client" in worker.get("/-/ready").text, "the cause")
    tokens.secret = CLIENT_SECRET
    settle([worker])
    issued = len(tokens.issued)
    wait_for(lambda: len(tokens.issued) > issued + 1, "the sessions to be renewed")
    produce(broker.address, topics[0], [{"id": at, "score": 0.5} for at in range(37)])
    assert report_after(worker, 37)["events"]["accepted"] == 37
    assert [text for text in ("hush", "Traceback", *tokens.issued) if text in worker.log] == []
