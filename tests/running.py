"""Runs the product as users do: the command in a child process, with a webhook for it to call."""

import itertools
import json
import subprocess
import threading
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
import yaml
from kafka import KafkaProducer
from prometheus_client.parser import text_string_to_metric_families

from tests.services import forkserver
from tests.services.forkserver import COMMAND
from tests.services.process import Process, answers
from tests.services.waiting import free_port, wait_for

WATCHED = {
    "task": "binary",
    "bucket": "1s",
    "windows": ["4s"],
    "labels": {"mature_after": "1s"},
    "alerts": [{"metric": "recall", "below": 0.7}],
}
"""The settings of a model whose alert fires and ends within seconds."""
LIMITS_ONLY = {"alert": "MetricThreshold"}
_ids = itertools.count()


def command(*arguments, **options):
    """Runs `model-monitor` in a forked child. Any option other than `cwd` and `env` needs a slower, new interpreter."""
    words = [*COMMAND, *map(str, arguments)]
    if options.keys() <= {"cwd", "env"}:
        return forkserver.run(words, timeout=300, **options)
    return subprocess.run(words, capture_output=True, text=True, timeout=300, **options)


def parse_series(exposition):
    """Parses Prometheus text into `{name: [(labels, value)]}`. The names lose the prefix `model_monitor_`."""
    found = {}
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            found.setdefault(sample.name.removeprefix("model_monitor_"), []).append((sample.labels, sample.value))
    return found


def produce(address, topic, events, timestamp_ms=None, **options):
    """Sends events to a Kafka topic. Bytes and None (a tombstone) are not encoded, and only a tombstone has a key.

    `timestamp_ms` is a function that returns the Kafka timestamp for an event.
    """
    with KafkaProducer(bootstrap_servers=address, linger_ms=20, **options) as producer:
        sent = []
        for event in events:
            payload = event if event is None or isinstance(event, bytes) else json.dumps(event).encode()
            key = b"gone" if event is None else None
            sent.append(producer.send(topic, payload, key, timestamp_ms=timestamp_ms and timestamp_ms(event)))
        producer.flush()
        assert all(each.succeeded() for each in sent)


def positives(score, **fields):
    """Returns 40 new predictions with this score, each with an inline positive label."""
    return [{"id": next(_ids), "score": score, "label": 1} | fields for _ in range(40)]


def send_until(send, score, condition, what):
    """Keeps sending positives with this score, as a live model would, until `condition` holds."""
    return wait_for(lambda: (send(positives(score)), condition())[1], what)


class Daemon:
    """A daemon in a child process, with its configuration and log in `folder`. `process.start()` starts it."""

    def __init__(self, folder, settings, arguments=None, fork=False):
        """`fork` starts the daemon sooner. Benchmarks must not use it: a fork shares memory with the fork server."""
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        self.config = folder / "monitor.yml"
        self.configure(settings)
        arguments = [*arguments, "--listen", self.address] if arguments else ["run", self.config]
        healthy = partial(answers, f"{self.url}/-/healthy")
        self.process = Process("daemon", [*COMMAND, *arguments], folder, healthy, fork=fork)

    def configure(self, settings):
        self.config.write_text(yaml.safe_dump({"listen": self.address, **settings}))

    @property
    def log(self):
        return self.process.log.read_text()

    def get(self, route, **parameters):
        return requests.get(self.url + route, params=parameters, timeout=30)

    def post(self, route, body=None, **options):
        return requests.post(self.url + route, json=body, timeout=60, **options)

    def predict(self, events):
        self.post("/v1/predictions", events).raise_for_status()

    def report(self):
        return self.get("/v1/report").json()

    def series(self, name, **labels):
        """Returns the values of the series that have this name and these labels."""
        # Tests call this in a loop, and parsing the other series would take most of their time.
        lines = [line for line in self.get("/metrics").text.split("\n") if name in line]
        found = parse_series("\n".join(lines)).get(name, [])
        return [value for its_labels, value in found if labels.items() <= its_labels.items()]

    def wait_until_read(self, count, timeout=60):
        """Waits until the daemon has read at least `count` events, and returns its report."""
        wait_for(lambda: self.report()["events"]["read"] >= count, f"{count} events (see {self.process.log})", timeout)
        return self.report()


class Webhook:
    """A local HTTP server that answers each POST with `status`. It keeps the bodies that it answers with 200."""

    def __init__(self):
        self.bodies, self.status, self.refused = [], 200, 0
        webhook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), webhook.status
                if status == 200:
                    webhook.bodies.append(body)
                else:
                    webhook.refused += 1
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}/hook"
        self.apprise_url = self.url.replace("http", "json", 1)
        threading.Thread(target=self.server.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def statuses(self):
        return [body["status"] for body in self.bodies]


@pytest.fixture
def start_daemon(tmp_path_factory):
    """`start_daemon(settings)` gives a daemon that answers. It may still be connecting to Kafka.

    The daemon is forked from a process that has imported the package. `fork=False` starts a new interpreter.
    """
    with ExitStack() as started:

        def start(settings, arguments=None, start=True, fork=True):
            daemon = Daemon(tmp_path_factory.mktemp("daemon"), settings, arguments, fork)
            started.callback(daemon.process.kill)
            if start:
                daemon.process.start()
            return daemon

        yield start


@pytest.fixture
def start_webhook():
    with ExitStack() as started:

        def start():
            webhook = Webhook()
            started.callback(webhook.server.server_close)
            started.callback(webhook.server.shutdown)
            return webhook

        yield start


def refresh(snapshots, changed=True):
    """Takes a snapshot on this thread if one is due, as the daemon's background thread would."""
    snapshots.note(changed, [])
    if snapshots.is_due:
        snapshots.publish(snapshots.begin()())
