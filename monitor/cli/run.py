"""`run`.

Running the daemon in this process, until a signal ends it.
"""

import logging
import queue
import signal
from collections.abc import Callable

from monitor.api.access import warn_if_open
from monitor.api.server import serving
from monitor.cli.options import Config
from monitor.cli.printing import escape_log_record, say
from monitor.config.load import load
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.runtime.cluster.worker import Worker
from monitor.runtime.daemon.commands import Unavailable
from monitor.runtime.daemon.service import Service
from monitor.runtime.daemon.state import Feed

log = logging.getLogger(__name__)


def serve(read_settings: Callable[[], Settings], feed: Feed | None = None, greeting: str = "") -> None:
    def read_and_warn() -> Settings:
        settings = read_settings()
        warn_if_open(settings)
        return settings

    for handler in logging.getLogger().handlers:
        handler.addFilter(escape_log_record)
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
                for line in f"The configuration was not reloaded. {error}".splitlines():
                    log.error("%s", line)
            except Exception:
                log.exception("The configuration was not reloaded")
    log.info("Stopped")


def run(config: Config) -> None:
    """Run the daemon. SIGTERM commits and exits; SIGHUP reloads the configuration."""
    serve(lambda: load(config))
