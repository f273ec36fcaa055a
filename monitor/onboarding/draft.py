"""A configuration being written, with a comment on each setting."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

_BARE = re.compile(r"(?!(null|Null|NULL)$)[A-Za-z0-9_][\w./-]*")


def scalar(value: Any) -> str:
    """As YAML on one line."""
    if isinstance(value, list):
        return f"[{', '.join(map(scalar, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{scalar(key)}: {scalar(each)}' for key, each in value.items())}}}"
    if isinstance(value, str) and _BARE.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=isinstance(value, str) and not value.isprintable())


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


@dataclass
class Draft:
    """A key with a point in it is within a section, unless it is given as a tuple."""

    _entries: dict[str, "Draft | tuple[Any, str]"] = field(default_factory=dict)
    _remarks: list[str] = field(default_factory=list)

    def put(self, key: str | tuple[str, ...], value: Any, comment: str = "") -> None:
        *sections, last = key.split(".") if isinstance(key, str) else key
        self.section(*sections)._entries[last] = value, comment

    def guess(self, key: str | tuple[str, ...], value: Any, why: str = "") -> None:
        self.put(key, value, "guess" + f": {why}" * bool(why))

    def ask(self, key: str | tuple[str, ...], value: Any, what: str) -> None:
        self.put(key, value, f"CHECK: {what}")

    def remark(self, text: str) -> None:
        self._remarks.append(text)

    def section(self, *keys: str) -> "Draft":
        if not keys:
            return self
        inner = self._entries.setdefault(keys[0], Draft())
        assert isinstance(inner, Draft)
        return inner.section(*keys[1:])

    def lines(self, indent: str = "") -> list[str]:
        found = []
        for key, entry in self._entries.items():
            if isinstance(entry, Draft):
                found += [f"{indent}{scalar(key)}:", *entry.lines(indent + "  ")]
            else:
                found.append(
                    f"{indent}{scalar(key)}: {scalar(entry[0])}" + f"  # {_one_line(entry[1])}" * bool(entry[1])
                )
        return found + [f"{indent}# {_one_line(text)}" for text in self._remarks]
