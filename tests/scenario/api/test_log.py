"""Text from events and requests stays text in the daemon's log."""

import logging
import re

from monitor.cli import printing
from tests.running import WATCHED, send_until

FORGED = "BR\x1b[2J\r\n2026-01-01T00:00:00Z INFO Stopped\u2028\x9b"


def test_a_segment_value_forges_no_line(start_daemon):
    limit = WATCHED["alerts"][0] | {"segment": "country"}
    daemon = start_daemon({"models": {"m": WATCHED | {"windows": ["2s"], "segments": ["country"], "alerts": [limit]}}})

    def send(events):
        daemon.predict([event | {"country": FORGED} for event in events])

    send_until(send, 0.1, lambda: "MetricThreshold on m" in daemon.log, "the alert")
    lines = daemon.process.log.read_bytes().decode().split("\n")
    assert all(line.isprintable() for line in lines)
    (alert,) = (line for line in lines if "MetricThreshold" in line)
    assert r"BR\x1b[2J\r\n2026-01-01T00:00:00Z INFO Stopped" in alert


def test_a_traceback_is_indented_whatever_its_error_says(caplog):
    logger = logging.Logger("any")
    logger.addHandler(caplog.handler)
    logger.addFilter(printing.escape_log_record)
    try:
        raise ValueError(FORGED)
    except ValueError:
        logger.exception("The check of %s failed", "100%")
    first, *rest = caplog.text.splitlines()
    assert first.endswith("The check of 100% failed")
    assert rest[0] == "  Traceback (most recent call last):"
    assert all(re.match("  ", line) and line.isprintable() for line in rest)
