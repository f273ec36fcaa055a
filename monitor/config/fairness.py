"""Defines a model's `fairness`, which gives each field a reference group, and validates the limits on its ratios."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from monitor.config.base import Name, Problem, raise_problems
from monitor.config.spelling import CROSS, MISSING, OTHER, canonical_segment_value, crossed_parts, crossed_value

MAX_SEGMENTS = 20


def _parse(value: object) -> object:
    """Accepts true and false as groups, and a list of parts as the group of a crossed segment."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ValueError("give each field its reference group, as in {sex: M}")
    raise_problems(
        ((field,), "name the reference group, which the others are compared with")
        for field, group in value.items()
        if group is None or group == []
    )
    return {field: _group_text(group) for field, group in value.items()}


def _group_text(group: object) -> object:
    if isinstance(group, list | tuple):
        return crossed_value([str(part) for part in group]) if len(group) > 1 else _group_text(group[0])
    return str(group) if isinstance(group, bool) else group


def _canonicalize(groups: dict[str, str], info: ValidationInfo) -> dict[str, str]:
    if groups and info.data.get("task", "binary") != "binary":
        raise ValueError("only a binary model has fairness ratios; list the field under `segments` instead")
    canonical = {field: canonical_segment_value(field, group) for field, group in groups.items()}
    raise_problems(((field,), text) for field, group in canonical.items() for text in _group_problems(field, group))
    return canonical


def _group_problems(field: str, group: str) -> Iterator[str]:
    if group in (MISSING, OTHER):
        yield f"the reference group cannot be {group}; name a value of {field}"
    elif CROSS in field and len(crossed_parts(group)) != field.count(CROSS) + 1:
        yield f"{field} is crossed, so give a part for each of its fields, as in {{sex/race: M/White}}"


Fairness = Annotated[
    dict[Name, Name],
    BeforeValidator(_parse, json_schema_input_type=dict[str, str | float | bool | list[str | float | bool]] | None),
    AfterValidator(_canonicalize),
    Field(max_length=MAX_SEGMENTS),
]


def ratio_limit_problems(
    index: int, metric: str, segment: Mapping[str, str | None], validated: Mapping[str, Any]
) -> Iterator[Problem]:
    """Yields what is wrong with the `segment` of the limit at `index` in `alerts`, whose metric is a ratio."""
    references = validated["fairness"]
    for field, group in segment.items():
        if field not in references:
            yield (index, "segment"), f"{metric} needs a field under `fairness`, which has {', '.join(references)}"
        elif group == references[field]:
            yield (index, "segment"), f"{group!r} is the reference group, whose ratio is always 1"
