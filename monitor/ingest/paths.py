"""Follows a path, such as `outputs[0].data`, through one parsed event. `config.source.steps` defines the syntax."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from monitor.config.source import EACH, steps
from monitor.ingest.calls import MESSAGE
from monitor.ingest.envelopes import CARRIED, ENVELOPE
from monitor.ingest.parse import structure

IN_MESSAGE = f"{MESSAGE}."
_INDEX = re.compile(r"\[(\d{1,9})\]")
_SIBLINGS = {"data": "shape", "predictions": "instances", "instances": "predictions"}
_SHARED_KEYS = (MESSAGE, ENVELOPE, *CARRIED)


def is_shared(path: str) -> bool:
    """Return whether a path leads out of a call's row, to a value that all its rows share, as `$message.id` does."""
    return path.startswith(_SHARED_KEYS)


class Cut(NamedTuple):
    """A step of a field's path that takes one entry of a list. cut_lists.py judges whether the list is a batch."""

    field: str
    path: str
    list_path: str
    key: str
    """The last key of `list_path`."""
    sibling_path: str | None
    """The path of the value that may show the list to be a batch, such as a tensor's `shape`."""
    is_suspect: bool
    """Whether the first entry is taken, and no path takes another."""


def find_cuts(fields: Mapping[str, str], all_paths: Iterable[str]) -> Iterator[Cut]:
    """Yield the cuts in some fields' paths that may be of a batch.

    >>> [(cut.list_path, cut.sibling_path) for cut in find_cuts({"score": "outputs[0].data[1]"}, [])]
    [('outputs', None), ('outputs[0].data', 'outputs[0].shape')]
    """
    positional = {path[: step.start()] for path in all_paths for step in _INDEX.finditer(path) if int(step[1])}
    for field, path in fields.items():
        for step in _INDEX.finditer(path.partition(EACH)[0]) if len(steps(path)) > 1 else ():
            list_path, is_first = path[: step.start()], not int(step[1])
            key = list_path.rpartition(".")[2]
            sibling = list_path.removesuffix(key) + _SIBLINGS[key] if key in _SIBLINGS else None
            if key == "data" or (is_first and list_path not in positional):
                yield Cut(field, path, list_path, key, sibling, is_first and list_path not in positional)
            # A batch is the outermost of nested lists: the second `[0]` in `predictions[0][0]` picks from one row.
            if path[step.end() :].startswith("["):
                break


def value_at(document: Any, path: str, absent: object) -> Any:
    """Return the value at a path. A key spelled like the whole path, as in a CSV header, takes precedence."""
    if not isinstance(document, dict):
        return absent
    if path.startswith(IN_MESSAGE):
        return value_at(document.get(MESSAGE), path.removeprefix(IN_MESSAGE), absent)
    return document[path] if path in document else follow_each(document, steps(path), absent)


def leading_keys(route: tuple[str | int, ...]) -> tuple[str, ...]:
    """Return the steps of a route up to the first that enters a list. The first step is always a key."""
    later = takewhile(lambda step: isinstance(step, str) and step != EACH, route[1:])
    return tuple(map(str, (route[0], *later)))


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
