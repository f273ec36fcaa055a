"""Fills in each ${NAME} of a parsed configuration from the environment."""

import os
import re
from collections.abc import Iterator
from typing import Any

from monitor.config.base import KeyPath, Problem

_VARIABLE = re.compile(r"\$\{(\w+)\}")


def variable_references(node: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Yield the key path and the name of each ${NAME} in the document's values."""
    if isinstance(node, str):
        yield from ((key_path, name) for name in _VARIABLE.findall(node))
    elif isinstance(node, dict | list):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from variable_references(value, (*key_path, key))


def fill_variables(node: Any) -> Any:
    """Replace each ${NAME} with its value. This comes after parsing, so a value cannot change the file's structure."""
    if isinstance(node, dict):
        return {key: fill_variables(value) for key, value in node.items()}
    if isinstance(node, list):
        return [fill_variables(value) for value in node]
    return _VARIABLE.sub(lambda match: os.environ.get(match[1], ""), node) if isinstance(node, str) else node


def unset_variables(node: Any) -> list[Problem]:
    return [
        (key_path, f"the environment variable {name} is not set")
        for key_path, name in variable_references(node)
        if name not in os.environ
    ]


def placeholders(node: Any) -> dict[str, str]:
    """Map the value of each variable that the document uses to the ${NAME} that messages show in its place."""
    return {os.environ[name]: f"${{{name}}}" for _, name in variable_references(node) if name in os.environ}
