"""What every section of the settings shares.

A host and a port.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo
from pydantic_core import InitErrorDetails, PydanticCustomError

from monitor.config.spelling import CROSS
from monitor.core.times import DAY, SECOND, parse_duration

LONGEST_DURATION = 36_500 * DAY

Problem = tuple[tuple[str | int, ...], str]
"""A key path, and what is wrong there."""


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: object) -> "Address":
        """With no host, the address is on loopback."""
        host, _, port = str(text).rpartition(":")
        if "@" in host:
            raise ValueError("an address has no user or password; write host:port, such as 127.0.0.1:8077")
        if not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"{text!r} is not an address; write host:port, such as 127.0.0.1:8077")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_ADDRESS = Address("127.0.0.1", 8077)


class Section(BaseModel):
    """A key's docstring is its text in the JSON Schema and in the manual."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def duration(value: object) -> int:
    length = 0 if str(value) == "0" else parse_duration(str(value))
    if length > LONGEST_DURATION:
        raise ValueError(f"{value} is longer than 100 years")
    return length


def period(value: object) -> int:
    length = duration(value)
    if length < SECOND:
        raise ValueError(f"{value} is too short; the least is 1s")
    return length


def period_name(value: object) -> str:
    """A window goes by its length as that is written."""
    period(value)
    return str(value)


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", ""), path.expanduser())


def listed(value: object) -> object:
    """Lets one item stand for a list of one."""
    return [value] if isinstance(value, str | int) else value


def named(value: Any) -> Any:
    """Lets a list of names stand for a mapping from each name to its default options."""
    return _by_name(value, _plain_name)


def named_or_crossed(value: Any) -> Any:
    """As `named`. In place of a name, the list [country, device] stands for the name country/device."""
    return _by_name(value, crossed_name)


def crossed_name(entry: object) -> str:
    if not isinstance(entry, list | tuple):
        return _plain_name(entry)
    parts = [_plain_name(part) for part in entry]
    if not parts or not all(parts) or len(set(parts)) < len(parts):
        raise ValueError("a crossed segment is a list of different fields, as in [country, device]")
    if any(CROSS in part for part in parts):
        raise ValueError(f"a field of a crossed segment cannot have {CROSS} in its name; name it anew under `fields`")
    return CROSS.join(parts)


def _plain_name(entry: object) -> str:
    if entry is None or isinstance(entry, list | tuple | dict):
        raise ValueError("each entry should be a name")
    return str(entry)


def _by_name(value: Any, name_of: Callable[[object], str]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for entry in value if isinstance(value, list | tuple) else [value or {}]:
        for name, options in entry.items() if isinstance(entry, dict) else [(entry, None)]:
            merged[name_of(name)] = {} if options is None else options
    return merged


def refuse(problems: Iterable[Problem]) -> None:
    """Raises all of them at once, each under its own key."""
    details = [
        InitErrorDetails(type=PydanticCustomError("setting", "{text}", {"text": text}), loc=place, input=None)
        for place, text in problems
    ]
    if details:
        raise ValidationError.from_exception_data("settings", details)


Duration = Annotated[int, BeforeValidator(duration)]
Period = Annotated[int, BeforeValidator(period)]
PeriodName = Annotated[str, BeforeValidator(period_name)]
HostAndPort = Annotated[Address, BeforeValidator(Address.parse, json_schema_input_type=str)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
FilePath = Annotated[Path, AfterValidator(_beside_the_file)]
