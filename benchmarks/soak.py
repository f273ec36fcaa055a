"""Kills the daemon under traffic, damages its index, and compares its counts with an undisturbed daemon's.

python -m benchmarks.soak [--kills N] [--restarts N] [--incidents N] [--seed N]
"""

import argparse
import math
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from benchmarks.soak_traffic import Traffic
from benchmarks.soak_victim import MOMENTS, TIMEOUT_SECONDS, Victim
from tests.index_damage import FAULTS
from tests.running import Daemon, Webhook
from tests.services.broker import Broker
from tests.services.waiting import wait_for

MODEL = {
    "task": "binary",
    "features": {"amount": "numeric"},
    "segments": ["country"],
    "bucket": "2s",
    "windows": ["8s"],
    "labels": {"mature_after": "2s"},
    "alerts": [{"metric": "recall", "below": 0.6}],
}
HEALTHY = "healthy"
KILLS_TO_REPAIR = 3
"""An incident is repaired this many kills after its notification.

An incident that both starts and ends within a backlog is never notified.
"""
HISTORY_STEP = 10
ROUNDING = 1e-9
"""The tolerance for comparing floats. The last digits of a sum depend on the sizes of the batches."""


@dataclass
class Result:
    """What a soak did. `faults` describes each wrong figure or notification, and is empty if the soak passed."""

    kills: Counter[str] = field(default_factory=Counter)
    damaged_files: Counter[str] = field(default_factory=Counter)
    rebuilt_files: int = 0
    events: int = 0
    figures: int = 0
    notifications: int = 0
    repeats: int = 0
    faults: list[str] = field(default_factory=list)


def soak(folder: Path, broker: Broker, kills: int, restarts: int, incidents: int, seed: int) -> Result:
    """Kills the daemon `kills` times, restarts the broker `restarts` times, and breaks `incidents` models."""
    rng, result, began = random.Random(seed), Result(), time.time()
    planted = {kills * (at + 1) // (incidents + 2): f"incident-{at + 1}" for at in range(incidents)}
    if len(planted) < incidents:
        raise ValueError(f"{incidents} incidents need at least {incidents + 2} kills")
    models, topics = [HEALTHY, *planted.values()], (broker.topic(3), broker.topic(2))
    kafka = {"bootstrap_servers": broker.address, "predictions": topics[0], "outcomes": topics[1]}
    settings = {"kafka": kafka, "models": dict.fromkeys(models, MODEL)}
    moments = [MOMENTS[at % len(MOMENTS)] for at in range(kills)]
    rng.shuffle(moments)
    restart_at = rng.sample([at for at, moment in enumerate(moments) if moment != "starting"], restarts)
    with ExitStack() as stack:
        webhook = Webhook()
        stack.callback(webhook.server.shutdown)
        disturbed = _daemon(stack, folder / "disturbed", settings | {"notify": [{"webhook": webhook.url}]})
        traffic = Traffic(broker.address, topics, models, seed)
        stack.callback(traffic.stop)

        def notified(status: str) -> set[str]:
            return {body["groupLabels"].get("model") for body in webhook.bodies if body["status"] == status}

        def restart_broker() -> None:
            broker.stop()
            broker.start()

        victim, repair_at = Victim(disturbed, webhook, rng), {}
        for at, moment in enumerate(moments):
            repair_at = dict.fromkeys(notified("firing"), at + KILLS_TO_REPAIR) | repair_at
            traffic.broken = {name for start, name in planted.items() if start <= at < repair_at.get(name, kills)}
            result.kills[victim.live_once(moment, restart_broker if at in restart_at else None)] += 1
            fault = FAULTS[result.damaged_files.total() % len(FAULTS)]
            # Only every second start meets new damage, so that sound files are loaded and merged too.
            if at % 2 and victim.damage_index(fault):
                result.damaged_files[fault] += 1
            print(f"kill {at + 1} of {kills}, after {time.time() - began:.0f} s", file=sys.stderr)

        disturbed.process.start()
        wait_for(lambda: notified("firing") >= {*planted.values()}, "every incident to be notified", TIMEOUT_SECONDS)
        traffic.broken = set()
        wait_for(lambda: notified("resolved") >= {*planted.values()}, "every incident to be resolved", TIMEOUT_SECONDS)
        traffic.stop()
        if traffic.undelivered:
            raise RuntimeError(f"The producer failed, so the soak shows nothing: {traffic.undelivered[0]!r}")
        span = int(began) // HISTORY_STEP * HISTORY_STEP, time.time()
        found = _figures(disturbed, span)
        disturbed.process.stop()
        undisturbed = _daemon(stack, folder / "undisturbed", settings)
        undisturbed.process.start()
        expected = _figures(undisturbed, span)

    result.events, result.figures = traffic.statuses.total(), len(expected)
    result.notifications = len({(body["groupKey"], body["status"]) for body in webhook.bodies})
    result.repeats = len(webhook.bodies) - result.notifications
    result.faults += differences(found, expected, "undisturbed")
    sent = _as_sent(traffic)
    result.faults += differences({key: found.get(key) for key in sent}, sent, "sent")
    result.faults += wrong_notifications(webhook.bodies, [*planted.values()])
    result.rebuilt_files = len(set(re.findall(r"from the journal: (\S+) is ", disturbed.log)))
    if "does not fit the state" in disturbed.log:
        result.faults.append("A kill has left an index file that does not fit the state")
    if "Traceback" in disturbed.log:
        result.faults.append("The daemon's log has a traceback")
    return result


def differences(found: dict[str, object], expected: dict[str, object], source: str) -> Iterator[str]:
    """Describes each figure that differs from the expected one. `source` names the source of the expected figures."""
    for key in sorted(found.keys() | expected.keys()):
        pair = found.get(key, "absent"), expected.get(key, "absent")
        are_floats = all(isinstance(value, float) for value in pair)
        if not (math.isclose(*pair, rel_tol=ROUNDING, abs_tol=ROUNDING) if are_floats else pair[0] == pair[1]):
            yield f"{key} is {pair[0]}; {source}, {pair[1]}"


def wrong_notifications(bodies: list[dict], incidents: list[str]) -> Iterator[str]:
    """Checks that each incident is notified as firing and then as resolved, under one id, and nothing else is."""
    for model in sorted({*incidents, *(str(body["groupLabels"].get("model")) for body in bodies)}):
        its = [body for body in bodies if str(body["groupLabels"].get("model")) == model]
        identities = {(body["groupKey"], alert["fingerprint"]) for body in its for alert in body["alerts"]}
        statuses = [body["status"] for body in its]
        in_order = statuses == sorted(statuses) and {*statuses} == {"firing", "resolved"}
        if model not in incidents or len(identities) != 1 or not in_order:
            yield f"The notifications of {model} were {statuses}, under {len(identities)} identities"


def _daemon(stack: ExitStack, folder: Path, settings: dict) -> Daemon:
    folder.mkdir()
    daemon = Daemon(folder, settings)
    stack.callback(daemon.process.kill)
    return daemon


def _figures(daemon: Daemon, span: tuple[int, float]) -> dict[str, object]:
    """Returns the figures that no longer change with time, once the daemon has read to the end of the span."""

    def caught_up() -> bool:
        clocks = [model["clock"] for model in daemon.report()["models"].values()]
        return all(clock and datetime.fromisoformat(clock).timestamp() > span[1] for clock in clocks)

    wait_for(caught_up, "the daemon to catch up", 10 * TIMEOUT_SECONDS)
    report = daemon.report()
    figures = {"events": report["events"]}
    for name, model in report["models"].items():
        version = model["versions"]["default"]
        query = {"model": name, "metric": "recall", "from": span[0], "to": int(span[1]), "step": f"{HISTORY_STEP}s"}
        points = daemon.get("/v1/history", **query).json()["versions"]["default"]
        figures[name] = {
            **{key: model[key] for key in ("waiting_outcomes", "unmatched_outcomes", "stored_ids", "irregular")},
            "total": version["total"],
            "segments": {value: each["total"] for value, each in version["segments"]["country"].items()},
            "history": [{key: point[key] for key in ("start", "predictions", "labelled", "value")} for point in points],
        }
    return dict(_flat(figures))


def _as_sent(traffic: Traffic) -> dict[str, object]:
    """Returns the figures that the report must have, by the producer's own counts."""
    figures = {"events": {"read": traffic.statuses.total(), **traffic.statuses}}
    for name, counts in traffic.confusion.items():
        total = {"predictions": traffic.predictions[name], "confusion": {"counts": counts}}
        figures[name] = {"waiting_outcomes": traffic.orphans[name], "total": total}
    return dict(_flat(figures))


def _flat(document: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Yields each leaf of a JSON document with its path, such as `/events/read`."""
    if isinstance(document, dict | list):
        for key, value in document.items() if isinstance(document, dict) else enumerate(document):
            yield from _flat(value, f"{path}/{key}")
    else:
        yield path, document


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"kills": 100, "restarts": 5, "incidents": 4, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="soak-") as scratch, Broker(Path(scratch)) as broker:
        result = soak(Path(scratch), broker, **vars(options))
    kills = ", ".join(f"{count} while {moment}" for moment, count in result.kills.items())
    print(f"{options.kills} kills ({kills}) and {options.restarts} broker restarts in {time.monotonic() - began:.0f} s")
    damage = ", ".join(f"{count} {fault}" for fault, count in result.damaged_files.items())
    print(f"Index files: {damage}; {result.rebuilt_files} rebuilt")
    print(f"{result.events:,} events; {result.figures:,} figures compared")
    print(f"{options.incidents} incidents; {result.notifications} notifications, and {result.repeats} repeats")
    print(*result.faults, f"{len(result.faults)} faults", sep="\n")
    sys.exit(bool(result.faults))


if __name__ == "__main__":
    main()
