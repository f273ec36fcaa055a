"""Tests the daemon with scrapers that send a request, and then read nothing."""

import socket
from contextlib import ExitStack

from tests.scenario.faults.inside import PLAIN, scored
from tests.services.waiting import wait_for

STALLED = 50
"""There are more scrapers than the server has threads."""


def test_stalled_scrapers_hold_up_neither_events_nor_other_scrapes_nor_the_exit(start_daemon):
    daemon = start_daemon({"models": {"m": PLAIN | {"segments": ["country"]}}})
    # Long values make a scrape larger than the buffers between the two ends.
    daemon.predict([{"id": at, "score": 0.9, "label": 1, "country": f"{at % 50:0100}"} for at in range(1000)])
    size = wait_for(lambda: (size := len(daemon.get("/metrics").content)) > 100_000 and size, "the segments' series")
    host, port = daemon.address.split(":")
    with ExitStack() as stalled:
        for _ in range(STALLED):
            scraper = stalled.enter_context(socket.socket())
            scraper.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            scraper.settimeout(60)
            scraper.connect((host, int(port)))
            scraper.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n" * ((5 << 20) // size + 1))
            assert scraper.recv(12) == b"HTTP/1.1 200"
        daemon.predict(scored(range(1000, 1100)))
        wait_for(lambda: daemon.series("events_total", status="accepted") == [1100], "a fresh scrape")
        daemon.process.stop()
        assert daemon.process.exit_status == 0
