"""From a YAML file to settings, or to a list of everything that is wrong with it.

A YAML file as plain mappings, lists and text. No message here quotes a value, which may be a secret.
"""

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
from monitor.config.secrets import SEEN, STARS, Secrets
from monitor.config.settings import Settings
from monitor.core.errors import UserError

LARGEST_FILE = 4 << 20
MAX_NODES = 200_000
DEEPEST = 32
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
_QUOTE_IT = "put a value that starts with one of ! & * @ % ` in quotes"

ERRORS_SHOWN = 100


class _PastLimit(yaml.MarkedYAMLError):
    pass


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the settings to type, so the class `no` and the version `1.10` stay themselves.

    An alias is one object in memory, but all that follows walks it each time. So it counts as what it stands for.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _nodes = _characters = _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise yaml.MarkedYAMLError(problem=f"tags are not read; {_QUOTE_IT}", problem_mark=event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            self._count_again(node, self._depth, event.start_mark)
            return node
        self._count(event, self._depth, event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key should be plain text", problem_mark=key.start_mark)
            if key.value in seen:
                problem = f"the key {shown_key(key.value)} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return node

    def _count_again(self, node: Any, depth: int, mark: Any) -> None:
        if node.end_mark is None:
            raise yaml.MarkedYAMLError(problem="an alias stands for what holds it", problem_mark=mark)
        self._count(node, depth, mark)
        for child in () if isinstance(node, yaml.ScalarNode) else node.value:
            for each in child if isinstance(child, tuple) else (child,):
                self._count_again(each, depth + 1, mark)

    def _count(self, node: Any, depth: int, mark: Any) -> None:
        self._nodes += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode | yaml.ScalarEvent) else 0
        if depth > DEEPEST:
            raise _PastLimit(problem=f"it is nested over {DEEPEST} deep", problem_mark=mark)
        if self._nodes > MAX_NODES or self._characters > LARGEST_FILE:
            limit = f"{MAX_NODES:,} keys and values" if self._nodes > MAX_NODES else f"{LARGEST_FILE >> 20} MiB"
            raise _PastLimit(problem=f"with its aliases written out, it has over {limit}", problem_mark=mark)


def read_document(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            text = file.read(LARGEST_FILE + 1)
        if len(text) > LARGEST_FILE:
            raise UserError(f"{path} is over {LARGEST_FILE >> 20} MiB, the limit for a configuration.")
        return yaml.load(text, _TextLoader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        what = "too much for a configuration" if isinstance(error, _PastLimit) else "not valid YAML"
        raise UserError(f"{path}, line {line}: {what}: {_unquoted(error.problem or '')}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML text; save it as UTF-8 ({str(error).splitlines()[0]}).") from None
    except (ValueError, OverflowError):
        raise UserError(f"{path} is not valid YAML: a \\U between double quotes is no character.") from None


def shown_key(key: object) -> str:
    """Where the space after a colon is left out, the value becomes part of the key."""
    return re.sub(r"(?s)([:=]).+", rf"\1{STARS}", str(key))


def _unquoted(problem: str) -> str:
    """PyYAML quotes the name of an alias or a tag, which is what it takes a password like *abc or !a!bc for."""
    if named := re.match("found undefined (alias|tag handle)", problem):
        return f"{named[0]}; {_QUOTE_IT}"
    return problem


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
