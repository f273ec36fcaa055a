"""Implements `run` and `demo`, which run the daemon in this process until a signal ends it."""

import logging
import os
import signal
import tempfile
from importlib.resources import as_file
from pathlib import Path
from typing import Annotated

import typer

from monitor.api.access import warn_if_open
from monitor.api.server import serving
from monitor.cli.options import Config
from monitor.cli.printing import escape_log_record, say
from monitor.config.base import DEFAULT_ADDRESS, Address
from monitor.config.configuration import Configuration
from monitor.config.kafka_rules import require_connectable
from monitor.config.load import load, own_settings, read_configuration
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.core.times import now
from monitor.runtime.cluster.worker import Worker
from monitor.runtime.daemon.commands import Unavailable
from monitor.runtime.daemon.service import ReadSettings, Service
from monitor.runtime.daemon.source import Feed
from monitor.simulate.traffic import CONFIGURATION, DEFAULT_RATE, HISTORY, Traffic

log = logging.getLogger(__name__)

DEMO_GREETING = """
Open http://{address}, or run `model-monitor report --url {address}`. Ctrl-C stops the demo.
Five models are serving. Their labels take seconds, where real ones take days. What to watch for:
  now             `loans` has slow labels and a nowcast, and `delivery` forecasts quantiles
  in about 20 s   payments from Brazil lose the feature `amount`, and `fraud` gets a warning
  in about 40 s   the labels confirm a drop. The incident names the slice, and leads to its worst rows
  in about 70 s   v2 of the recommender `picks` wins its A/B test, in which a covariate adjusts revenue
  in about 4 min  the feature is back, and the alerts have ended. It breaks again every 9 minutes
"""


def serve(read_settings: ReadSettings, feed: Feed | None = None, greeting: str = "") -> None:
    """Runs a single daemon, or a cluster's worker, with its HTTP server. Returns after SIGTERM or SIGINT.

    `read_settings` is called at the start and for each reload. `feed` is a source of events within the process.
    `greeting` is printed once the server listens, with `{address}` filled in.
    """

    def read_and_check() -> Settings | Configuration:
        settings = read_settings()
        if kafka := own_settings(settings).kafka:
            require_connectable(kafka)
        warn_if_open(own_settings(settings))
        return settings

    for handler in logging.getLogger().handlers:
        handler.addFilter(escape_log_record)
    signals = _catch_signals(signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    # The first settings decide between a daemon and a worker, which then gets them without a second read.
    first = [read_and_check()]

    def read() -> Settings | Configuration:
        return first.pop() if first else read_and_check()

    with (
        Worker(read) if own_settings(first[0]).cluster else Service(read, feed) as service,
        serving(service) as address,
    ):
        log.info("Watching %s on http://%s", ", ".join(service.settings.models), address)
        say(*greeting.format(address=address).splitlines())
        while os.read(signals, 1)[0] == signal.SIGHUP:
            try:
                service.reload()
            except (UserError, Unavailable) as error:
                for line in f"The configuration was not reloaded. {error}".splitlines():
                    log.error("%s", line)
            except Exception:
                log.exception("The configuration was not reloaded")
    log.info("Stopped")


def _catch_signals(*numbers: int) -> int:
    """Returns a pipe from which each of these signals can be read, as one byte.

    A handler in Python cannot wake the main thread if the signal comes just before that thread blocks, or reaches
    another thread.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return reading


def run(config: Config) -> None:
    """Run the daemon. SIGTERM saves its state and stops it. SIGHUP reloads the configuration."""
    serve(lambda: read_configuration(config))


def demo(
    listen: Annotated[str, typer.Option(metavar="ADDR", help="The host:port to listen on.")] = str(DEFAULT_ADDRESS),
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the state in this folder, so that it survives a restart.")
    ] = None,
) -> None:
    """Run the daemon on simulated traffic, with no other service."""
    try:
        address = Address.parse(listen)
    except ValueError as error:
        raise UserError(f"--listen: {error}.") from None
    with tempfile.TemporaryDirectory(prefix="model-monitor-") as scratch, as_file(CONFIGURATION) as path:
        settings = load(path).model_copy(update={"listen": address, "state": state or Path(scratch)})
        log.info("Replaying the simulated history")
        serve(lambda: settings, Traffic(now() - HISTORY, DEFAULT_RATE).records, DEMO_GREETING)
