"""Times one-event POSTs to a real daemon during a reload, a first check, a report, a page view and queries.

A POST is due every 0.2 s, whether or not the earlier ones have been answered, and its time counts from when it was due.
They go in turn to the model that the work is about, and to another model.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import numpy as np
import requests

from benchmarks.speed.revision import RELEASE, ROOT, unpack
from monitor.core.times import DAY, HOUR, now
from tests.running import Daemon
from tests.services.process import Process, answers

EVERY_SECONDS, TARGET_SECONDS, TIMEOUT_SECONDS = 0.2, 0.5, 600
MIN_SECONDS = 6
"""Quick work is repeated for this long."""
BUSY, OTHER = "m0", "other"
SMALL = {"task": "binary", "features": {"x0": "numeric"}, "segments": ["country"], "labels": {"mature_after": "1m"}}
LARGE = SMALL | {"features": {f"x{number}": "numeric" for number in range(20)}}
_ids = itertools.count()


def history(model: str, count: int, days: int, features: int = 1, countries: int = 5, versions: int = 1) -> bytes:
    """Returns labelled predictions that are spread evenly over the latest days."""
    random, times = np.random.default_rng(0), np.linspace(now() - days * DAY, now() - HOUR, count).astype(int)
    scores, values = random.beta(1, 4, count), random.normal(size=(count, features)).round(3).tolist()
    labels, country, version = (
        random.random(count) < scores,
        *(random.integers(n, size=count) for n in (countries, versions)),
    )
    events = (
        {"model": model, "id": next(_ids), "ts": int(times[at]), "score": scores[at], "label": int(labels[at])}
        | {"country": f"c{country[at]}", "version": f"v{version[at]}"}
        | {f"x{number}": value for number, value in enumerate(values[at])}
        for at in range(count)
    )
    return "\n".join(map(json.dumps, events)).encode()


class Bench:
    """A daemon that runs the package in `tree`."""

    def __init__(self, tree: Path, folder: Path, models: dict[str, Any]) -> None:
        self.models, self._tree = models | {OTHER: SMALL}, tree
        self.daemon = daemon = Daemon(folder, {"models": self.models})
        command = ["env", f"PYTHONPATH={tree}", sys.executable, "-m", "monitor", "run", daemon.config]
        daemon.process = Process("daemon", command, folder, partial(answers, f"{daemon.url}/-/healthy"), cwd=tree)

    def call(self, route: str, body: bytes | None = None) -> requests.Response:
        method, headers = "GET" if body is None else "POST", {"Content-Type": "application/x-ndjson"}
        reply = requests.request(method, self.daemon.url + route, data=body, headers=headers, timeout=TIMEOUT_SECONDS)
        reply.raise_for_status()
        return reply

    def load(self, lines: bytes) -> None:
        events = lines.split(b"\n")
        for first in range(0, len(events), 20_000):
            self.call("/v1/predictions", b"\n".join(events[first : first + 20_000]))

    def reload(self, edits: dict[str, Any]) -> None:
        self.models |= edits
        self.daemon.configure({"models": self.models})
        self.call("/-/reload", b"")

    def await_check(self) -> None:
        """Returns once the busy model has been checked, and a report shows that. Its `check_every` must be short."""
        while not (found := self.call("/v1/report").json()["models"][BUSY])["mature_until"] or not found["versions"]:
            sleep(2)

    def measure(self, name: str, work: Callable[[], object]) -> None:
        """Prints the times of the POSTs that are due during some work."""
        is_done = threading.Event()

        def post(number: int, due: float) -> float:
            event = {
                "model": (BUSY, OTHER)[number % 2],
                "id": next(_ids),
                "score": 0.2,
                "version": "v0",
                "country": "c0",
            }
            with suppress(requests.RequestException):
                self.call("/v1/predictions", json.dumps(event).encode())
                return monotonic() - due
            return TIMEOUT_SECONDS

        def probe() -> list[float]:
            sent = []
            with ThreadPoolExecutor(100) as threads:
                while not is_done.wait(max((due := began + len(sent) * EVERY_SECONDS) - monotonic(), 0)):
                    sent.append(threads.submit(post, len(sent), due))
            return [each.result() for each in sent]

        with ThreadPoolExecutor(1) as thread:
            began = monotonic()
            probing = thread.submit(probe)
            try:
                while monotonic() < began + MIN_SECONDS:
                    work()
            finally:
                is_done.set()
            lasted, times = monotonic() - began, np.array(probing.result())
        print(
            f"{name:36} {'this tree' if self._tree == ROOT else 'release':9} {lasted:6.1f} {len(times):6} "
            f"{np.median(times):7.2f} {np.quantile(times, 0.99):7.2f} {times.max():7.2f} "
            f"{np.mean(times <= TARGET_SECONDS):7.1%} {os.getloadavg()[0]:5.1f}",
            flush=True,
        )


@contextmanager
def running(tree: Path, models: dict[str, Any]) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(tree, Path(folder), models)
        bench.daemon.process.start(TIMEOUT_SECONDS)
        try:
            yield bench
        finally:
            bench.daemon.process.kill()


def fleet(tree: Path, _: argparse.Namespace) -> None:
    names = [f"m{number}" for number in range(99)]
    with running(tree, dict.fromkeys(names, SMALL)) as bench:
        bench.load(b"\n".join(history(name, 200, days=1) for name in names))
        bench.measure("adding a model to 100", lambda: bench.reload({f"new{next(_ids)}": SMALL}))
        bench.measure("the page of 100 models", lambda: bench.call("/"))
        bench.measure("their report and scrape", lambda: (bench.call("/v1/report"), bench.call("/metrics")))


def large(tree: Path, options: argparse.Namespace) -> None:
    names, thresholds = [f"m{number}" for number in range(options.models)], itertools.cycle([0.4, 0.5])
    with running(tree, dict.fromkeys(names, LARGE)) as bench:
        for name in names:
            bench.load(history(name, options.events, days=30, features=20, countries=50))
        bench.measure(f"adding a model to {len(names)} large ones", lambda: bench.reload({f"new{next(_ids)}": SMALL}))
        bench.measure("editing a large model", lambda: bench.reload({BUSY: LARGE | {"threshold": next(thresholds)}}))
        bench.measure("its page", lambda: bench.call(f"/?model={BUSY}&span=all"))
        bench.measure("its history", lambda: bench.call(f"/v1/history?model={BUSY}&metric=auc&from={now() - 30 * DAY}"))
        if tree == ROOT:  # The release keeps no rows.
            bench.measure("a slice of it", lambda: bench.call(f"/v1/slice?model={BUSY}&by=country"))


def first_check(name: str, model: dict[str, Any], tree: Path, options: argparse.Namespace, **spread: int) -> None:
    with running(tree, {BUSY: SMALL | model | {"check_every": "20s"}}) as bench:
        lines = history(BUSY, options.events, days=10, **spread)
        sleep(max(20 - now() / 1e6 % 20, 0))  # The events come just after a check, so that the next has them all.
        bench.load(lines)
        bench.measure(name, bench.await_check)


CASES: dict[str, Callable[[Path, argparse.Namespace], None]] = {
    "fleet": fleet,
    "large": large,
    "segments": partial(
        first_check, "a first check, 1,000 segment values", {"segments": {"country": {"max": 1000}}}, countries=1000
    ),
    "versions": partial(first_check, "a first check, 200 versions", {}, versions=200),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.latency", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}; by default all")
    parser.add_argument("--models", type=int, default=20, help="how many large models there are")
    parser.add_argument("--events", type=int, default=100_000, help="the history of a model, unless it is a small one")
    parser.add_argument("--alone", action="store_true", help="leave out the last release")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        trees = [ROOT] if arguments.alone else [ROOT, unpack(RELEASE, Path(scratch))]
        print(
            f"{'During':36} {'':9} {'for s':>6} {'POSTs':>6} {'median':>7} {'99%':>7} {'most':>7} {'≤ 0.5 s':>7}  load"
        )
        for case, package in itertools.product(arguments.cases or CASES, trees):
            CASES[case](package, arguments)
