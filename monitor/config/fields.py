"""Lists the fields of an event, and validates a model's `fields`, `predictions` and `outcomes` against them.

The argument `validated` holds those of the model's settings that have passed validation so far.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from monitor.config.base import raise_problems
from monitor.config.source import Fields, OutcomeSource, Source, is_in_request, steps
from monitor.config.spelling import CROSS, canonical_text
from monitor.config.task import task_of

FOLD = "fold"
"""The column of a reference file that names each row's cross-validation fold."""

EVENT_FIELDS = (
    *("id", "model", "version", "ts", "score", "prediction", "probabilities", "items", "arm", "unit"),
    *("label", "relevance", "item", "grade", "retract", "event_id", "outcome_ts"),
)


def input_fields(features: Iterable[str], segments: Iterable[str]) -> list[str]:
    """Return the fields that features and segments read. A crossed segment is followed by its parts."""
    segment_fields = (field for name in segments for field in (name, *name.split(CROSS)) if field)
    return list(dict.fromkeys([*features, *segment_fields]))


def field_problems(fields: Fields, validated: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each entry of a `fields` mapping that is wrong, with the reason."""
    if {"quantiles", "features", "segments", "values"} <= validated.keys():
        known = [*EVENT_FIELDS, FOLD, *input_fields(validated["features"], validated["segments"]), *validated["values"]]
        known += task_of(validated).output_fields
        known += [name for name in validated.get("covariate_fields", ()) if name not in known]
        yield from ((name, f"not a field; the fields are {', '.join(known)}") for name in fields if name not in known)
    several = [name for name, paths in fields.items() if name not in ("id", "unit") and len(paths or ()) > 1]
    yield from ((name, "only `id` and `unit` can be made of several fields") for name in several)


def validate_source(source: Source, validated: dict[str, Any]) -> None:
    """Raise an error if the section `predictions` or `outcomes` does not suit the model's other settings."""
    raise_problems((("fields", name), text) for name, text in field_problems(source.fields, validated))
    version = (validated.get("fields", {}) | source.fields).get("version") or ()
    if source.has_halves and any(is_in_request(steps(path)) for path in version):
        raise ValueError(
            "`fields.version` reads KServe's request, so a response whose request is lost would count for another "
            "version. Read it from the response, `$envelope.annotations` or `$envelope.metadata`"
        )
    if isinstance(source, OutcomeSource) and {"task", "classes"} <= validated.keys():
        problems = _label_problems(source.label, validated["task"], validated["classes"])
        raise_problems((("label",), text) for text in problems)


def _label_problems(
    rule: str | dict[str, str | None] | None, task: str | None, classes: tuple[str, ...]
) -> Iterator[str]:
    meanings = [text for text in (rule.values() if isinstance(rule, dict) else [rule]) if text is not None]
    known = set(map(canonical_text, classes))
    if task == "binary":
        known |= {"0", "1", "false", "true"}
    if meanings and not classes:
        yield "only a binary or multiclass model's labels can be set or mapped"
    elif wrong := [text for text in meanings if canonical_text(text) not in known]:
        yield f"{wrong[0]!r} is not one of the `classes` ({', '.join(classes[:10])})"
