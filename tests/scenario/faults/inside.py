"""Runs the daemon and its routes on threads of the test's own process."""

from contextlib import ExitStack

from monitor.api.server import serving
from monitor.config.load import load
from monitor.runtime.daemon.service import Service
from tests.running import Daemon
from tests.services.waiting import wait_for

PLAIN = {"task": "binary", "bucket": "1s", "windows": ["10m"]}


class Inside(Daemon):
    def __init__(self, folder, settings):
        super().__init__(folder, settings)
        self.state = folder / "state"
        self._running = ExitStack()

    def start(self):
        self.service = self._running.enter_context(Service(lambda: load(self.config)))
        self._running.enter_context(serving(self.service))

    def stop(self):
        self._running.close()


def scored(ids, **fields):
    return [{"id": each, "score": 0.9} | fields for each in ids]


def labelled(ids, **fields):
    return [{"id": each, "label": 1} | fields for each in ids]


def note(daemon, words):
    """Waits for the report's note that contains `words`, and returns it."""
    return wait_for(lambda: [each for each in daemon.report()["notes"] if words in each], f"a note of {words!r}")[0]


def kafka_settings(broker, predictions, outcomes):
    return {"kafka": {"bootstrap_servers": broker.address, "predictions": predictions, "outcomes": outcomes}}
