"""Puts the main file's `defaults` under each model. Everything here works on settings as they were written."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from monitor.config.base import KeyPath, Problem, Section
from monitor.config.model import DEFAULT_VERSION, ROWS_ON
from monitor.config.problems import explained

_INVALID: Any = [[[]]]
"""A value that no setting accepts."""
_BY_VERSION = ("threshold", "reference")
"""The settings in which a single value is short for `{default: value}`."""
_NEVER_DROPPED = ("labels", "checks", "rows", "time", "predictions", "outcomes")
"""The sections that a model overrides key by key. A null there is more likely a slip, and stays an error."""


def with_defaults(defaults: dict[str, Any], own: Any) -> Any:
    """Return a model's keys with the defaults under them. A key that is null drops its default.

    >>> with_defaults({"threshold": "0.7", "fairness": {"sex": "M"}}, {"threshold": {"v2": "0.8"}, "fairness": None})
    {'threshold': {'default': '0.7', 'v2': '0.8'}}
    >>> with_defaults({"rows": {"keep": "7d"}}, {"rows": "on"})
    {'rows': {'keep': '7d'}}
    """
    if not isinstance(own, dict):
        return own
    keys = merged(defaults, own)
    for key in own.keys() & defaults.keys():
        default, value = defaults[key], own[key]
        if value is None and key not in _NEVER_DROPPED:
            del keys[key]
        elif key in _BY_VERSION and isinstance(value, dict) and default and not isinstance(default, dict):
            keys[key] = {DEFAULT_VERSION: default} | value
        elif key == "rows" and isinstance(default, dict) and str(value).lower() in ROWS_ON:
            # `on` keeps the default limits, apart from the `per_day: 0` that means `off`.
            keys[key] = {name: limit for name, limit in default.items() if (name, limit) != ("per_day", "0")}
    return keys


def merged(defaults: Any, own: Any) -> Any:
    """Merge mappings key by key, at any depth. Any other value of the model's own replaces the default.

    >>> merged({"labels": {"wait": "2d", "grace": "1d"}, "k": [5, 10]}, {"labels": {"wait": "9d"}, "k": [3]})
    {'labels': {'wait': '9d', 'grace': '1d'}, 'k': [3]}
    """
    if not (isinstance(defaults, dict) and isinstance(own, dict)):
        return own
    return defaults | {key: merged(defaults.get(key), value) for key, value in own.items()}


def is_inherited(defaults: Any, own: Any, key_path: KeyPath) -> bool:
    """Say whether the merged settings have the value at this key path from the defaults."""
    for key in key_path:
        if not (isinstance(defaults, dict) and isinstance(own, dict) and key in defaults):
            return False
        if key not in own:
            return True
        defaults, own = defaults[key], own[key]
    return False


def with_full_paths(defaults: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Start the defaults' relative paths at the main file's `folder`, wherever the models are defined."""

    def full(path: Any) -> Any:
        if isinstance(path, dict):
            return {version: full(each) for version, each in path.items()}
        return str(folder.absolute() / path) if path and isinstance(path, str) and not path.startswith("~") else path

    return defaults | {"reference": full(defaults["reference"])} if "reference" in defaults else defaults


def own_problems(section: type[Section], defaults: dict[str, Any]) -> Iterator[Problem]:
    """Yield what is wrong with the defaults whatever a model adds to them, such as an unknown key.

    A rule that spans several keys is skipped if one of them is invalid. So each key is validated among invalid others.
    """
    fields = {field.alias or name: field.annotation for name, field in section.model_fields.items()}
    plain: list[dict[str, Any]] = [{key: value for key, value in defaults.items() if key not in fields}]
    for key in (key for key in defaults if key in fields):
        kind = fields[key]
        if isinstance(kind, type) and issubclass(kind, Section) and isinstance(defaults[key], dict):
            yield from (((key, *at), text) for at, text in own_problems(kind, defaults[key]))
        else:
            plain.append({key: defaults[key]})
    for keys in filter(None, plain):
        try:
            section.model_validate(dict.fromkeys(fields, _INVALID) | keys)
        except ValidationError as error:
            names = {*map(str, keys)}
            own = (each for each in error.errors() if str(each["loc"][0]) in names and each["type"] != "missing")
            yield from explained(own, section)
