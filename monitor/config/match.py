"""Defines a receiver's `match`: for each label, a pattern or a list of patterns, of which any may fit."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import Annotated, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from monitor.config.base import Problem, as_list, raise_problems
from monitor.config.limits import AlertSeverity
from monitor.config.sections import Automatic

CONFIG_FILE_ERROR = "ConfigFileError"
ALERT_NAMES = (
    *("MetricThreshold", *get_args(Automatic), "LowDiskSpace", CONFIG_FILE_ERROR),
    *("SampleRatioMismatch", "ExperimentDecided"),
)
LABELS = ("model", "severity", "alert", "version", "metric", "feature", "segment", "value", "experiment", "file")
"""The labels that `match` can name, apart from tags."""
MAX_PATTERNS = 1000
WILDCARD = "*"
MAX_NAMES_LISTED = 20

Patterns = str | Sequence[str]
_ONLY_STARS = str.maketrans({"[": "[[]", "?": "[?]"})


def each_of(patterns: Patterns) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def fits(patterns: Patterns, text: str) -> bool:
    """Say whether any pattern fits the whole text. `*` stands for any characters, and all else for itself.

    >>> fits(["fraud", "credit-*"], "credit-eu"), fits("[0, 1)*", "[0, 1)"), fits("a?*", "ab")
    (True, True, False)
    """
    return any(
        fnmatchcase(text, pattern.translate(_ONLY_STARS)) if WILDCARD in pattern else text == pattern
        for pattern in each_of(patterns)
    )


def fits_model(match: Mapping[str, Patterns], model: str, tags: Mapping[str, str]) -> bool:
    """Say whether some alert of a model could match."""
    known = {**tags, "model": model}
    asked = (label for label in match if label == "model" or label not in LABELS)
    return all(label in known and fits(match[label], known[label]) for label in asked)


def no_such_model(models: Collection[str], name: str = "") -> str:
    more = f" and {len(models) - MAX_NAMES_LISTED:,} more" if len(models) > MAX_NAMES_LISTED else ""
    listed = ", ".join(islice(models, MAX_NAMES_LISTED)) or "none"
    return f"no such model{f' as {name}' if name else ''}; the models are {listed}{more}"


def unknown_labels(match: Mapping[str, Patterns], tag_names: Collection[str]) -> Iterator[Problem]:
    """Yield a problem for each key that is neither a label nor a tag. A typing mistake there would lose alerts."""
    for label in match:
        if label not in LABELS and label not in tag_names:
            yield (label,), f"no model has this tag; choose from {', '.join([*LABELS, *sorted(tag_names)])}"


def named_models(match: Mapping[str, Patterns]) -> list[str]:
    """Return the models that are named in full. A wildcard may wait for models that do not exist yet."""
    return [pattern for pattern in each_of(match.get("model", ())) if WILDCARD not in pattern]


def _validate(match: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    def fit_some(label: str, choices: Sequence[str]) -> bool:
        return all(any(fits(pattern, choice) for choice in choices) for pattern in match.get(label, ()))

    problems = {}
    if not fit_some("severity", get_args(AlertSeverity)):
        problems["severity"] = "should be info, warning or critical"
    if not fit_some("alert", ALERT_NAMES):
        problems["alert"] = f"no such alert; the alerts are {', '.join(ALERT_NAMES)}"
    if any("=" in pattern for pattern in match.get("segment", ())):
        problems["segment"] = "should be the field alone, as in {segment: country, value: BR}"
    problems |= {label: "an empty list would match no alert" for label, patterns in match.items() if not patterns}
    raise_problems(((label,), text) for label, text in problems.items())
    return match


Match = Annotated[
    dict[str, Annotated[tuple[str, ...], Field(max_length=MAX_PATTERNS), BeforeValidator(as_list)]],
    AfterValidator(_validate),
]
