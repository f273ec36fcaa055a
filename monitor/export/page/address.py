"""Reads and writes the live page's address, which holds all that the user has chosen.

An address is as in `/?incident=5f0c2a9e&where=country%3DBR&by=device`. Every link on the page is the present address
with something changed, so any view can be bookmarked, shared, or left with the Back button.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import urlencode

from monitor.config.spelling import OTHER
from monitor.core.times import iso
from monitor.report.history import Span

_PARAMETERS = {"start": "from", "end": "to", "against_start": "against_from", "against_end": "against_to"}
_SINGLE = ("incident", "model", "version", "span", "view", *_PARAMETERS, "by", "metric")
_UNFILTERABLE = (OTHER, "any number", "")


@dataclass(frozen=True)
class Address:
    """The parameters as the user gave them. Nothing is checked here."""

    incident: str | None = None
    model: str | None = None
    version: str | None = None  # the empty text chooses all versions, even if the incident is about one
    span: str | None = None  # "all" for all the history that is kept
    view: str | None = None  # "rows" opens the drill-down without an incident or a filter
    where: tuple[str, ...] = ()
    start: str | None = None
    end: str | None = None
    against_start: str | None = None
    against_end: str | None = None
    by: str | None = None
    metric: str | None = None

    @classmethod
    def parse(cls, parameters: Sequence[tuple[str, str]]) -> Self:
        given = dict(parameters)
        single = {name: given.get(_PARAMETERS.get(name, name)) for name in _SINGLE}
        return cls(where=tuple(dict.fromkeys(text for name, text in parameters if name == "where")), **single)

    @property
    def has_period(self) -> bool:
        return any(getattr(self, name) for name in _PARAMETERS)

    @property
    def drills_down(self) -> bool:
        return bool(self.incident or self.where or self.by or self.has_period or self.view == "rows")

    def link(self, **changes: Any) -> str:
        """Returns the query string, with its question mark, after some changes."""
        changed = replace(self, **changes)
        pairs = [(_PARAMETERS.get(name, name), getattr(changed, name)) for name in _SINGLE]
        pairs += [("where", text) for text in changed.where]
        return "?" + urlencode([pair for pair in pairs if pair[1] is not None], errors="backslashreplace")

    def into_rows(self, model: str, version: str | None, span: Span | None = None) -> "Address":
        """Opens the drill-down on a version and a period. If it is already open on that model, nothing changes."""
        if self.drills_down and self.model == model:
            return self
        start, end = map(iso, span) if span else (None, None)
        return Address(model=model, version=version, span=self.span, view="rows", start=start, end=end)

    def into_incident(self, incident: str) -> "Address":
        return self if self.incident == incident else Address(incident)

    def without_field(self, field: str) -> "Address":
        return replace(self, where=tuple(text for text in self.where if not text.startswith(f"{field}=")))

    def narrowed(self, values: Mapping[str, str]) -> "Address":
        """Adds a filter for each field's value. It replaces the field's earlier value, since no row has two."""
        address = self
        for field, value in values.items():
            where = *address.without_field(field).where, f"{field}={value}"
            address = replace(address, where=where, by=None if address.by == field else address.by)
        return address

    def removing(self, condition: str) -> str:
        """Returns the link that drops one filter, and leaves the drill-down open."""
        where = tuple(text for text in self.where if text != condition)
        return self.link(where=where, view=None if self.incident else "rows")


def query_string(model: str, version: str | None = None, all_time: bool = False) -> str:
    """Returns the query string, without its question mark, that shows a model and perhaps one of its versions."""
    return Address(model=model, version=version, span="all" if all_time else None).link().removeprefix("?")


def is_filterable(value: str) -> bool:
    """Whether `FIELD=value` selects a segment's or a bin's rows. No row has a pooled value such as `__other__`."""
    return value not in _UNFILTERABLE
