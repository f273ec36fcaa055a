"""Turns pydantic's validation errors into messages for the person who wrote the configuration."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from monitor.config.base import KeyPath, Problem, Section
from monitor.config.file import redact_key
from monitor.config.secrets import Secrets

T = TypeVar("T")
MAX_ERRORS_SHOWN = 100


def attempt(validate: Callable[[], T], known: Sequence[Problem] = ()) -> tuple[T | None, list[Problem]]:
    """Return the result of a validation, or else None with the `known` problems and then any others."""
    try:
        result = validate()
    except ValidationError as error:
        reported = {key_path for key_path, _ in known}
        return None, [*known, *explained(detail for detail in error.errors() if detail["loc"] not in reported)]
    return None if known else result, list(known)


def explained(details: Iterable[ErrorDetails]) -> list[Problem]:
    """Explain each error. Suggesting a key is slow, so it is left out for the errors that will not be shown."""
    return [(detail["loc"], _explain(detail, suggest=at < MAX_ERRORS_SHOWN)) for at, detail in enumerate(details)]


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


def _explain(detail: ErrorDetails, suggest: bool) -> str:
    """Rephrase one of pydantic's errors for the person who wrote the file."""
    match detail["type"]:
        case "extra_forbidden":
            return _unknown_key(str(detail["loc"][-1])) if suggest else "unknown key"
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


@lru_cache(maxsize=MAX_ERRORS_SHOWN)
def _unknown_key(key: str) -> str:
    known = {f.alias or name for kind in Section.__subclasses__() for name, f in kind.model_fields.items()}
    if key in known:
        return "this key belongs in another section; check its indentation"
    near = difflib.get_close_matches(key, known, n=1)
    return f"unknown key; did you mean {near[0]}?" if near else "unknown key"
