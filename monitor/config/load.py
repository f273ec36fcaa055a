"""From a YAML file to settings, or to a list of everything that is wrong with it."""

import difflib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from monitor.config.base import Problem, Section
from monitor.config.settings import Settings
from monitor.errors import UserError

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the settings to type, so the class `no` and the version `1.10` stay themselves."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


def load(path: Path) -> Settings:
    try:
        document = yaml.load(path.read_bytes(), _TextLoader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML text; save it as UTF-8 ({str(error).splitlines()[0]}).") from None
    if not isinstance(document, dict):
        raise UserError(f"{path} should hold a mapping with at least the key `models`.")

    problems: list[Problem] = []
    return validated(_expand(document, (), problems), str(path), path.parent, problems)


def validated(document: Any, source: str, folder: Path = Path(), known: Sequence[Problem] = ()) -> Settings:
    """Raises UserError with the problems that are `known`, and all others."""
    problems = list(known)
    try:
        settings = Settings.model_validate(document, context={"folder": folder})
    except ValidationError as error:
        unset = {place for place, _ in problems}
        problems += [(detail["loc"], _explain(detail)) for detail in error.errors() if detail["loc"] not in unset]
    if problems:
        lines = "".join(f"\n  {_key_path(place)}: {text}" for place, text in problems)
        raise UserError(f"{source} has {len(problems)} error{'s' * (len(problems) > 1)}:{lines}")
    return settings


def _expand(node: Any, place: tuple[str | int, ...], problems: list[Problem]) -> Any:
    """Fills in each ${NAME}. This follows parsing, so a variable's text cannot change the file's structure."""

    def value_of(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            problems.append((place, f"the environment variable {match[1]} is not set"))
        return os.environ.get(match[1], "")

    if isinstance(node, dict):
        return {key: _expand(value, (*place, key), problems) for key, value in node.items()}
    if isinstance(node, list):
        return [_expand(value, (*place, at), problems) for at, value in enumerate(node)]
    return re.sub(r"\$\{(\w+)\}", value_of, node) if isinstance(node, str) else node


def _key_path(place: tuple[str | int, ...]) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place if key != "[key]").lstrip(".")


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
        case "tuple_type":
            return "should be a list"
    return detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
