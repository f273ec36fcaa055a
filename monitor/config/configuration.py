"""Holds a configuration's parsed files, validates single definitions, and says where in the files a problem is.

`resolve` decides from these which definitions go into the settings.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from monitor.config.base import KeyPath, Name, Problem, as_mapping
from monitor.config.defaults import is_inherited, merged, own_problems, with_defaults, with_full_paths
from monitor.config.experiment import ExperimentSettings
from monitor.config.file import ConfigFile, read_file
from monitor.config.include import printable, read_included
from monitor.config.last_good import KINDS, MAIN, Definition, Kind
from monitor.config.model import ModelSettings
from monitor.config.problems import attempt, error_list, format_key_path
from monitor.config.secrets import KNOWN_SECRETS, STARS, Secrets
from monitor.config.settings import FilePatterns, Settings
from monitor.config.tags import MAX_TAGS
from monitor.config.variables import fill_variables, placeholders, unset_variables, variable_references
from monitor.core.errors import UserError

_VALIDATORS: dict[Kind, TypeAdapter[Any]] = {
    "models": TypeAdapter(dict[Name, ModelSettings]),
    "experiments": TypeAdapter(dict[Name, ExperimentSettings]),
}
_PATTERNS: TypeAdapter[tuple[str, ...]] = TypeAdapter(FilePatterns)


class Fault(NamedTuple):
    """A problem, with the name of the file whose key it is at."""

    file: str
    key_path: KeyPath
    text: str


class Configuration:
    """The main file and the files that it includes, as of one reading. Raises UserError if the main file is no YAML."""

    def __init__(self, path: Path) -> None:
        self._main = main = read_file(path)
        if main.error or not isinstance(main.document, dict):
            raise UserError(main.error or f"{path} should hold a mapping with at least the key `models`.")
        # A validation error quotes the wrong value, so in these errors even a variable's one-character value is hidden.
        self._variables = Secrets()
        self._register_variables(main.document)
        own = {key: value for key, value in main.document.items() if key not in (*KINDS, "defaults")}
        context = {"folder": path.parent, "without_models": True}
        filled = fill_variables(own)
        self._daemon, problems = attempt(lambda: Settings.model_validate(filled, context=context), unset_variables(own))
        self._secrets = {*self._daemon.secrets} - {""} if self._daemon else set()
        KNOWN_SECRETS.add(dict.fromkeys(self._secrets - placeholders(main.document).keys(), STARS))

        defaults = main.document.get("defaults") or {}
        problems += [(("defaults", *at), text) for at, text in _defaults_problems(defaults)]
        self.has_wrong_defaults = any(at[:1] == ("defaults",) for at, _ in problems)
        self.defaults: dict[str, Any] = {} if self.has_wrong_defaults else defaults
        self.problems = [Fault(MAIN, *problem) for problem in problems]
        """What is wrong with the main file, apart from its models and experiments."""

        patterns, _ = attempt(lambda: _PATTERNS.validate_python(own.get("include", ())))
        self.files = {MAIN: main, **read_included(path, patterns or ())}
        self.definitions: dict[str, dict[Kind, dict[str, Definition]]] = {}
        """What each file defines. A file whose models cannot even be listed has no entry."""
        self.layout_faults: list[Fault] = []
        for name, file in self.files.items():
            if not file.error:
                self._read_definitions(name, file)

    @property
    def daemon(self) -> Settings:
        """The settings without models and experiments. There must be no `problems`."""
        assert self._daemon, "the main file is wrong"
        return self._daemon

    def may_define(self, file: str, kind: Kind, name: str) -> bool:
        """Say whether a file defines a name or, if its definitions cannot be trusted, has it anywhere."""
        return name in self.definitions.get(file, {}).get(kind, {}) or (
            file not in self.definitions and self.files[file].mentions(name)
        )

    def document(self, definition: Definition) -> Any:
        """Return a definition's keys with its defaults and its variables filled in."""
        defaults = with_full_paths(fill_variables(definition.defaults), self._main.path.parent)
        return with_defaults(defaults, fill_variables(definition.keys))

    def validate(self, kind: Kind, name: str, definition: Definition, document: Any) -> tuple[Any, list[Problem]]:
        """Return the settings of a definition's `document`, or None. Each problem's key path starts with the name."""
        written = {name: merged(definition.defaults, definition.keys)}
        self._register_variables(written)
        known = unset_variables(written)
        if definition.file != MAIN:
            known += [
                (at, f"the variable {variable} holds a secret of the main file, which an included file may not read")
                for at, variable in variable_references(written)
                if os.environ.get(variable, "").strip() in self._secrets
            ]
        context = {"folder": self._main.path.parent / definition.folder}
        valid, problems = attempt(
            lambda: _VALIDATORS[kind].validate_python({name: document}, context=context), known, (kind,)
        )
        return valid and valid[name], problems

    def valid_tags(self, definition: Definition) -> dict[str, str]:
        """Return those of a model's tags that are valid, whatever else is wrong with it."""
        written = merged(definition.defaults, definition.keys if isinstance(definition.keys, dict) else {}).get("tags")
        tags: dict[str, str] = {}
        for tag, value in [*written.items()][:MAX_TAGS] if isinstance(written, dict) else ():
            alone = Definition(definition.file, definition.folder, {"tags": {tag: value}})
            if model := self.validate("models", "model", alone, self.document(alone))[0]:
                tags |= model.tags
        return dict(sorted(tags.items()))

    def place(self, file: str, key_path: KeyPath) -> str:
        return f"{self.files[file].path}, line {self.files[file].line_of(key_path)}"

    def describe(self, file: str, faults: Sequence[Fault]) -> str:
        """Write the error of one file, which `faults` have made wrong."""
        unread, path = self.files[file].error, self.files[file].path
        return printable(unread or error_list(path, faults, self._describe_fault))

    def hide_variables(self, text: str) -> str:
        return self._variables.hide(text)

    def _describe_fault(self, fault: Fault) -> str:
        """Name the key and the cause. With several files, or defaults, the file and the line come first."""
        file, key_path, text = fault
        subject = format_key_path(key_path, self._variables)
        if key_path[:1] == ("models",) and len(key_path) > 2:
            definition = self.definitions[file]["models"].get(str(key_path[1]))
            if definition and is_inherited(self.defaults, definition.keys, key_path[2:]):
                subject += " (from `defaults`)"
                file, key_path = MAIN, ("defaults", *key_path[2:])
        parts = [subject, self.hide_variables(text)]
        if self._main.document.keys() & {"include", "defaults"}:
            parts.insert(0, self.place(file, key_path))
        return ": ".join(filter(None, parts))

    def _register_variables(self, document: Any) -> None:
        if found := placeholders(document):
            KNOWN_SECRETS.add(found)
            self._variables.add(found, min_length=1)

    def _read_definitions(self, name: str, file: ConfigFile) -> None:
        problems = [] if name == MAIN else list(_layout_problems(file.document))
        sections: dict[Kind, Mapping[str, Any]] = {}
        for kind in KINDS if isinstance(file.document, dict) else ():
            try:
                sections[kind] = as_mapping(file.document.get(kind))
            except ValueError as error:
                problems.append(((kind,), str(error)))
        self.layout_faults += [Fault(name, *problem) for problem in problems]
        # After a slip of the indentation, a model reads as an unknown key. The list of models is then incomplete.
        if name == MAIN or not problems:
            folder = str(Path(name).parent)
            self.definitions[name] = {
                kind: {
                    key: Definition(name, folder, keys, self.defaults if kind == "models" else {})
                    for key, keys in sections.get(kind, {}).items()
                }
                for kind in KINDS
            }


def _defaults_problems(defaults: Any) -> list[Problem]:
    if not isinstance(defaults, dict):
        return [((), "should be a mapping of keys to values")]
    return unset_variables(defaults) or list(own_problems(ModelSettings, fill_variables(defaults)))


def _layout_problems(document: Any) -> Iterator[Problem]:
    """Yield what is wrong with the top level of an included file.

    A file that names nothing may have been cut short while it was written, so it must not remove its models.
    """
    if document is not None and not isinstance(document, dict):
        yield (), "should be a mapping with the keys `models` and `experiments`"
    elif unknown := [key for key in document or () if key not in KINDS]:
        for key in unknown:
            if key in Settings.model_fields:
                yield (key,), "this key belongs in the main file"
            else:
                yield (str(key),), "unknown key; an included file has only `models` and `experiments`"
    elif all(section is None for section in (document or {}).values()):
        yield (), "defines nothing; to remove its models, write `models: {}` or delete the file"
    else:
        for kind, section in (document or {}).items():
            if isinstance(section, str):
                yield (kind,), "should be a mapping from each name to its settings"
