"""Measures real daemons whose many small models are idle, in this tree and in the last release.

Each binary model has two features, and gets 200 labelled predictions. Once those are mature, the daemon is left alone
for a minute, which holds one check of every model, apart from a scrape every 15 seconds.
"""

import argparse
import gzip
import tempfile
from pathlib import Path
from time import monotonic, sleep

import numpy as np
import requests

from benchmarks.speed.measuring import MEGABYTE, cpu_with_children, memory
from benchmarks.speed.revision import RELEASE, ROOT, unpack
from benchmarks.tables import heading, row
from monitor.core.times import MINUTE, now
from tests.running import Daemon
from tests.services.forkserver import COMMAND
from tests.services.process import Process, answers

MODEL = {"task": "binary", "features": {"amount": "numeric", "device": "categorical"}, "labels": {"mature_after": "1m"}}
ROWS, MODELS_PER_REQUEST = 200, 50
SCRAPE_EVERY_SECONDS, SCRAPES = 15, 4
TIMEOUT_SECONDS = 900


def send_rows(daemon: Daemon, names: list[str], span: int) -> None:
    """Sends each model's predictions, dated within the `span` that ended two minutes ago."""
    random = np.random.default_rng(0)
    for first in range(0, len(names), MODELS_PER_REQUEST):
        events = [
            {"model": name, "id": at, "ts": now() - 2 * MINUTE - int(age * span), "score": score}
            | {"label": int(draw < score), "amount": 100 * amount, "device": ("web", "ios", "android")[at % 3]}
            for name in names[first : first + MODELS_PER_REQUEST]
            for at, (age, score, draw, amount) in enumerate(random.random((ROWS, 4)).tolist())
        ]
        requests.post(f"{daemon.url}/v1/predictions", json=events, timeout=TIMEOUT_SECONDS).raise_for_status()


def scrape(daemon: Daemon) -> bytes:
    """Waits for the next scrape, and returns its body as Prometheus receives it: compressed."""
    sleep(SCRAPE_EVERY_SECONDS)
    with requests.get(f"{daemon.url}/metrics", headers={"Accept-Encoding": "gzip"}, stream=True, timeout=60) as reply:
        return reply.raw.read()


def measure(title: str, tree: Path, count: int, span: int) -> None:
    names = [f"model_{number}" for number in range(count)]
    with tempfile.TemporaryDirectory() as scratch:
        daemon = Daemon(Path(scratch), {"models": dict.fromkeys(names, MODEL)})
        command, healthy = [*COMMAND, "run", daemon.config], f"{daemon.url}/-/healthy"
        process = Process("daemon", command, Path(scratch), lambda: answers(healthy), cwd=tree)
        try:
            process.start(TIMEOUT_SECONDS)
            send_rows(daemon, names, span)
            deadline = monotonic() + TIMEOUT_SECONDS
            while gzip.decompress(scrape(daemon)).count(b"\nmodel_monitor_mature_until_timestamp_seconds") < count:
                assert monotonic() < deadline, "the models' rows did not become mature"
            began, used = monotonic(), cpu_with_children(process.pid)
            for _ in range(SCRAPES):
                body = scrape(daemon)
            share = (cpu_with_children(process.pid) - used) / (monotonic() - began)
            resident = memory("VmRSS", process.pid)
            process.kill()
            process.start(TIMEOUT_SECONDS)
            start = cpu_with_children(process.pid)
        finally:
            process.kill()
    text = gzip.decompress(body)
    series = sum(not line.startswith(b"#") for line in text.splitlines())
    sizes = f"{len(text) / MEGABYTE:.1f}", f"{len(body) / MEGABYTE:.2f}"
    row(title, count, f"{share:.1%}", f"{resident:.0f}", f"{series:,}", *sizes, f"{start:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.fleet", description=__doc__)
    parser.add_argument("--models", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--minutes", type=int, default=1, help="the time that the rows span; by default 1")
    parser.add_argument("--only", choices=("tree", "release"), help="measure only this tree, or only the release")
    options = parser.parse_args()
    heading("", "Models", "Idle CPU", "Resident MB", "Series", "Scrape MB", "Gzipped MB", "Restart, CPU-s")
    with tempfile.TemporaryDirectory() as scratch:
        trees = {} if options.only == "release" else {"This tree": ROOT}
        if options.only != "tree":
            trees[RELEASE] = unpack(RELEASE, Path(scratch))
        for title, tree in trees.items():
            for count in options.models:
                measure(title, tree, count, options.minutes * MINUTE)


if __name__ == "__main__":
    main()
