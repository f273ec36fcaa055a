"""Defines the settings that say where a model's events come from and how they are written.

The decoder follows these settings. They refer to fields by paths such as `txn.id`, `outputs[0].data[0]` and
`slate[*].sku`, whose syntax is defined here too.
"""

import re
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from monitor.config.base import Name, Section, as_list

_STEP = r"[^.\[\]]+(?:\[(?:\d{1,9}|\*)\])*"
EACH = "[*]"
"""The step of a path that visits every entry of a list. A key cannot contain brackets, so this is unambiguous."""

EPOCH_UNITS = {"d": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
"""The units of epoch timestamps, each with its length in nanoseconds."""

Topics = Annotated[tuple[Annotated[str, Field(pattern=r"^[\w.-]+$")], ...], BeforeValidator(as_list)]
Fields = dict[str, Annotated[tuple[Name, ...], BeforeValidator(as_list), Field(min_length=1)] | None]
Filter = dict[Name, Annotated[tuple[str, ...], BeforeValidator(as_list), Field(min_length=1)]]
"""For each path, the values that an event may have there."""
Format = Literal["plain", "cloudevents", "debezium", "kserve", "sagemaker"]
ONE_EVENT_FORMATS = ("plain", "cloudevents", "debezium")
"""The formats in which a message is one event, unless `each` is set. Any other format splits a call into its rows."""
KSERVE_SERVICE, KSERVE_COMPONENT = "$envelope.inferenceservicename", "$envelope.component"
"""The paths by which `where` chooses an InferenceService and its component, in place of the usual ones."""
SAGEMAKER_ENDPOINT = "$envelope.endpoint"
"""The same for a SageMaker endpoint."""
MAX_COLUMNS = 20_000


@lru_cache(maxsize=16_384)
def steps(path: str) -> tuple[str | int, ...]:
    """Split a path into its keys and list indexes. Text that is not a valid path is one key.

    >>> steps("outputs[0].data"), steps("slate[*].sku"), steps("price [EUR]")
    (('outputs', 0, 'data'), ('slate', '[*]', 'sku'), ('price [EUR]',))
    """
    if not re.fullmatch(rf"{_STEP}(?:\.{_STEP})*", path):
        return (path,)
    return tuple(int(index) if index else key for index, key in re.findall(r"\[(\d+)\]|(\[\*\]|[^.\[\]]+)", path))


def is_in_request(route: tuple[str | int, ...]) -> bool:
    """Return whether a path reads the request of a KServe call, and not its response."""
    return route[0] in ("features", "input") or route[:2] in (("$message",), ("$message", "request"))


class Time(Section):
    format: Name | None = None
    """How timestamps are written: a `strptime` pattern, or the unit of an epoch number (`d`, `s`, `ms`, `us` or `ns`).
    ISO 8601 is accepted whatever this is set to."""
    zone: Name | None = None
    """The time zone of timestamps that have no offset, such as `Europe/Berlin`. By default UTC. When clocks go back and
    an hour comes twice, the earlier one is meant."""

    @property
    def tzinfo(self) -> tzinfo:
        return ZoneInfo(self.zone) if self.zone else UTC

    @field_validator("format")
    @classmethod
    def _validate_format(cls, pattern: str | None) -> str | None:
        """Require a pattern to give a year, a month and a day, by writing a date with it and reading that back."""
        if pattern is not None and pattern not in EPOCH_UNITS:
            example = datetime(2026, 3, 14, tzinfo=UTC)
            if datetime.strptime(example.strftime(pattern), pattern).replace(tzinfo=UTC) != example:
                raise ValueError('should be d, s, ms, us, ns, or a pattern with a whole date, such as "%d/%m/%Y %H:%M"')
        return pattern

    @field_validator("zone")
    @classmethod
    def _validate_zone(cls, zone: str | None) -> str | None:
        try:
            ZoneInfo(zone or "UTC")
        except (LookupError, ValueError, OSError):
            raise ValueError(f"{zone!r} is not a time zone such as Europe/Berlin") from None
        return zone


class Source(Section):
    # The settings of a model's predictions, or of its outcomes.
    topics: Topics = ()
    """The model's own topics, in place of those under `kafka`. Events on them need not name the model."""
    format: Format = "plain"
    """The format of the messages: `plain`, `cloudevents`, `debezium`, or the log of a [serving platform](platforms.md).
    `kserve` is for predictions only. `sagemaker` reads data capture as predictions, and ground truth as outcomes."""
    each: Name | Literal[False] | None = None
    """The path of a list in the message. Each element is one event, and other paths start at the element. Use
    `$message.` for the message's other fields, and `$element` for the element itself. `false` treats each message as
    one event, even if a path reads only the first entry of a list."""
    columns: Annotated[tuple[Name, ...], BeforeValidator(as_list), Field(max_length=MAX_COLUMNS)] = ()
    """Names for the values of a row that is a list or a single value, in order, such as `[amount, age]`."""
    where: Filter = Field({})
    """A filter. An event is read only if each path has the given value, or one of a list of values. Matching
    ignores letter case, and `2.0` matches `2`. The filter applies to files and HTTP too."""
    fields: Fields = Field({})
    """Overrides entries of the model's `fields`, for this kind of event only."""
    time: Time | None = None
    """Replaces the model's `time`, for this kind of event only."""

    @property
    def has_rows(self) -> bool:
        """Whether a message may hold several events."""
        return bool(self.each) or self.is_from_platform

    @property
    def is_from_platform(self) -> bool:
        """Whether the messages are a serving platform's log, whose adapter splits each call into its rows."""
        return self.format not in ONE_EVENT_FORMATS

    @property
    def has_halves(self) -> bool:
        """Whether a call comes as two messages, a request and a response, which must be paired."""
        return self.format == "kserve"

    @property
    def is_plain(self) -> bool:
        """Whether each message is one event, with no envelope."""
        return self.format == "plain" and not self.each

    @property
    def is_shared_by_services(self) -> bool:
        """Whether each message names its service. No model then takes a message that names an unknown service."""
        return self.is_from_platform

    @property
    def is_ambiguous_among_models(self) -> bool:
        """Whether a message must name its model, if several models read messages of this format."""
        return False

    @property
    def output_is_one_value(self) -> bool | None:
        """Whether `fields` reads a row's `output` as one value, and not as a list. None if it does not read it."""
        paths = {name: path for name, each in self.fields.items() for path in each or () if steps(path)[0] == "output"}
        return "output" in (paths.get("score"), paths.get("prediction")) if paths else None

    @property
    def layout(self) -> tuple[object, ...]:
        """The settings that decide which events a message holds."""
        chosen = (path in self.where for path in (KSERVE_SERVICE, KSERVE_COMPONENT, SAGEMAKER_ENDPOINT))
        return self.format, self.each, self.columns, self.format == "sagemaker" and self.output_is_one_value, *chosen

    @field_validator("where")
    @classmethod
    def _require_one_component(cls, where: Filter, info: ValidationInfo) -> Filter:
        if info.data.get("format") == "kserve" and len(where.get(KSERVE_COMPONENT, ())) > 1:
            raise ValueError(f"{KSERVE_COMPONENT} should be one component, since each of them logs the same calls")
        return where

    @field_validator("each", mode="before")
    @classmethod
    def _require_path(cls, path: object) -> object:
        if not (path is None or path is False or (isinstance(path, str) and 0 < len(path) <= 200)):
            raise ValueError("should be the path of a list, such as `predictions`, or false")
        return path

    @field_validator("each")
    @classmethod
    def _validate_each(cls, path: str | Literal[False] | None, info: ValidationInfo) -> object:
        if path and info.data.get("format", "plain") not in ONE_EVENT_FORMATS:
            raise ValueError(f"`format: {info.data['format']}` splits a call into its rows already; remove `each`")
        if path and path.startswith(("$message", "$element")):
            raise ValueError("this path starts at the message; write it as `predictions` or `result.rows`")
        if path == EACH:
            raise ValueError("a message is an object; give the path of the list within it, such as `predictions`")
        return path and path.removesuffix(EACH)

    @field_validator("columns")
    @classmethod
    def _validate_columns(cls, columns: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if columns and info.data.get("format") in ONE_EVENT_FORMATS and not info.data.get("each", True):
            raise ValueError("this names the values of a row, so it needs `each`, or a serving platform's `format`")
        if len(set(columns)) < len(columns):
            raise ValueError("a column is listed twice")
        if any(name.startswith("$") for name in columns):
            raise ValueError("a column's name cannot start with $")
        return columns


class OutcomeSource(Source):
    label: str | dict[str, str | None] | None = None
    """Either one class for all outcomes, such as `1` on a topic of chargebacks, or a mapping from the label's values to
    classes, such as `{chargeback: 1, paid: 0, pending: null}`. A value that maps to `null` means no label yet."""

    @property
    def is_shared_by_services(self) -> bool:
        return False

    @property
    def is_ambiguous_among_models(self) -> bool:
        return self.format == "sagemaker" and not self.where

    @field_validator("format")
    @classmethod
    def _refuse_kserve(cls, name: Format) -> Format:
        if name == "kserve":
            raise ValueError("KServe logs no outcomes; put `format: kserve` under `predictions`")
        return name
