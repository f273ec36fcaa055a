"""A YAML file as plain mappings, lists and text. No message here quotes a value, which may be a secret."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from monitor.config.secrets import STARS
from monitor.errors import UserError

LARGEST_FILE = 4 << 20
MOST_NODES = 200_000
DEEPEST = 32
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
_QUOTE_IT = "put a value that starts with one of ! & * @ % ` in quotes"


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
        if self._nodes > MOST_NODES or self._characters > LARGEST_FILE:
            limit = f"{MOST_NODES:,} keys and values" if self._nodes > MOST_NODES else f"{LARGEST_FILE >> 20} MiB"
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
