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


def _serve(name: str, kind, prepare) -> int:
    """Runs a server until Ctrl-C. `prepare(server)` returns a line that describes the server, and its address."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"Starting {name}...", file=sys.stderr)
    try:
        with tempfile.TemporaryDirectory(prefix=f"{name.lower()}-") as folder, kind(Path(folder)) as server:
            about, address = prepare(server)
            print(f"{about} Ctrl-C stops it and deletes its data.", file=sys.stderr)
            print(address, flush=True)
            wait_for(lambda: not server.process.running, f"{name} to exit", timeout=inf)
            print(f"{name} has exited:\n{server.process.last_output()}", file=sys.stderr)
    except Unavailable as error:
        print(f"{name} cannot be started: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 0
    return 1


def kafka() -> int:
    def prepare(broker):
        for topic in TOPICS:
            broker.create(topic)
        return f"It has the topics {' and '.join(TOPICS)}.", broker.address

    return _serve("Kafka", Broker, prepare)


def postgres() -> int:
    # Imported here, so that `make kafka` works without the PostgreSQL driver.
    from tests.services.postgres import Postgres

    return _serve("PostgreSQL", Postgres, lambda server: ("Its URL can serve as `state`.", server.database()))


if __name__ == "__main__":
    commands = {"fetch": fetch, "kafka": kafka, "postgres": postgres}
    parser = argparse.ArgumentParser(prog="python -m tests.services", description=__doc__)
    parser.add_argument("command", choices=commands)
    sys.exit(commands[parser.parse_args().command]())
