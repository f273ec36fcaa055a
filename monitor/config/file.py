"""Reads one YAML file of a configuration within size limits, and finds the line of a key in it.

No message about the YAML quotes a value, because any value may be a secret.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import yaml

from monitor.config.base import KeyPath
from monitor.config.secrets import STARS
from monitor.core.errors import UserError

MAX_FILE_BYTES = 4 << 20
MAX_NODES = 200_000
MAX_DEPTH = 32
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
"""The only plain scalars that are not left as text: null, and the merge key `<<`."""
_QUOTING_HINT = "put a value that starts with one of ! & * @ % ` in quotes"


@dataclass(frozen=True, eq=False)
class ConfigFile:
    """A file as it was written, with each ${NAME} still in it."""

    path: Path
    text: bytes = b""
    document: Any = None
    error: str | None = None  # why the file could not be read or parsed
    root: yaml.Node | None = None

    def line_of(self, key_path: KeyPath) -> int:
        """Return the line of a key, counted from 1. For a key that is absent, it is the line of its section."""
        node, line = self.root, 0
        for step in key_path:
            found = self._steps(node).get(step) if node else None
            if found is None:
                break
            line, node = found[0].start_mark.line, found[1]
        return line + 1

    def mentions(self, name: str) -> bool:
        """Say whether the name is a word of the text, outside comments. This needs no valid YAML."""
        return re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", self.uncommented) is not None

    @cached_property
    def uncommented(self) -> str:
        """The text without its comments and surrounding space."""
        text = self.text.replace(b"\0", b"").decode("utf-8-sig", errors="replace")
        return re.sub(r"(?m)(?<!\S)#.*", "", text).strip()

    @cached_property
    def _known_steps(self) -> dict[yaml.Node, dict[str | int, tuple[yaml.Node, yaml.Node]]]:
        return {}

    def _steps(self, node: yaml.Node) -> dict[str | int, tuple[yaml.Node, yaml.Node]]:
        if node not in self._known_steps:
            self._known_steps[node] = dict(_children(node))
        return self._known_steps[node]


def _children(node: yaml.Node) -> Iterator[tuple[str | int, tuple[yaml.Node, yaml.Node]]]:
    """Yield each step that leads down from a node, with the node that names it and the node that it leads to.

    A list may be short for a mapping, so its entries are reached by their names too.
    """
    if isinstance(node, yaml.MappingNode):
        yield from ((key.value, (key, value)) for key, value in node.value)
    elif isinstance(node, yaml.SequenceNode):
        for index, entry in enumerate(node.value):
            yield index, (entry, entry)
            if isinstance(entry, yaml.ScalarNode):
                yield entry.value, (entry, entry)
            elif isinstance(entry, yaml.MappingNode):
                yield from _children(entry)


def read_file(path: Path) -> ConfigFile:
    """Read and parse a file. If that fails, the result has an `error`."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        return ConfigFile(path, error=f"Cannot read {path}: {error.strerror}.")
    if len(text) > MAX_FILE_BYTES:
        return ConfigFile(path, error=f"{path} is over {MAX_FILE_BYTES >> 20} MiB, the limit for a configuration.")
    try:
        root, document = _parse(path, text)
    except UserError as error:
        return ConfigFile(path, text, error=str(error))
    return ConfigFile(path, text, document, root=root)


def _parse(path: Path, text: bytes) -> tuple[yaml.Node | None, Any]:
    try:
        loader = _TextLoader(text)
        root = loader.get_single_node()
        return root, root and loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        what = "too much for a configuration" if isinstance(error, _LimitExceeded) else "not valid YAML"
        raise UserError(f"{path}, line {line}: {what}: {error.problem or ''}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML text; save it as UTF-8 ({str(error).splitlines()[0]}).") from None
    except (ValueError, OverflowError):
        raise UserError(f"{path} is not valid YAML: a \\U between double quotes is no character.") from None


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
                problem = f"the key {redact_key(key.value)} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return node

    def _count_aliased(self, node: Any, depth: int, mark: Any) -> None:
        # A node that has not ended yet contains the alias to itself.
        if node.end_mark is None:
            raise yaml.MarkedYAMLError(problem="an alias refers to a node that contains it", problem_mark=mark)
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


def redact_key(key: object) -> str:
    """Hide what follows a colon or `=` in a YAML key.

    In `{token:abc}`, the missing space makes the secret part of the key.
    """
    return re.sub(r"(?s)([:=]).+", rf"\1{STARS}", str(key))
