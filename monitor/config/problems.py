"""Turns pydantic's validation errors into messages for the person who wrote the configuration."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from monitor.config.base import KeyPath, Problem, Section
from monitor.config.file import redact_key
from monitor.config.secrets import Secrets
from monitor.config.settings import Settings
from monitor.config.typos import intended_name

T = TypeVar("T")
MAX_ERRORS_SHOWN = 100
MAX_PLACES_NAMED = 3


def attempt(
    validate: Callable[[], T], known: Sequence[Problem] = (), under: KeyPath = ()
) -> tuple[T | None, list[Problem]]:
    """Return the result of a validation, or else None with the `known` problems and then any others.

    `under` is where the validated value is in a whole configuration, such as `("models",)`.
    """
    try:
        result = validate()
    except ValidationError as error:
        reported = {key_path for key_path, _ in known}
        details = (detail for detail in error.errors() if detail["loc"] not in reported)
        return None, [*known, *explained(details, Settings, under)]
    return None if known else result, list(known)


def explained(details: Iterable[ErrorDetails], root: type[Section], under: KeyPath = ()) -> list[Problem]:
    """Explain each error of a value that is at `under` in the section `root`.

    Finding a hint for an unknown key is slow, so the errors that will not be shown get none.
    """
    problems = []
    for at, detail in enumerate(details):
        has_hint = detail["type"] == "extra_forbidden" and at < MAX_ERRORS_SHOWN
        hint = _hint(str(detail["loc"][-1]), _section_at(root, (*under, *detail["loc"][:-1]))) if has_hint else ""
        problems.append((detail["loc"], _explain(detail) + hint))
    return problems


def error_list(source: object, problems: Sequence[T], describe: Callable[[T], str]) -> str:
    """Write a heading that counts the problems of `source`, and a line for each of the first."""
    count = len(problems)
    heading = f"{source} has {count:,} {'error' if count == 1 else 'errors'}"
    if count > MAX_ERRORS_SHOWN:
        heading += f", and these are the first {MAX_ERRORS_SHOWN}"
    return "\n".join([f"{heading}:", *(f"  {describe(problem)}" for problem in problems[:MAX_ERRORS_SHOWN])])


def format_key_path(key_path: KeyPath, secrets: Secrets) -> str:
    """Write a key path as in `models.fraud.alerts[0].metric`."""
    keys = (
        f"[{k}]" if isinstance(k, int) else f".{redact_key(secrets.hide(str(k)))}" for k in key_path if k != "[key]"
    )
    return "".join(keys).lstrip(".")


def _explain(detail: ErrorDetails) -> str:
    """Rephrase one of pydantic's errors for the person who wrote the file."""
    match detail["type"]:
        case "extra_forbidden":
            return "unknown key"
        case "missing":
            return "required"
        case "model_type" | "dict_type":
            return "should be a mapping of keys to values"
        case "too_long":
            return f"has too many entries; the limit is {detail['ctx']['max_length']:,}"
        case "tuple_type":
            return "should be a list"
        case "value_error":
            return str(detail["ctx"]["error"])
    # pydantic's own messages read "Input should be ...", and here the key path is the subject.
    return detail["msg"].removeprefix("Input ")


def _hint(key: str, section: type[Section]) -> str:
    """Name the key of `section` that `key` is a likely typo of, or else the sections that have `key`."""
    if intended := intended_name(key, _keys(section)):
        return f"; did you mean {intended}?"
    places = [*_places(Settings)]
    here = next((place for place, each in places if each is section), "")
    homes = [place for place, each in places if key in _keys(each) and each is not section]
    # A wrong indentation puts a key just inside or outside its section, so those sections are the likely ones.
    homes = [place for place in homes if place.startswith(here) or here.startswith(place)] or homes
    named = [f"under {place.lstrip('.')}" if place else "at the top level" for place in homes[:MAX_PLACES_NAMED]]
    return f" here; it belongs {' or '.join(named)}" if named else ""


@cache
def _keys(section: type[Section]) -> dict[str, object]:
    return {field.alias or name: field.annotation for name, field in section.model_fields.items()}


def _inner_section(annotation: object) -> tuple[type[Section], str] | None:
    """Return the section within a key's type. The text stands for the name or index before the section, if any."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation, ""
    for section, step in filter(None, map(_inner_section, get_args(annotation))):
        origin = get_origin(annotation)
        return section, ".NAME" if origin is dict else "[N]" if origin is tuple else step
    return None


def _places(section: type[Section], place: str = "") -> Iterator[tuple[str, type[Section]]]:
    """Yield `section` and all the sections within it, each with its place, such as `.models.NAME.labels`."""
    yield place, section
    for key, annotation in _keys(section).items():
        if inner := _inner_section(annotation):
            yield from _places(inner[0], f"{place}.{key}{inner[1]}")


def _section_at(section: type[Section], key_path: KeyPath) -> type[Section]:
    keys = iter(key_path)
    for key in keys:
        if inner := _inner_section(_keys(section).get(str(key))):
            section, step = inner
            if step:
                next(keys, None)
    return section
