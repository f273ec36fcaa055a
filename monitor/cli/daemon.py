"""`run` and `demo`."""

import logging
import queue
import signal
import tempfile
from collections.abc import Callable
from importlib.resources import as_file
from pathlib import Path
from typing import Annotated

import typer

from monitor.cli.options import Config
from monitor.cli.printing import say
from monitor.cli.simulate import DEFAULT_RATE
from monitor.cluster.worker import Worker
from monitor.config.address import Address
from monitor.config.load import load
from monitor.config.settings import DEFAULT_ADDRESS, Settings
from monitor.daemon.service import Service
from monitor.daemon.session import Feed
from monitor.daemon.writer import Unavailable
from monitor.errors import UserError
from monitor.simulate.traffic import CONFIGURATION, HISTORY, Traffic
from monitor.times import now
from monitor.web.access import warn_if_open
from monitor.web.server import serving

log = logging.getLogger(__name__)

STORY = """
Open http://{address}, or run `model-monitor report --url {address}`. Ctrl-C stops the demo.
Four models are serving, and their labels come up to 10 seconds late. What to watch for:
  in about 20 s   payments from Brazil lose the feature `amount`, and the fraud model's drift shows it
  in about 40 s   the labels confirm a drop, and the alert names where to look
  in about 70 s   v2 of the recommender `picks` wins its A/B test
  in about 4 min  the feature is back, and the alerts have ended. It breaks again every 9 minutes
"""


def run(config: Config) -> None:
    """Run the daemon. SIGTERM commits and exits; SIGHUP reloads the configuration."""
    _serve(lambda: load(config))


def demo(
    listen: Annotated[str, typer.Option(metavar="ADDR", help="Where to serve.")] = str(DEFAULT_ADDRESS),
    state: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the state there, for a restart.")] = None,
) -> None:
    """Run the daemon on simulated traffic, with no other service."""
    try:
        address = Address.parse(listen)
    except ValueError as error:
        raise UserError(f"--listen: {error}.") from None
    with tempfile.TemporaryDirectory(prefix="model-monitor-") as scratch, as_file(CONFIGURATION) as path:
        settings = load(path).model_copy(update={"listen": address, "state": state or Path(scratch)})
        log.info("Replaying the simulated history")
        _serve(lambda: settings, Traffic(now() - HISTORY, DEFAULT_RATE).records, STORY)


def _serve(read_settings: Callable[[], Settings], feed: Feed | None = None, greeting: str = "") -> None:
    def read_and_warn() -> Settings:
        settings = read_settings()
        warn_if_open(settings)
        return settings

    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.put(received))
    first = [read_and_warn()]

    def read() -> Settings:
        return first.pop() if first else read_and_warn()

    with Worker(read) if first[0].cluster else Service(read, feed) as service, serving(service) as address:
        log.info("Watching %s on http://%s", ", ".join(service.settings.models), address)
        say(*greeting.format(address=address).splitlines())
        while signals.get() == signal.SIGHUP:
            try:
                service.reload()
            except (UserError, Unavailable) as error:
                log.error("The configuration was not reloaded. %s", error)
            except Exception:
                log.exception("The configuration was not reloaded")
    log.info("Stopped")
