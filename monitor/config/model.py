"""The settings of one model.

Rules that span several keys are field validators, and not one model validator, so that they are reported together
with the errors of other keys. A key is therefore declared after those that it depends on.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from monitor.config.base import (
    Duration,
    FilePath,
    Name,
    Period,
    Section,
    duration,
    listed,
    named,
    period,
    refuse,
)
from monitor.config.checks import Checks
from monitor.config.limits import Limit, defined_metrics, limit_problems, metric_names, window_problems
from monitor.config.source import Fields, OutcomeSource, Source, Time
from monitor.metrics.bins import LARGEST
from monitor.metrics.catalogue import Better, Task, watched_metrics
from monitor.metrics.scales import UNBOUNDED, Scale
from monitor.times import DAY, HOUR, MINUTE, format_duration

FeatureKind = Literal["numeric", "categorical"]

DEFAULT_VERSION = "default"
DEFAULT_THRESHOLD = 0.5
DEFAULT_WINDOWS = {"15m": 15 * MINUTE, "1h": HOUR, "6h": 6 * HOUR, "24h": DAY}
DEFAULT_BASELINE = 7 * DAY
MOST_CLASSES = 1000
MOST_FEATURES = 200
MOST_ALERTS = 1000
FOLD = "fold"
EVENT_FIELDS = (
    *("id", "model", "version", "ts", "score", "prediction", "probabilities", "items", "arm", "unit"),
    *("label", "relevance", "item", "grade", "retract", "event_id", "outcome_ts"),
)


class Labels(Section):
    wait: Period = 7 * DAY
    grace: Duration = DAY
    mature_after: int | None = None  # None is `auto`
    absent: Literal["unknown", "negative"] = "unknown"

    @field_validator("mature_after", mode="before")
    @classmethod
    def _within_wait(cls, value: object, info: ValidationInfo) -> int | None:
        if value in (None, "auto"):
            return None
        if duration(value) > info.data.get("wait", math.inf):
            raise ValueError(f"{value} is longer than `wait`, after which no outcome counts")
        return duration(value)


class Costs(Section):
    false_positive: Annotated[float, Field(gt=0, le=1e12)]
    false_negative: Annotated[float, Field(gt=0, le=1e12)]


class Segment(Section):
    max: Annotated[int, Field(ge=1, le=5000)] = 100


class Value(Section):
    combine: Literal["last", "sum"] = "last"
    absent: Literal["unknown", "zero"] = "unknown"
    better: Better = "higher"

    @property
    def zero_if_absent(self) -> bool:
        return self.combine == "sum" or self.absent == "zero"


@dataclass(frozen=True)
class Timing:
    """The periods of a model, with the defaults filled in."""

    bucket: int
    check_every: int
    windows: dict[str, int]  # by name as configured, shortest first
    longest: int  # of those and the limits' own
    baseline: int
    resolve_after: int

    @property
    def shortest(self) -> int:
        return min(self.windows.values())


class ModelSettings(Section):
    task: Task | None = None
    scores: Literal["probability", "unbounded"] | tuple[float, float] = "probability"
    threshold: dict[str, float] = Field(None, validate_default=True)
    beta: Annotated[float, Field(gt=0, le=1000)] | None = None
    costs: Costs | None = None
    classes: Annotated[tuple[Name, ...], Field(max_length=MOST_CLASSES, validate_default=True)] = ()
    k: Annotated[
        tuple[Annotated[int, Field(ge=1, le=1000)], ...],
        BeforeValidator(listed),
        Field(max_length=10, validate_default=True),
    ] = ()
    features: dict[Name, FeatureKind] = Field({}, max_length=MOST_FEATURES)
    segments: Annotated[dict[Name, Segment], BeforeValidator(named)] = Field({}, max_length=20)
    values: Annotated[dict[Name, Value], BeforeValidator(named)] = Field({}, max_length=50)
    fields: Fields = Field({})
    time: Time = Time()
    predictions: Source = Source()
    outcomes: OutcomeSource = OutcomeSource()
    main_metric: str | None = None
    reference: dict[Name, FilePath] = Field({})
    labels: Labels = Labels()
    bucket: Period | None = None
    check_every: Period | None = None
    windows: Annotated[tuple[str, ...], BeforeValidator(listed), Field(min_length=1, max_length=10)] | None = None
    baseline: Period | None = None
    expect_every: Period | None = None
    retention: Period = 90 * DAY
    max_series: Annotated[int, Field(ge=100)] = 10_000
    checks: Checks = Checks()
    alerts: tuple[Limit, ...] = Field((), max_length=MOST_ALERTS)

    def threshold_of(self, version: str, thresholds: dict[str, float]) -> float:
        """Under its own thresholds, or earlier ones."""
        return thresholds.get(version, thresholds.get(DEFAULT_VERSION, self.scale.middle))

    @property
    def timing(self) -> Timing:
        of_limits = [period(limit.window) for limit in self.alerts if limit.window]
        windows = {name: period(name) for name in self.windows or ()}
        bucket = self.bucket or math.gcd(MINUTE, *windows.values(), *of_limits)
        if not windows:
            windows = {name: size for name, size in DEFAULT_WINDOWS.items() if size % bucket == 0 and size > bucket}
        if not windows:
            windows = {format_duration(count * bucket): count * bucket for count in (1, 7, 30)}
        windows = dict(sorted(windows.items(), key=lambda window: window[1]))
        shortest, longest = min(windows.values()), max([*windows.values(), *of_limits])
        calm = self.checks.resolve_after
        calm = max(shortest, min(4 * shortest, HOUR)) if calm is None else calm
        return Timing(bucket, self.check_every or bucket, windows, longest, self.baseline or DEFAULT_BASELINE, calm)

    @property
    def scale(self) -> Scale:
        return _scale(self.scores)

    @property
    def watched(self) -> list[str]:
        """The metrics whose drops raise an alert."""
        usual = [*watched_metrics(self.task, self.k), *self.values]
        return list(dict.fromkeys(usual if self.checks.metrics is None else self.checks.metrics))

    @field_validator("features", mode="before")
    @classmethod
    def _have_kinds(cls, value: object) -> object:
        if isinstance(value, list | str):
            raise ValueError("give each feature its kind, as in {amount: numeric, device: categorical}")
        return value or {}

    @field_validator("threshold", mode="before")
    @classmethod
    def _by_version(cls, value: object, info: ValidationInfo) -> object:
        if value is None:
            return {DEFAULT_VERSION: DEFAULT_THRESHOLD} if info.data.get("scores") == "probability" else {}
        if info.data.get("task", "binary") != "binary":
            raise ValueError("only a binary model has a threshold")
        return value if isinstance(value, dict) else {DEFAULT_VERSION: value}

    @field_validator("threshold")
    @classmethod
    def _on_the_scale(cls, thresholds: dict[str, float], info: ValidationInfo) -> dict[str, float]:
        scale = _scale(info.data.get("scores", "unbounded"))
        text = f"should be from {scale.low:g} to {scale.high:g}, or else set `scores`"
        refuse(((version,), text) for version, cut in thresholds.items() if not scale.low <= cut <= scale.high)
        return thresholds

    @field_validator("scores", mode="wrap")
    @classmethod
    def _is_a_scale(cls, value: object, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> object:
        if info.data.get("task", "binary") != "binary":
            raise ValueError("only a binary model's scores have a scale")
        with suppress(ValidationError):
            if isinstance(scores := validate(value), str) or -LARGEST < scores[0] < scores[1] < LARGEST:
                return scores
        raise ValueError("should be probability, unbounded, or the lowest and the highest score, as in [0, 1000]")

    @field_validator("beta", "costs")
    @classmethod
    def _choose_a_threshold(cls, value: object, info: ValidationInfo) -> object:
        if value is not None and info.data.get("task", "binary") != "binary":
            raise ValueError("this is for choosing a threshold, which only a binary model has")
        return value

    @field_validator("main_metric")
    @classmethod
    def _can_rank(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name is not None and {"task", "k", "values"} <= info.data.keys():
            names = _directed_metrics(info.data)
            if name not in names:
                raise ValueError(
                    f"{name!r} cannot rank this model's versions; choose from {', '.join(names) or 'none'}"
                )
        return name

    @field_validator("reference", mode="before")
    @classmethod
    def _files_by_version(cls, value: object) -> object:
        return value if isinstance(value, dict) else {DEFAULT_VERSION: value} if value else {}

    @field_validator("classes")
    @classmethod
    def _suit_the_task(cls, classes: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if "task" not in info.data:
            return classes
        task = info.data["task"]
        if len(set(classes)) < len(classes):
            raise ValueError("a class is listed twice")
        if task == "binary" and len(classes) not in (0, 2):
            raise ValueError("a binary model has two classes: [negative, positive]")
        if task == "multiclass" and len(classes) < 2:
            raise ValueError("a multiclass model needs the list of its classes, such as [cat, dog, bird]")
        if classes and task not in ("binary", "multiclass"):
            raise ValueError("only binary and multiclass models have classes")
        return classes or (("0", "1") if task == "binary" else ())

    @field_validator("k")
    @classmethod
    def _cutoffs(cls, given: tuple[int, ...], info: ValidationInfo) -> tuple[int, ...]:
        task = info.data.get("task", "ranking")
        if given and task not in ("ranking", "multiclass"):
            raise ValueError("only ranking and multiclass models have cut-offs")
        top = [k for k in (2, 3, 5) if k < len(info.data.get("classes", ()))]
        return tuple(sorted(set(given or ((5, 10) if task == "ranking" else top))))

    @field_validator("values")
    @classmethod
    def _own_names(cls, values: dict[str, Value], info: ValidationInfo) -> dict[str, Value]:
        taken = {*EVENT_FIELDS, *metric_names(info.data)}
        remedy = "is the name of a metric or an event field; choose another, and point to the data with `fields`"
        refuse(((name,), f"{name!r} {remedy}") for name in values if name in taken)
        return values

    @field_validator("fields")
    @classmethod
    def _known_fields(cls, fields: Fields, info: ValidationInfo) -> Fields:
        refuse(((name,), text) for name, text in _field_problems(fields, info.data))
        return fields

    @field_validator("predictions", "outcomes")
    @classmethod
    def _known_fields_of_one_kind(cls, source: Source, info: ValidationInfo) -> Source:
        refuse((("fields", name), text) for name, text in _field_problems(source.fields, info.data))
        if isinstance(source, OutcomeSource) and {"task", "classes"} <= info.data.keys():
            refuse(
                (("label",), text) for text in _label_problems(source.label, info.data["task"], info.data["classes"])
            )
        return source

    @field_validator("labels")
    @classmethod
    def _negative_exists(cls, labels: Labels, info: ValidationInfo) -> Labels:
        if labels.absent == "negative" and info.data.get("task", "binary") not in ("binary", "ranking"):
            refuse([(("absent",), "`negative` is for binary and ranking models")])
        return labels

    @field_validator("windows")
    @classmethod
    def _whole_buckets(cls, windows: tuple[str, ...] | None, info: ValidationInfo) -> tuple[str, ...] | None:
        refuse(((at,), text) for at, name in enumerate(windows or ()) for text in window_problems(name, info.data))
        return windows

    @field_validator("checks")
    @classmethod
    def _check_what_exists(cls, checks: Checks, info: ValidationInfo) -> Checks:
        if {"task", "k", "values", "features"} <= info.data.keys():
            choices = {"metrics": _directed_metrics(info.data), "features": list(info.data["features"])}
            refuse(
                ((key, at), f"{name!r} cannot be watched; choose from {', '.join(names) or 'none'}")
                for key, names in choices.items()
                for at, name in enumerate(getattr(checks, key) or ())
                if name not in names
            )
        return checks

    @field_validator("alerts")
    @classmethod
    def _watch_what_exists(cls, limits: tuple[Limit, ...], info: ValidationInfo) -> tuple[Limit, ...]:
        refuse(problem for at, limit in enumerate(limits) for problem in limit_problems(at, limit, info.data))
        return limits


def _scale(scores: str | tuple[float, float]) -> Scale:
    if isinstance(scores, str):
        return Scale() if scores == "probability" else UNBOUNDED
    return Scale(*scores, is_probability=False)


def _field_problems(fields: Fields, valid: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if {"features", "segments", "values"} <= valid.keys():
        known = [*EVENT_FIELDS, FOLD, *valid["features"] | valid["segments"], *valid["values"]]
        yield from ((name, f"not a field; the fields are {', '.join(known)}") for name in fields if name not in known)
    several = [name for name, paths in fields.items() if name != "id" and len(paths or ()) > 1]
    yield from ((name, "only `id` can be made of several fields") for name in several)


def _label_problems(
    rule: str | dict[str, str | None] | None, task: str | None, classes: tuple[str, ...]
) -> Iterator[str]:
    meanings = [text for text in (rule.values() if isinstance(rule, dict) else [rule]) if text is not None]
    known = (*classes, *("0", "1", "false", "true") * (task == "binary"))
    if meanings and not classes:
        yield "only a binary or multiclass model's labels can be set or mapped"
    elif wrong := [text for text in meanings if text not in known]:
        yield f"{wrong[0]!r} is not one of the `classes` ({', '.join(classes[:10])})"


def _directed_metrics(valid: dict[str, Any]) -> list[str]:
    """Those that can be said to get worse."""
    return [*(metric.name for metric in defined_metrics(valid) if metric.better), *valid["values"]]
