"""Lists every setting by walking the settings' classes, and gives a configuration in which any can be changed."""

import copy
from typing import get_args, get_origin

from monitor.config.base import Section
from monitor.config.settings import Settings

SETTINGS = {
    "kafka": {"bootstrap_servers": "127.0.0.1:9092", "schema_registry": {"url": "http://127.0.0.1:8081"}},
    "models": {
        "m": {
            "task": "binary",
            "segments": {"country": {}},
            "values": {"tip": {}},
            "alerts": [{"metric": "recall", "below": 0.1}],
        }
    },
    "experiments": {"e": {"model": "m", "control": "v1", "metrics": ["accuracy", "tip"]}},
    "notify": [{"webhook": "http://127.0.0.1:9000"}],
    "grafana": {"url": "http://127.0.0.1:3000"},
}
"""A configuration that has every section. Tests only load it, since nothing listens at its addresses."""


def _leaves(annotation):
    """Returns the key path of each setting under a type. In a path, `*` stands for a name or a position."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        fields = [(name, field) for name, field in annotation.model_fields.items() if not field.exclude]
        return [(field.alias or name, *rest) for name, field in fields for rest in _leaves(field.annotation) or [()]]
    found = [path for part in get_args(annotation) for path in _leaves(part)]
    return [("*", *path) for path in found] if get_origin(annotation) in (dict, tuple) else found


EVERY_SETTING = [".".join(path) for path in _leaves(Settings)]


def changed(settings, changes):
    """Returns a copy of `settings` with the values that `changes` has by key path.

    In a path, `*` selects the first entry, as in `models.*.task`. The value None removes the key.
    """
    settings = copy.deepcopy(settings)
    for path, value in changes.items():
        node, (*steps, last) = settings, path.split(".")
        for step in steps:
            node = node.setdefault(step, {}) if step != "*" else node[0 if isinstance(node, list) else next(iter(node))]
        node[last] = value
        if value is None:
            del node[last]
    return settings
