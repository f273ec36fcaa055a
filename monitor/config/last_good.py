"""Defines what a daemon remembers of its configuration, and what it knows of an included file that is wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

MAIN = ""
"""The main file's name among the included files, which are named by their paths from its folder."""
Kind = Literal["models", "experiments"]
KINDS: tuple[Kind, ...] = ("models", "experiments")


class Definition(Struct, frozen=True):
    """A model or an experiment as it was written. Each ${NAME} is still in it, so storing it stores no secret."""

    file: str
    folder: str  # where its relative paths start, from the main file's folder
    keys: Any
    defaults: dict[str, Any] = {}  # those that it was read with


class LastGood(Struct, frozen=True):
    """The definitions that were last accepted. This is a stored document."""

    definitions: dict[Kind, dict[str, Definition]] = {}
    defaults: dict[str, Any] = {}
    tag_names: list[str] = []  # of every tag that a model has ever had

    def of(self, kind: Kind) -> dict[str, Definition]:
        return self.definitions.get(kind, {})


@dataclass(frozen=True)
class WrongFile:
    """An included file that was not applied."""

    name: str
    error: str  # what `check` says of it, in one or more lines
    kept: tuple[str, ...]  # the models that run under their last good settings
    stopped: tuple[str, ...]  # the models that have no usable settings, and do not run
    tags: Mapping[str, Mapping[str, str]]  # the known tags of each affected model, or under "" if there is none


@dataclass(frozen=True)
class FileStatus:
    """How some settings came from their files."""

    last_good: LastGood = field(default_factory=LastGood)  # what to remember once the settings are in force
    wrong: tuple[WrongFile, ...] = ()
    suspended: frozenset[str] = frozenset()  # the stored models that do not run, and must not count as removed

    @property
    def kept(self) -> set[str]:
        """The models that run under their last good settings."""
        return {name for file in self.wrong for name in file.kept}
