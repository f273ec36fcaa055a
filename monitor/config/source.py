"""How a model's predictions, or its outcomes, differ from plain events.

Field paths, such as `txn.id`, `outputs[0].data[0]` and `slate[*].sku`.
"""

import re
from datetime import UTC, datetime, tzinfo
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, field_validator

from monitor.config.base import Name, Section, listed

_STEP = r"[^.\[\]]+(?:\[(?:\d{1,9}|\*)\])*"
EACH = "[*]"
"""The step to every entry of a list. No key of a path is spelt so."""

EPOCH_UNITS = {"d": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
"""In nanoseconds."""

Topics = Annotated[tuple[Annotated[str, Field(pattern=r"^[\w.-]+$")], ...], BeforeValidator(listed)]
Fields = dict[str, Annotated[tuple[Name, ...], BeforeValidator(listed), Field(min_length=1)] | None]
Format = Literal["plain", "cloudevents", "debezium"]


def steps(path: str) -> tuple[str | int, ...]:
    """The keys and positions along a path. Text that is no such path is one key: a column may have any name."""
    if not re.fullmatch(rf"{_STEP}(?:\.{_STEP})*", path):
        return (path,)
    return tuple(int(index) if index else key for index, key in re.findall(r"\[(\d+)\]|(\[\*\]|[^.\[\]]+)", path))


class Time(Section):
    format: Name | None = None
    """A `strptime` pattern, or the unit of an epoch: `d`, `s`, `ms`, `us` or `ns`. ISO 8601 is still read."""
    zone: Name | None = None
    """Of times that have none, such as `Europe/Berlin`; by default UTC. In the hour that comes twice, a time is the
    earlier."""

    @property
    def tzinfo(self) -> tzinfo:
        return ZoneInfo(self.zone) if self.zone else UTC

    @field_validator("format")
    @classmethod
    def _reads_a_date(cls, pattern: str | None) -> str | None:
        if pattern is not None and pattern not in EPOCH_UNITS:
            example = datetime(2026, 3, 14, tzinfo=UTC)
            if datetime.strptime(example.strftime(pattern), pattern).replace(tzinfo=UTC) != example:
                raise ValueError('should be d, s, ms, us, ns, or a pattern with a whole date, such as "%d/%m/%Y %H:%M"')
        return pattern

    @field_validator("zone")
    @classmethod
    def _is_known(cls, zone: str | None) -> str | None:
        try:
            ZoneInfo(zone or "UTC")
        except (LookupError, ValueError, OSError):
            raise ValueError(f"{zone!r} is not a time zone such as Europe/Berlin") from None
        return zone


class Source(Section):
    topics: Topics = ()
    """Its own, in place of those under `kafka`. Their events need not name the model."""
    format: Format = "plain"
    """Or `cloudevents`, or `debezium`."""
    where: dict[Name, Annotated[tuple[str, ...], BeforeValidator(listed), Field(min_length=1)]] = Field({})
    """Each path must have that value, or one of those, in any case or spelling of a number. It applies to files and
    HTTP too."""
    fields: Fields = Field({})
    """As the model's `fields`, for this kind of event alone."""
    time: Time | None = None
    """As the model's `time`, for this kind of event alone."""


class OutcomeSource(Source):
    label: str | dict[str, str | None] | None = None
    """The class of every outcome, such as `1` for chargebacks; or the label's words and their classes, as in
    `{chargeback: 1, paid: 0, pending: null}`."""
