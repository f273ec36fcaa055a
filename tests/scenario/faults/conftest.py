from contextlib import ExitStack

import pytest

from tests.scenario.faults.inside import Inside


@pytest.fixture
def start_inside(tmp_path_factory, monkeypatch):
    """`start_inside(settings)` gives a daemon within the test's process, where a fault can be put in its way."""
    monkeypatch.setattr("monitor.runtime.daemon.writer.RETRY_SECONDS", 0.02)
    with ExitStack() as started:

        def start(settings):
            daemon = Inside(tmp_path_factory.mktemp("daemon"), settings)
            started.callback(daemon.stop)
            daemon.start()
            return daemon

        yield start
