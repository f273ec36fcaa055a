"""Follows a path, such as `outputs[0].data`, through one parsed event. `config.source.steps` defines the syntax."""

from contextlib import suppress
from typing import Any

from monitor.config.source import EACH, steps
from monitor.ingest.calls import MESSAGE
from monitor.ingest.envelopes import CARRIED, ENVELOPE
from monitor.ingest.parse import structure

IN_MESSAGE = f"{MESSAGE}."
_SHARED_KEYS = (MESSAGE, ENVELOPE, *CARRIED)


def is_shared(path: str) -> bool:
    """Return whether a path leads out of a call's row, to a value that all its rows share, as `$message.id` does."""
    return path.startswith(_SHARED_KEYS)


def value_at(document: Any, path: str, absent: object) -> Any:
    """Return the value at a path. A key spelled like the whole path, as in a CSV header, takes precedence."""
    if not isinstance(document, dict):
        return absent
    if path.startswith(IN_MESSAGE):
        return value_at(document.get(MESSAGE), path.removeprefix(IN_MESSAGE), absent)
    return document[path] if path in document else follow_each(document, steps(path), absent)


def follow(node: Any, route: tuple[str | int, ...], absent: object) -> Any:
    for step in route:
        if not isinstance(node, list if isinstance(step, int) else dict):
            return absent
        try:
            node = node[step]  # type: ignore[index]
        except LookupError:
            return absent
    return node


def follow_each(node: Any, route: tuple[str | int, ...], absent: object) -> Any:
    """Follow a path such as `slate[*].sku`, which gives a list.

    An entry that lacks the rest of the path gives None, so that the entries after it keep their ranks.
    """
    if EACH not in route:
        return follow(node, route, absent)
    split = route.index(EACH)
    entries = follow(node, route[:split], None)
    with suppress(ValueError):
        entries = structure(entries)
    return [follow_each(entry, route[split + 1 :], None) for entry in entries] if isinstance(entries, list) else absent
