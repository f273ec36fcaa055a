"""Recognises a message's format, so that `init` can draft the setting `format`, and a reject can name it."""

from contextlib import suppress

from monitor.config.source import Format
from monitor.ingest.batch import Document, Kind, Records
from monitor.ingest.envelopes import UNWRAPPERS, message_at
from monitor.ingest.kserve.events import read_event
from monitor.ingest.sagemaker.adapter import CAPTURE, GROUND_TRUTH

UNREAD_REASONS = ("missing_id", "missing_output", "missing_label")
"""A message that is read in the wrong format lacks its fields, and so is rejected for one of these reasons."""


def format_of(message: Document, kind: Kind) -> Format:
    """Return the format that a message is in. KServe's events are CloudEvents too, so they are tried first."""
    if "eventMetadata" in message and (CAPTURE in message or GROUND_TRUTH in message):
        return "sagemaker"
    if kind == "prediction":
        with suppress(ValueError):
            read_event(message)
            return "kserve"
    return next((name for name, unwrap in UNWRAPPERS.items() if isinstance(unwrap(message, kind), dict)), "plain")


def format_advice(records: Records, index: int, kind: Kind, configured: Format) -> str:
    """Return the end of a reject's detail that names the record's format, or nothing if that is the configured one."""
    found = format_of(message_at(records, index) or {}, kind)
    return "" if found in ("plain", configured) else f"; to read this message, set `{kind}s: {{format: {found}}}`"
