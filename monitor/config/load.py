"""From a YAML file to settings, or to a list of everything that is wrong with it."""

import difflib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from monitor.config.base import Problem, Section
from monitor.config.document import read_document, shown_key
from monitor.config.secrets import SEEN, STARS, Secrets
from monitor.config.settings import Settings
from monitor.errors import UserError

ERRORS_SHOWN = 100


def load(path: Path) -> Settings:
    document = read_document(path)
    if not isinstance(document, dict):
        raise UserError(f"{path} should hold a mapping with at least the key `models`.")
    problems: list[Problem] = []
    variables: dict[str, str] = {}
    document = _expand(document, (), problems, variables)
    SEEN.add(variables)
    # An error quotes the value that is wrong, so here even the shortest is hidden.
    secrets = Secrets()
    secrets.add(variables, shortest=1)
    settings = validated(document, str(path), path.parent, problems, secrets)
    SEEN.add({text: STARS for text in settings.secrets if text not in variables})
    return settings


def validated(
    document: Any, source: str, folder: Path = Path(), known: Sequence[Problem] = (), secrets: Secrets = SEEN
) -> Settings:
    """Raises UserError with the problems that are `known`, and all others."""
    wrong: list[ErrorDetails] = []
    try:
        settings = Settings.model_validate(document, context={"folder": folder})
    except ValidationError as error:
        unset = {place for place, _ in known}
        wrong = [detail for detail in error.errors() if detail["loc"] not in unset]
    if count := len(known) + len(wrong):
        problems = [*known, *((detail["loc"], _explain(detail)) for detail in wrong[:ERRORS_SHOWN])][:ERRORS_SHOWN]
        lines = "".join(f"\n  {_key_path(place, secrets)}: {secrets.hide(text)}" for place, text in problems)
        cut = f", and these are the first {ERRORS_SHOWN}" * (count > ERRORS_SHOWN)
        raise UserError(f"{source} has {count:,} error{'s' * (count > 1)}{cut}:{lines}")
    return settings


def _expand(node: Any, place: tuple[str | int, ...], problems: list[Problem], variables: dict[str, str]) -> Any:
    """Fills in each ${NAME}. This follows parsing, so a variable's text cannot change the file's structure."""

    def value_of(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            problems.append((place, f"the environment variable {match[1]} is not set"))
            return ""
        variables[os.environ[match[1]]] = match[0]
        return os.environ[match[1]]

    if isinstance(node, dict):
        return {key: _expand(value, (*place, key), problems, variables) for key, value in node.items()}
    if isinstance(node, list):
        return [_expand(value, (*place, at), problems, variables) for at, value in enumerate(node)]
    return re.sub(r"\$\{(\w+)\}", value_of, node) if isinstance(node, str) else node


def _key_path(place: tuple[str | int, ...], secrets: Secrets) -> str:
    keys = (f"[{k}]" if isinstance(k, int) else f".{shown_key(secrets.hide(str(k)))}" for k in place if k != "[key]")
    return "".join(keys).lstrip(".")


def _explain(detail: ErrorDetails) -> str:
    match detail["type"]:
        case "extra_forbidden":
            key = str(detail["loc"][-1])
            known = {f.alias or name for kind in Section.__subclasses__() for name, f in kind.model_fields.items()}
            if key in known:
                return "this key belongs in another section; check its indentation"
            near = difflib.get_close_matches(key, known, n=1)
            return f"unknown key; did you mean {near[0]}?" if near else "unknown key"
        case "missing":
            return "required"
        case "model_type" | "dict_type":
            return "should be a mapping of keys to values"
        case "too_long":
            return f"has too many entries; the limit is {detail['ctx']['max_length']:,}"
        case "tuple_type":
            return "should be a list"
    return detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
