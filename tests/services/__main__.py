"""`python -m tests.services fetch` gets every service; `kafka` and `postgres` each run a server."""

import argparse
import os
import signal
import sys
import tempfile
from math import inf
from pathlib import Path

from tests.services import programs
from tests.services.broker import Broker
from tests.services.grafana_data import grafana_data
from tests.services.packages import Unavailable
from tests.services.waiting import wait_for

TOPICS = ("predictions", "outcomes")


def fetch() -> int:
    missing = []
    for program in (*programs.ALL, grafana_data):
        print(f"{program.__name__}: ", end="", flush=True)
        try:
            print(program())
        except Unavailable as error:
            print(f"MISSING: {error}")
            missing.append(program.__name__)
    if not missing:
        return 0
    if os.environ.get("MONITOR_REQUIRE_SERVICES") == "1":
        print(f"MONITOR_REQUIRE_SERVICES=1, but these are missing: {', '.join(missing)}.", file=sys.stderr)
        return 1
    print(f"Tests that need these are skipped: {', '.join(missing)}.", file=sys.stderr)
    return 0


def kafka() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Starting Kafka...", file=sys.stderr)
    try:
        with tempfile.TemporaryDirectory(prefix="kafka-") as folder, Broker(Path(folder)) as broker:
            for topic in TOPICS:
                broker.create(topic)
            print(f"It has the topics {' and '.join(TOPICS)}. Ctrl-C stops it and deletes its data.", file=sys.stderr)
            print(broker.address, flush=True)
            wait_for(lambda: not broker.process.running, "the broker to exit", timeout=inf)
            print(f"Kafka has exited:\n{broker.process.last_output()}", file=sys.stderr)
    except Unavailable as error:
        print(f"Kafka cannot be started: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 0
    return 1


def postgres() -> int:
    # Only here, since `make kafka` does without the driver.
    from tests.services.postgres import Postgres

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Starting PostgreSQL...", file=sys.stderr)
    try:
        with tempfile.TemporaryDirectory(prefix="postgres-") as folder, Postgres(Path(folder)) as server:
            print("This URL can serve as `state`. Ctrl-C stops the server and deletes its data.", file=sys.stderr)
            print(server.database(), flush=True)
            wait_for(lambda: not server.process.running, "the server to exit", timeout=inf)
            print(f"PostgreSQL has exited:\n{server.process.last_output()}", file=sys.stderr)
    except Unavailable as error:
        print(f"PostgreSQL cannot be started: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 0
    return 1


if __name__ == "__main__":
    commands = {"fetch": fetch, "kafka": kafka, "postgres": postgres}
    parser = argparse.ArgumentParser(prog="python -m tests.services", description=__doc__)
    parser.add_argument("command", choices=commands)
    sys.exit(commands[parser.parse_args().command]())
