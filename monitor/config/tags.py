"""Defines a model's `tags`, which are labels of its alerts and of its info series."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from monitor.config.base import Name, raise_problems

MAX_TAGS = 20
ALERT_LABELS = (
    *("alert", "alertname", "model", "version", "metric", "feature", "segment", "value", "window", "severity"),
    *("id", "experiment", "incident", "file"),
)
PROMETHEUS_LABELS = ("job", "instance", "alertstate", "le", "quantile")
TAG_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]{0,99}")
"""The label names that every version of Prometheus and Alertmanager accepts."""


def _name_problem(name: str) -> str | None:
    if name in ALERT_LABELS:
        return "an alert has a label of this name itself; choose another"
    if name in PROMETHEUS_LABELS:
        return "Prometheus uses a label of this name itself; choose another"
    if not TAG_NAME.fullmatch(name):
        return "a tag's name has up to 100 ASCII letters, digits and _, and starts with no digit and no __"
    return None


def _parse(value: object) -> object:
    """Leave out the tags that are null, which is how a model drops a tag of the defaults."""
    if value is not None and not isinstance(value, dict):
        raise ValueError("give each tag its value, as in {team: risk}")
    return {name: text for name, text in (value or {}).items() if text is not None}


def _validate_names(tags: dict[str, str]) -> dict[str, str]:
    raise_problems(((name,), problem) for name in tags if (problem := _name_problem(name)))
    return dict(sorted(tags.items()))


Tags = Annotated[
    dict[str, Name],
    Field(max_length=MAX_TAGS),
    BeforeValidator(_parse, json_schema_input_type=dict[str, str | None] | None),
    AfterValidator(_validate_names),
]
