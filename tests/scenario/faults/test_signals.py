"""Tests that the daemon obeys a signal, whichever of its threads the kernel gives it to."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.scenario.faults.inside import PLAIN, scored
from tests.services.waiting import wait_for


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux gives a signal to the thread whose id is named.")
def test_a_signal_that_reaches_another_thread_is_obeyed(start_daemon):
    daemon = start_daemon({"models": {"m": PLAIN}})
    daemon.predict(scored(range(10)))
    threads = {int(task.name) for task in Path(f"/proc/{daemon.process.pid}/task").iterdir()} - {daemon.process.pid}
    for number, said in [(signal.SIGHUP, "Reloaded"), (signal.SIGTERM, "Stopped")]:
        os.kill(min(filter(lambda thread: _takes(thread, number), threads)), number)
        wait_for(lambda said=said: said in daemon.log, f"the daemon to obey {number.name}")


def _takes(thread, number):
    """Says whether a thread runs and does not block a signal. Some libraries' threads block all signals."""
    try:
        status = dict(line.split(":", 1) for line in Path(f"/proc/{thread}/status").read_text().splitlines())
    except FileNotFoundError:
        return False
    return not int(status["SigBlk"], 16) >> (number - 1) & 1
