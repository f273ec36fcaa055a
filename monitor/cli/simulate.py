"""Implements `simulate`, which sends the demo's traffic to Kafka or to a daemon, or writes it to files."""

import signal
import threading
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from monitor.api.client import DaemonClient
from monitor.cli.options import Token
from monitor.config.base import period
from monitor.config.kafka_rules import require_connectable
from monitor.config.load import load
from monitor.core.errors import UserError
from monitor.core.times import MAX_TIME, SECOND, WallClock, floor, now
from monitor.simulate.sinks import to_daemon, to_folder, to_kafka
from monitor.simulate.traffic import CYCLE, DEFAULT_RATE, HISTORY, Traffic

SEND_EVERY_SECONDS = 0.5


def simulate(
    kafka: Annotated[str | None, typer.Option(metavar="SERVERS", help="Send to these Kafka brokers.")] = None,
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help="Send to the daemon at this URL.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write events and a configuration to this folder.")
    ] = None,
    rate: Annotated[
        float, typer.Option(min=0.01, max=5000, help="Predictions a second for the busiest models.")
    ] = DEFAULT_RATE,
    duration: Annotated[
        int | None,
        typer.Option(
            parser=period, metavar="LENGTH", help="How long, such as 10m. Default: until stopped, or 9m with --out."
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="A random seed, for repeatable traffic.")] = None,
    token: Token = None,
    login: Annotated[
        Path | None, typer.Option(metavar="CONFIG", help="With --kafka, use this configuration's Kafka login.")
    ] = None,
) -> None:
    """Send the demo's traffic to Kafka or to a daemon, or write it to files."""
    if sum(target is not None for target in (kafka, url, out)) != 1:
        raise UserError("Give exactly one of --kafka, --url and --out.")
    login_settings = load(login).kafka if login else None
    if login and not (kafka and login_settings):
        raise UserError("--login needs --kafka, and a configuration that has `kafka`.")
    if login_settings:
        require_connectable(login_settings)
    if out is not None:
        end = floor(now(), SECOND)
        start = end - (duration or CYCLE)
        traffic = Traffic(start, rate, seed)
        with to_folder(out) as sink:
            for second in range(start + SECOND, end + 1, SECOND):
                sink(traffic.until(second))
        return

    stopping = threading.Event()
    with to_kafka(kafka, login_settings) if kafka else nullcontext(to_daemon(DaemonClient(url or "", token))) as sink:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopping.set())
        # Past traffic goes to Kafka only, where a record carries its own arrival time. Over HTTP it would all arrive
        # now, and its labels would seem to take minutes.
        history = HISTORY if kafka and duration is None else 0
        clock = WallClock()
        traffic, end = Traffic(clock.now() - history, rate, seed), clock.now() + (duration or MAX_TIME)
        while clock.now() < end and not stopping.wait(SEND_EVERY_SECONDS):
            sink(traffic.until(min(clock.now(), end)))
