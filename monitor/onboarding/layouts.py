"""Recognises how sample messages hold their events: the settings `format` and `each`.

`init` drafts these settings, and `check` names them where they are missing.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from monitor.config.source import ONE_EVENT_FORMATS, Format
from monitor.ingest.batch import Document, Kind
from monitor.ingest.envelopes import UNWRAPPERS
from monitor.ingest.recognition import format_of
from monitor.onboarding.profile import MAX_DEPTH, NEARLY_ALL, FieldProfile, name_of, profile
from monitor.onboarding.roles import USUAL_NAMES, USUAL_WORDS

TRIED_MESSAGES = 200
TRIED_ELEMENTS = 50
"""How many elements of each list are looked at."""
BATCH_NAMES = {"predictions", "outcomes", "labels", "events", "records", "rows", "batch", "scores"}
"""A list under one of these names is a batch, even if the same customers come back in later batches."""
MIN_SORTED_PAIRS = 10
"""Scores that fall this many times, and never rise, are those of a ranking. By chance, that is 1 in 1,000."""
_ROLES: dict[Kind, tuple[str, ...]] = {
    "prediction": ("score", "prediction", "probabilities"),
    "outcome": ("label",),
}


class Layout(NamedTuple):
    format: Format = "plain"
    each: str | None = None
    doubt: str = ""
    """What else the list at `each` may be, if the sample cannot tell."""

    @property
    def settings(self) -> dict[str, str]:
        """The settings that differ from the defaults."""
        chosen = {"format": None if self.format == "plain" else self.format, "each": self.each}
        return {name: value for name, value in chosen.items() if value}


def find_layout(messages: list[Document], kind: Kind) -> Layout:
    """Returns the layout of most of the messages."""
    tried = messages[:: len(messages) // TRIED_MESSAGES + 1]
    formats = Counter[Format](format_of(message, kind) for message in tried)
    found: Format = next((name for name, count in formats.items() if 2 * count > len(tried)), "plain")
    if found not in ONE_EVENT_FORMATS:
        return Layout(found)
    if found != "plain":
        tried = [event for message in tried if isinstance(event := UNWRAPPERS[found](message, kind), dict)]
    return Layout(found, *_find_batch(tried, kind))


def _find_batch(messages: list[Document], kind: Kind) -> tuple[str | None, str]:
    """Returns the path of the list whose elements are the events, with any doubt.

    A message that has a score or a label of its own is one event, whatever lists it has.
    """
    lists = defaultdict[str, list[list[Any]]](list)
    for message in messages:
        for path, elements in _lists(message, "", MAX_DEPTH):
            lists[path].append(elements)
    usual = {path: found for path, found in lists.items() if 2 * len(found) > len(messages)}
    own_names = {name for role in _ROLES[kind] for name in USUAL_NAMES[role]}
    if not usual or any(column.name in own_names and "[" not in column.path for column in profile(messages)):
        return None, ""
    for path, found in usual.items():
        name = name_of(path)
        if isinstance(found[0][0], dict):
            doubt = _judge_objects(name, [elements[:TRIED_ELEMENTS] for elements in found], kind)
        else:
            doubt = _judge_values(name, found) if kind == "prediction" else None
        if doubt is not None:
            return path, doubt
    return None, ""


def _lists(node: Document, prefix: str, depth: int) -> Iterator[tuple[str, list[Any]]]:
    for key, value in node.items():
        if str(key).startswith("$") or key == "features":
            continue
        if isinstance(value, list) and value:
            yield f"{prefix}{key}", value
        elif isinstance(value, dict) and depth:
            yield from _lists(value, f"{prefix}{key}.", depth - 1)


def _judge_objects(name: str, lists: list[list[Any]], kind: Kind) -> str | None:
    """Returns None if the lists' objects are no events, and otherwise the doubt that remains."""
    if not all(isinstance(element, dict) for elements in lists for element in elements):
        return None
    columns = profile([element for elements in lists for element in elements])
    own = [column for column in columns if not column.is_input]
    has_id = any(column.is_id and column.is_unique for column in own)
    if kind == "outcome":
        return "" if any(_is_named(column, "label") for column in own) or (name in BATCH_NAMES and has_id) else None
    outputs = [column for column in own if any(_is_named(column, role) for role in _ROLES[kind])]
    spans = [*pairwise([0, *(sum(map(len, lists[: at + 1])) for at in range(len(lists)))])]
    if not outputs or any(column.name in ("rank", "position") for column in own):
        return None
    if any(_falls_in_each_list(column, spans) for column in outputs):
        return None
    if name in BATCH_NAMES:
        return ""
    if not has_id and any(_recurs_as_items_do(column, spans) for column in own):
        return None
    return "remove this if the list is one ranking" if name in USUAL_NAMES["items"] else ""


def _judge_values(name: str, lists: list[list[Any]]) -> str | None:
    """Judges lists of bare answers as `_judge_objects` does. Lists of one length may be the parts of one answer."""
    if name not in ("predictions", "scores"):
        return None
    if len({*map(len, lists)}) > 1 or len(lists[0]) == 1 or isinstance(lists[0][0], list):
        return "remove this if the list is one ranking" if isinstance(lists[0][0], str | int) else ""
    numbers = [elements for elements in lists if {*map(type, elements)} <= {int, float}]
    if numbers and all(0.99 < sum(min(abs(value), 2) for value in elements) < 1.01 for elements in numbers):
        return None
    return f"every list has {len(lists[0]):,} values; remove this if they are one prediction"


def _is_named(column: FieldProfile, role: str) -> bool:
    return column.name in USUAL_NAMES[role] or bool(USUAL_WORDS.get(role, set()) & {*column.words})


def _falls_in_each_list(column: FieldProfile, spans: list[tuple[int, int]]) -> bool:
    steps = [b - a for start, end in spans for a, b in pairwise(column.numbers_by_row[start:end].tolist())]
    return sum(step < 0 for step in steps) >= MIN_SORTED_PAIRS and not any(step > 0 for step in steps)


def _recurs_as_items_do(column: FieldProfile, spans: list[tuple[int, int]]) -> bool:
    """Whether a field's values are distinct within each list, and come again in other lists."""
    if column.is_unique or column.is_structure or (column.is_numeric and not column.is_whole):
        return False
    longer = [(start, end) for start, end in spans if end - start > 1]
    distinct = sum(len({*map(column.texts.get, range(start, end))}) == end - start for start, end in longer)
    return distinct >= NEARLY_ALL * len(longer) > 0
