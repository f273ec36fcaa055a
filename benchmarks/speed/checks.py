"""Times the start and the checks of a real daemon, in the last release and in this tree, on the same state.

The daemon has 20 models, each with 50 segment values, 20 features and 30 days.
"""

import argparse
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from itertools import count, product
from pathlib import Path
from time import monotonic, sleep

import numpy as np
import requests

from benchmarks import workload
from benchmarks.speed.measuring import cpu_with_children, memory
from benchmarks.speed.revision import RELEASE, ROOT, unpack
from monitor.core.times import now
from monitor.store.sqlite import FILE_NAME
from tests.running import Daemon, parse_series
from tests.services.forkserver import COMMAND
from tests.services.process import Process, answers

FEATURES, DAYS, PER_HOUR = 20, 30, 1000
MODEL = workload.MODEL | {"features": {f"x{number}": "numeric" for number in range(FEATURES)}}
SCRAPE_EVERY_SECONDS = 2
START_SECONDS = 1200
_PER_MINUTE = PER_HOUR // 60
_first_numbers = count(DAYS * 24 * PER_HOUR, _PER_MINUTE)


def make_history(state: Path, release: Path) -> None:
    """Fills the history of the model `m0` with the release's own benchmark, which has the same model and traffic."""
    code = "import pathlib, sys, benchmarks.speed.checks as own; own.make_history(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, state], cwd=release, check=True)


def copy_history(state: Path, names: list[str]) -> None:
    """Copies the first model's stored rows to every other model. The state has the release's format."""
    with closing(sqlite3.connect(state / FILE_NAME)) as connection, connection:
        for name, table in product(names[1:], ("journal", "changes", "buckets", "documents")):
            every = connection.execute("SELECT name FROM pragma_table_info(?)", (table,))
            columns = ", ".join(column for (column,) in every if column not in ("id", "model"))
            copy = f"INSERT INTO {table} (model, {columns}) SELECT ?, {columns} FROM {table} WHERE model = ?"
            connection.execute(copy, (name, names[0]))


def send(daemon: Daemon, names: list[str]) -> None:
    """Sends each model a minute's predictions and their labels."""
    numbers, times = next(_first_numbers) + np.arange(_PER_MINUTE), np.full(_PER_MINUTE, now())
    sides = {
        "predictions": workload.predictions(numbers, times, FEATURES),
        "outcomes": workload.outcomes(numbers, times),
    }
    for route, payloads in sides.items():
        lines = [b'{"model": "%s", %s' % (name.encode(), each[1:]) for name in names for each in payloads]
        headers = {"Content-Type": "application/x-ndjson"}
        requests.post(f"{daemon.url}/v1/{route}", b"\n".join(lines), headers=headers, timeout=600).raise_for_status()


def watch(daemon: Daemon, names: list[str], rounds: int) -> None:
    """Prints the time that each round of checks takes, and then the time of the scrapes."""
    scrapes, before = [], (0.0, 0.0)
    send(daemon, names)
    while rounds:
        sleep(SCRAPE_EVERY_SECONDS)
        began = monotonic()
        text = daemon.get("/metrics").text
        scrapes.append(monotonic() - began)
        series = parse_series("\n".join(line for line in text.splitlines() if "_check_duration_" in line))
        checks, seconds = (series[f"check_duration_seconds_{part}"][0][1] for part in ("count", "sum"))
        if checks >= before[0] + len(names):
            print(f"  {seconds - before[1]:.2f} s for the next {checks - before[0]:.0f} checks", flush=True)
            before, rounds = (checks, seconds), rounds - 1
            send(daemon, names)
    print(f"  Scrapes of {len(text) / 1e6:.1f} MB: median {np.median(scrapes):.2f} s, slowest {max(scrapes):.2f} s")


def run(title: str, tree: Path, folder: Path, names: list[str], rounds: int) -> float:
    """Runs the package in `tree`, and kills it after some rounds. Returns the CPU time from its start to ready."""
    daemon = Daemon(folder, {"models": dict.fromkeys(names, MODEL)})
    command = [*COMMAND, "run", daemon.config]
    process = Process("daemon", command, folder, lambda: answers(f"{daemon.url}/-/ready"), cwd=tree)
    began = monotonic()
    try:
        process.start(START_SECONDS)
        used = cpu_with_children(process.pid)
        print(f"{title}: ready after {used:.1f} CPU-seconds, and {monotonic() - began:.0f} s", flush=True)
        watch(daemon, names, rounds)
        print(f"  Heap {memory('RssAnon', process.pid):.0f} MB", flush=True)
    finally:
        process.kill()
    return used


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.checks", description=__doc__)
    parser.add_argument("--models", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2, help="of checks after each start; they are a minute apart")
    options = parser.parse_args()
    names = [f"m{number}" for number in range(options.models)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        release = unpack(RELEASE, folder / "release", "benchmarks", "tests/*.py")
        make_history(folder / "state", release)
        copy_history(folder / "state", names)
        before = run(RELEASE, release, folder, names, options.rounds)
        run("This tree, upgrading the state and with no fits", ROOT, folder, names, options.rounds)
        after = run("This tree, started again", ROOT, folder, names, options.rounds)
        print(f"A start takes {after / before:.2f} times the release's CPU time")


if __name__ == "__main__":
    main()
