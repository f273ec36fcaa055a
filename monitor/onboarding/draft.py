"""Builds the YAML that `init` prints: settings in the order written, each with a comment."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_QUESTION = "CHECK: "
_BARE = re.compile(r"(?!(null|Null|NULL)$)[A-Za-z0-9_][\w./-]*")
"""Matches the texts that need no quotes."""


def to_yaml(value: Any) -> str:
    """Returns a value as YAML on one line."""
    if isinstance(value, list):
        return f"[{', '.join(map(to_yaml, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{to_yaml(key)}: {to_yaml(item)}' for key, item in value.items())}}}"
    if isinstance(value, str) and _BARE.fullmatch(value):
        return value
    # JSON escapes an emoji as two surrogates, which YAML would not put together again.
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(value, ensure_ascii=False))


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


class _Setting(NamedTuple):
    value: Any
    comment: str
    is_question: bool


@dataclass
class Draft:
    """A configuration, or one of its sections, while it is being written.

    The key "labels.wait" means `wait` within the section `labels`. A key whose parts may contain dots is given as a
    tuple.
    """

    _entries: dict[str, "Draft | _Setting"] = field(default_factory=dict)
    _comments: list[str] = field(default_factory=list)
    _own_questions: int = 0  # how many of `_comments` are marked CHECK

    def put(self, key: str | tuple[str, ...], value: Any, comment: str = "", is_question: bool = False) -> None:
        *sections, last = key.split(".") if isinstance(key, str) else key
        self.section(*sections)._entries[last] = _Setting(value, comment, is_question)

    def guess(self, key: str | tuple[str, ...], value: Any, why: str = "") -> None:
        """Adds a setting that the user should read, with the comment `guess`."""
        self.put(key, value, f"guess: {why}" if why else "guess")

    def ask(self, key: str | tuple[str, ...], value: Any, what: str) -> None:
        """Adds a setting that the user must settle, with the comment `CHECK`."""
        self.put(key, value, f"{_QUESTION}{what}", is_question=True)

    def comment(self, text: str) -> None:
        """Adds a comment line at the end of this section."""
        self._comments.append(text)

    def ask_in_comment(self, what: str) -> None:
        """Adds a question that belongs to no setting."""
        self.comment(f"{_QUESTION}{what}")
        self._own_questions += 1

    @property
    def questions(self) -> int:
        """The number of lines marked CHECK, here and in all sections."""
        entries = self._entries.values()
        inner = sum(entry.questions if isinstance(entry, Draft) else entry.is_question for entry in entries)
        return self._own_questions + inner

    def section(self, *keys: str) -> "Draft":
        """Returns a nested section, which is created if it is new."""
        if not keys:
            return self
        inner = self._entries.setdefault(keys[0], Draft())
        assert isinstance(inner, Draft)
        return inner.section(*keys[1:])

    def lines(self, indent: str = "") -> list[str]:
        lines = []
        for key, entry in self._entries.items():
            if isinstance(entry, Draft):
                lines += [f"{indent}{to_yaml(key)}:", *entry.lines(indent + "  ")]
            else:
                value, comment, _ = entry
                line = f"{indent}{to_yaml(key)}: {to_yaml(value)}"
                lines.append(f"{line}  # {_one_line(comment)}" if comment else line)
        return lines + [f"{indent}# {_one_line(text)}" for text in self._comments]
