"""Loads a YAML file into `Settings`, or raises one error that lists everything wrong with it.

Loading has three steps: parse the YAML within size limits, fill in environment variables, and validate. No message
about the YAML quotes a value, because any value may be a secret.
"""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from monitor.config.base import Problem, Section
from monitor.config.secrets import KNOWN_SECRETS, STARS, Secrets
from monitor.config.settings import Settings
from monitor.core.errors import UserError

MAX_FILE_BYTES = 4 << 20
MAX_NODES = 200_000
MAX_DEPTH = 32
MAX_ERRORS_SHOWN = 100
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
"""The only plain scalars that are not left as text: null, and the merge key `<<`."""
_QUOTING_HINT = "put a value that starts with one of ! & * @ % ` in quotes"
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def load(path: Path) -> Settings:
    """Read a configuration file, and register its secrets for redaction. Raises UserError."""
    document = _read_yaml(path)
    if not isinstance(document, dict):
        raise UserError(f"{path} should hold a mapping with at least the key `models`.")
    references = list(_variable_references(document, ()))
    unset = [
        (key_path, f"the environment variable {name} is not set")
        for key_path, name in references
        if name not in os.environ
    ]
    placeholders = {os.environ[name]: f"${{{name}}}" for _, name in references if name in os.environ}
    KNOWN_SECRETS.add(placeholders)
    # A validation error quotes the wrong value, so in these errors even a variable's one-character value is hidden.
    secrets = Secrets()
    secrets.add(placeholders, min_length=1)
    settings = validated(_fill_variables(document), str(path), path.parent, unset, secrets)
    KNOWN_SECRETS.add({text: STARS for text in settings.secrets if text not in placeholders})
    return settings


def validated(
    document: Any, source: str, folder: Path = Path(), known: Sequence[Problem] = (), secrets: Secrets = KNOWN_SECRETS
) -> Settings:
    """Validate a parsed configuration. Raises UserError, which lists the `known` problems and then any others.

    `source` names the configuration in that error. Relative paths start at `folder`.
    """
    errors: list[ErrorDetails] = []
    try:
        settings = Settings.model_validate(document, context={"folder": folder})
    except ValidationError as error:
        already_reported = {key_path for key_path, _ in known}
        errors = [detail for detail in error.errors() if detail["loc"] not in already_reported]
    count = len(known) + len(errors)
    if not count:
        return settings
    heading = f"{source} has {count:,} {'error' if count == 1 else 'errors'}"
    if count > MAX_ERRORS_SHOWN:
        heading += f", and these are the first {MAX_ERRORS_SHOWN}"
    problems = [*known, *((detail["loc"], _explain(detail)) for detail in errors[:MAX_ERRORS_SHOWN])]
    lines = [f"  {_format_key_path(keys, secrets)}: {secrets.hide(text)}" for keys, text in problems[:MAX_ERRORS_SHOWN]]
    raise UserError("\n".join([f"{heading}:", *lines]))


def _variable_references(node: Any, key_path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """Yield the key path and the name of each ${NAME} in the document's values."""
    if isinstance(node, str):
        yield from ((key_path, name) for name in _VARIABLE.findall(node))
    elif isinstance(node, dict | list):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _variable_references(value, (*key_path, key))


def _fill_variables(node: Any) -> Any:
    """Replace each ${NAME} with its value. This comes after parsing, so a value cannot change the file's structure."""
    if isinstance(node, dict):
        return {key: _fill_variables(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_fill_variables(value) for value in node]
    return _VARIABLE.sub(lambda match: os.environ.get(match[1], ""), node) if isinstance(node, str) else node


def _format_key_path(key_path: tuple[str | int, ...], secrets: Secrets) -> str:
    """Write a key path as in `models.fraud.alerts[0].metric`."""
    keys = (
        f"[{k}]" if isinstance(k, int) else f".{_redact_key(secrets.hide(str(k)))}" for k in key_path if k != "[key]"
    )
    return "".join(keys).lstrip(".")


def _explain(detail: ErrorDetails) -> str:
    """Rephrase one of pydantic's errors for the person who wrote the file."""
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
        case "value_error":
            return str(detail["ctx"]["error"])
    # pydantic's own messages read "Input should be ...", and here the key path is the subject.
    return detail["msg"].removeprefix("Input ")


class _LimitExceeded(yaml.MarkedYAMLError):
    """The file is valid YAML, but too large or too deeply nested."""


class _TextLoader(yaml.SafeLoader):
    """Loads YAML as mappings, lists and text, within size limits.

    Scalars stay text, and the settings give them their types. The class `no` therefore does not become False, and the
    version `1.10` does not become 1.1.

    An alias is one object in memory, but validation walks it each time it occurs. Each alias therefore counts towards
    the limits with the full size of the node that it refers to.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _nodes = _characters = _depth = 0

    def get_token(self) -> Any:
        token = super().get_token()
        # PyYAML's own error would quote the handle, which may be part of a password such as !a!bc.
        if isinstance(token, yaml.TagToken) and token.value[0] not in (None, *self.tag_handles):
            problem = f"found undefined tag handle; {_QUOTING_HINT}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.start_mark)
        return token

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise yaml.MarkedYAMLError(problem=f"tags are not read; {_QUOTING_HINT}", problem_mark=event.start_mark)
        if self.check_event(yaml.AliasEvent):
            # PyYAML's own error would quote the alias, which may be a password such as *abc.
            if event.anchor not in self.anchors:
                problem = f"found undefined alias; {_QUOTING_HINT}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
            node = super().compose_node(parent, index)
            self._count_aliased(node, self._depth, event.start_mark)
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
                problem = f"the key {_redact_key(key.value)} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return node

    def _count_aliased(self, node: Any, depth: int, mark: Any) -> None:
        # A node that has not ended yet contains the alias to itself.
        if node.end_mark is None:
            raise yaml.MarkedYAMLError(problem="an alias stands for what holds it", problem_mark=mark)
        self._count(node, depth, mark)
        if isinstance(node, yaml.CollectionNode):
            for child in chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value:
                self._count_aliased(child, depth + 1, mark)

    def _count(self, node: Any, depth: int, mark: Any) -> None:
        self._nodes += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode | yaml.ScalarEvent) else 0
        if depth > MAX_DEPTH:
            raise _LimitExceeded(problem=f"it is nested over {MAX_DEPTH} deep", problem_mark=mark)
        if self._nodes > MAX_NODES or self._characters > MAX_FILE_BYTES:
            limit = f"{MAX_NODES:,} keys and values" if self._nodes > MAX_NODES else f"{MAX_FILE_BYTES >> 20} MiB"
            raise _LimitExceeded(problem=f"with its aliases written out, it has over {limit}", problem_mark=mark)


def _read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise UserError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, the limit for a configuration.")
        return yaml.load(text, _TextLoader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        what = "too much for a configuration" if isinstance(error, _LimitExceeded) else "not valid YAML"
        raise UserError(f"{path}, line {line}: {what}: {error.problem or ''}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML text; save it as UTF-8 ({str(error).splitlines()[0]}).") from None
    except (ValueError, OverflowError):
        raise UserError(f"{path} is not valid YAML: a \\U between double quotes is no character.") from None


def _redact_key(key: object) -> str:
    """Hide what follows a colon or `=` in a YAML key.

    In `{token:abc}`, the missing space makes the secret part of the key.
    """
    return re.sub(r"(?s)([:=]).+", rf"\1{STARS}", str(key))
