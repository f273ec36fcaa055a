"""Provides what all sections of the settings share: their base class, value types and way of reporting errors.

The types accept the shorthands that people write in YAML, such as `15m` for a duration, or one item for a list.
"""

import ipaddress
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from monitor.config.spelling import CROSS
from monitor.core.times import DAY, SECOND, parse_duration

MAX_DURATION = 36_500 * DAY

KeyPath = tuple[str | int, ...]
Problem = tuple[KeyPath, str]
"""The path of keys to a setting, and a message that says what is wrong with it."""


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: object) -> "Address":
        """Parse `host:port`. Without a host, as in `:8077`, the address is on loopback."""
        host, _, port = str(text).rpartition(":")
        if "@" in host:
            raise ValueError("an address has no user or password; write host:port, such as 127.0.0.1:8077")
        if not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"{text!r} is not an address; write host:port, such as 127.0.0.1:8077")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_ADDRESS = Address("127.0.0.1", 8077)


class Section(BaseModel):
    """The base class of all sections. A section is immutable, and refuses unknown keys.

    The docstring under each key is published as its description, in the JSON Schema and in the manual.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def is_same(self, other: "Section") -> bool:
        """Says whether two sections are equal, also in which keys were set and in the order of their mappings.

        `==` ignores both. Yet setting `max_series` to its default has an effect, as has the order of `features`.
        """
        has_same_keys = self.model_fields_set == other.model_fields_set
        return has_same_keys and self == other and self.model_dump_json() == other.model_dump_json()


def duration(value: object) -> int:
    """Parse a duration such as `15m` into microseconds. Zero may be written without a unit."""
    length = 0 if str(value) == "0" else parse_duration(str(value))
    if length > MAX_DURATION:
        raise ValueError(f"{value} is longer than 100 years")
    return length


def period(value: object) -> int:
    """Parse a duration of at least one second into microseconds."""
    length = duration(value)
    if length < SECOND:
        raise ValueError(f"{value} is too short; the minimum is 1s")
    return length


def period_name(value: object) -> str:
    """Validate a period and keep its text, because a window is named as it was written: `24h` does not become `1d`."""
    period(value)
    return str(value)


def _relative_to_config(path: Path, info: ValidationInfo) -> Path:
    try:
        return Path((info.context or {}).get("folder", ""), path.expanduser())
    except RuntimeError:
        raise ValueError("starts with ~ and a user who does not exist") from None


def is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def protects_secrets(url: str) -> bool:
    """Say whether a request to a URL is encrypted, or stays on this machine."""
    parts = urlsplit(url)
    # `requests` ends the host at a backslash, and `urlsplit` does not.
    return parts.scheme == "https" or ("\\" not in url and Address(parts.hostname or "", 0).is_loopback)


def _require_http(url: SecretStr) -> SecretStr:
    if not is_http(url.get_secret_value()):
        raise ValueError("should be a URL that starts with http:// or https://")
    return url


def as_list(value: object) -> object:
    """Accept a single item in place of a list of one."""
    return [value] if isinstance(value, str | int | float) else value


def as_mapping(value: Any) -> Any:
    """Accept a list of names in place of a mapping from each name to its default options."""
    return _options_by_name(value, _plain_name)


def as_segment_mapping(value: Any) -> Any:
    """Accept what `as_mapping` does, and also a nested list: [country, device] means the name country/device."""
    return _options_by_name(value, crossed_name)


def crossed_name(entry: object) -> str:
    """Return a segment's name, given as a name or as a list of the fields that it crosses."""
    if not isinstance(entry, list | tuple):
        return _plain_name(entry)
    parts = [_plain_name(part) for part in entry]
    if not parts or not all(parts) or len(set(parts)) < len(parts):
        raise ValueError("a crossed segment is a list of different fields, as in [country, device]")
    if any(CROSS in part for part in parts):
        raise ValueError(f"a field of a crossed segment cannot have {CROSS} in its name; rename it under `fields`")
    return CROSS.join(parts)


def _plain_name(entry: object) -> str:
    if entry is None or isinstance(entry, list | tuple | dict):
        raise ValueError("each entry should be a name")
    return str(entry)


def _options_by_name(value: Any, name_of: Callable[[object], str]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for entry in value if isinstance(value, list | tuple) else [value or {}]:
        for name, options in entry.items() if isinstance(entry, dict) else [(entry, None)]:
            merged[name_of(name)] = {} if options is None else options
    return merged


def raise_problems(problems: Iterable[Problem]) -> None:
    """Raise one ValidationError that reports each problem under its own key. Do nothing if there are none."""
    details = [
        InitErrorDetails(type=PydanticCustomError("setting", "{text}", {"text": text}), loc=key_path, input=None)
        for key_path, text in problems
    ]
    if details:
        raise ValidationError.from_exception_data("settings", details)


Duration = Annotated[int, BeforeValidator(duration)]
Period = Annotated[int, BeforeValidator(period)]
PeriodName = Annotated[str, BeforeValidator(period_name)]
HostAndPort = Annotated[Address, BeforeValidator(Address.parse, json_schema_input_type=str)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
FilePath = Annotated[Path, AfterValidator(_relative_to_config)]
SecretUrl = Annotated[SecretStr, AfterValidator(_require_http)]
