"""Defines the settings of one model, which are the entries under `models`.

Rules that span several keys are field validators, and not one model validator, so that their errors are reported
together with those of other keys. A validator sees in `info.data` only the earlier keys that were valid. Each key is
therefore declared after those that it depends on, and a rule is skipped if a key that it needs is absent from
`info.data`.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
)
from pydantic.json_schema import SkipJsonSchema

from monitor.aggregates.bins import Scale
from monitor.config.base import (
    FilePath,
    Name,
    Period,
    PeriodName,
    Section,
    as_list,
    as_mapping,
    as_segment_mapping,
    raise_problems,
)
from monitor.config.custom_metrics import MAX_CUSTOM_METRICS, MetricSettings, with_definitions
from monitor.config.fairness import MAX_SEGMENTS, Fairness
from monitor.config.fields import EVENT_FIELDS, field_problems, input_fields, validate_source
from monitor.config.limits import Limit, limit_problems, window_problems
from monitor.config.outputs import NO_POINTS, BinaryOperatingPoints, Classes, Cutoffs, QuantileLevels, Scores
from monitor.config.sections import Checks, Costs, Labels, RowSettings, Segment, Timing, Value, derive_timing
from monitor.config.source import Fields, OutcomeSource, Source, Time
from monitor.config.spelling import canonical_text
from monitor.config.tags import Tags
from monitor.config.task import defined_metrics, directed_metrics, metrics_are_known, scale_of, task_of
from monitor.core.times import DAY
from monitor.tasks.base import Task
from monitor.tasks.catalogue import TaskName
from monitor.tasks.definitions import Definition

T = TypeVar("T")
FeatureKind = Literal["numeric", "categorical", "embedding"]

DEFAULT_VERSION = "default"
"""The version of an event that names none. In a setting by version, this key applies to all unlisted versions."""
DEFAULT_THRESHOLD = 0.5
MAX_FEATURES = 200
MAX_EMBEDDINGS, MAX_EMBEDDING_LENGTH = 5, 4096
MAX_ALERTS = 1000
ROWS_OUTLAST_WINDOWS_BY = 14 * DAY
ROWS_ON, ROWS_OFF = ("on", "true"), ("off", "false")
LET_THROUGH = "false_omission_rate"
"""The metric that is also watched if a binary model blocks what it flags. It needs no label of a flagged case."""


class ModelSettings(Section):
    # `ml_task` is read many times for each batch. A `cached_property` would outlive the updates of `model_copy`.
    __slots__ = ("_ml_task",)

    task: TaskName | None = None
    """What the model predicts: `binary`, `multiclass`, `regression` or `ranking`. Without a task, a model is monitored
    for drift and `values` only."""
    tags: Tags = Field({})
    """Labels for the model's alerts, such as `{team: risk}`. A receiver's `match`, a silence, the page and the overview
    dashboard can select by them."""
    scores: Scores = "probability"
    """The scale of a binary model's scores: `probability`, `unbounded`, or a range such as `[0, 1000]`."""
    threshold: dict[str, float] = Field(None, validate_default=True)
    """A binary model predicts the positive class if the score is at or above this threshold. By default 0.5. It can be
    set per version: `{v1: 0.5, v2: 0.8, default: 0.6}`."""
    beta: Annotated[float, Field(gt=0, le=1000)] | None = None
    """For a binary model, also find the threshold with the best F-beta for this beta."""
    costs: Costs | None = None
    """For a binary model, also find the threshold with the least cost."""
    operating_points: BinaryOperatingPoints = NO_POINTS
    """For a binary model, also measure recall at fixed false-positive rates, and precision and recall among the highest
    scores: `{fpr: [0.01], top: [0.02]}`."""
    classes: Classes = ()
    """The names of the classes. For a binary model `[negative, positive]`, by default 0 and 1. Required for a
    multiclass model."""
    k: Cutoffs = ()
    """The cut-offs of the top-k metrics. The default is `[5, 10]` for ranking. For a multiclass model it is
    `[2, 3, 5]`, keeping only cut-offs below the number of classes."""
    quantiles: QuantileLevels = ()
    """The quantiles that a regression model forecasts, such as `[0.1, 0.5, 0.9]`. A prediction gives them in
    `quantiles`, as a list in this order or as a mapping, or in the fields `p10`, `p50` and `p90`. The field for 0.025
    is `p2_5`."""
    features: dict[Name, FeatureKind] = Field({}, max_length=MAX_FEATURES)
    """The model's inputs, each with its kind: `{amount: numeric, device: categorical, text: embedding}`. They are
    checked for drift, and searched for the cause of an alert. An [embedding](checks.md#embeddings) is a list of up to
    4,096 numbers."""
    fairness: Fairness = Field({})
    """For a binary model, the fields whose groups are compared, each with its reference group. `{sex: M}` compares
    every other group with `M`. A crossed field is written `{sex/race: M/White}`. Each field also becomes a segment."""
    segments: Annotated[dict[Name, Segment], BeforeValidator(as_segment_mapping)] = Field(
        {}, max_length=MAX_SEGMENTS, validate_default=True
    )
    """Fields whose values each get their own metrics: `[country]`, or `{country: {max: 300}}`. A list within the list,
    `[[country, device]]`, crosses fields into the segment `country/device`, with values such as `BR/iOS`."""
    values: Annotated[dict[Name, Value], BeforeValidator(as_mapping)] = Field({}, max_length=50)
    """Business outcomes, each a metric under its own name: `[rating]`, or `{revenue: {combine: sum}}`."""
    metrics: dict[Name, MetricSettings] = Field({}, max_length=MAX_CUSTOM_METRICS)
    """Custom metrics, each the weighted mean of a SQL expression: `{dollar_recall: {mean: "predicted = 1", where:
    "label = 1", weight: amount, better: higher}}`."""
    weight: Name | None = None
    """The path of a field that says how many cases a row represents. It may be on the prediction or on the outcome, and
    the outcome's weight takes precedence. A row without a weight counts as 1."""
    covariate_fields: SkipJsonSchema[tuple[str, ...]] = Field((), exclude=True)
    """Not a setting: `Settings` fills in the fields that the model's experiments name under `covariates`."""
    fields: Fields = Field({})
    """The path of each field that is not under its usual name: `{id: txn.id}`. `null` ignores a field."""
    time: Time = Time()
    """How timestamps are written."""
    predictions: Source = Source()
    """Where the model's predictions come from, and how they are written."""
    outcomes: OutcomeSource = OutcomeSource()
    """Where the model's outcomes come from, and how they are written."""
    main_metric: str | None = None
    """The metric that versions are ranked by. By default AUC for binary (F1 without scores), accuracy for multiclass,
    RMSE for regression (`pinball` with `quantiles`), NDCG at the largest `k` for ranking, and the first of `values`
    without a task."""
    reference: dict[Name, FilePath] = Field({})
    """A labelled hold-out file, or one for each version. It also serves as the baseline."""
    labels: Labels = Labels()
    """How long to wait for labels, how to join them, and what a missing label means."""
    bucket: Period | None = None
    """The time resolution of metrics and history. By default `1m`, unless a window is not a whole number of minutes."""
    check_every: Period | None = None
    """How often the checks run. By default `bucket`."""
    windows: Annotated[tuple[PeriodName, ...], BeforeValidator(as_list), Field(min_length=1, max_length=10)] | None = (
        None
    )
    """The lengths of the sliding windows, each a whole number of buckets. By default `[15m, 1h, 6h, 24h]`. A long
    `bucket` gives longer defaults."""
    baseline: Period | None = None
    """The length of the period, at the start of the model's traffic, from which the daemon learns what is normal. By
    default `7d`."""
    expect_every: Period | None = None
    """The longest normal gap between predictions, for example between the runs of a batch model. By default it is
    learned."""
    retention: Period = 90 * DAY
    """How long history is kept."""
    rows: RowSettings = RowSettings()
    """Whether and how to store joined rows, with their ids and configured fields, for investigating incidents. `off`
    stores none. The default is `on`, unless the daemon listens beyond loopback without a `token`."""
    max_series: Annotated[int, Field(ge=100)] = 10_000
    """The maximum number of Prometheus series that the model exports. In a daemon with over 50 models, a window with
    under 500 labels exports fewer series. Setting this key turns that off for the model."""
    checks: Checks = Checks()
    """The settings of the automatic alerts."""
    alerts: tuple[Limit, ...] = Field((), max_length=MAX_ALERTS)
    """Alerts on fixed limits, in addition to the automatic alerts."""

    def threshold_of(self, version: str, thresholds: dict[str, float]) -> float:
        """Return a version's threshold in `thresholds`, which may come from an earlier configuration.

        A version that has none gets the middle of the score scale.
        """
        threshold = for_version(thresholds, version)
        return self.scale.middle if threshold is None else threshold

    @property
    def inputs(self) -> list[str]:
        """The fields that are read for features and segments. A crossed segment is followed by its parts."""
        return input_fields(self.features, self.segments)

    @property
    def embeddings(self) -> list[str]:
        return [name for name, kind in self.features.items() if kind == "embedding"]

    @property
    def scalar_features(self) -> dict[str, FeatureKind]:
        """The features that are no embeddings. Only these are kept in rows."""
        return {name: kind for name, kind in self.features.items() if kind != "embedding"}

    @property
    def timing(self) -> Timing:
        windows = tuple(self.windows or ())
        limit_windows = tuple(limit.window for limit in self.alerts if limit.window)
        return derive_timing(
            self.bucket, self.check_every, windows, limit_windows, self.baseline, self.checks.resolve_after
        )

    @property
    def keep_rows_for(self) -> int:
        return self.rows.keep or self.labels.wait + self.labels.grace + self.timing.longest + ROWS_OUTLAST_WINDOWS_BY

    @property
    def scale(self) -> Scale:
        return scale_of(self.scores)

    @property
    def ml_task(self) -> Task:
        """The object that knows how this model's task is decoded, aggregated and measured."""
        task: Task | None = getattr(self, "_ml_task", None)
        if task is None:
            task = task_of(vars(self))
            object.__setattr__(self, "_ml_task", task)
        return task

    @property
    def definitions(self) -> dict[str, Definition]:
        """The definitions of the custom metrics, by name."""
        return {metric.name: metric.definition for metric in self.ml_task.custom}

    def values_read_by(self, metrics: Iterable[str]) -> set[str]:
        """Returns the business values that are among these metrics, or that the custom ones among them read."""
        names, definitions = set(metrics), self.definitions
        columns = {column.name for name in names & definitions.keys() for column in definitions[name].values}
        return (names & self.values.keys()) | columns

    @property
    def expects_outcomes(self) -> bool:
        """Whether the model has labels or business values to wait for."""
        return bool(self.task or self.values)

    @property
    def watched(self) -> list[str]:
        """The metrics whose drops raise an alert."""
        usual = [*self.ml_task.watched_metrics, *self.values]
        usual += [name for name, metric in self.metrics.items() if metric.better]
        if self.labels.possible_where and self.task == "binary":
            usual.append(LET_THROUGH)
        return list(dict.fromkeys(usual if self.checks.metrics is None else self.checks.metrics))

    @field_validator("features", mode="before", json_schema_input_type=dict[str, FeatureKind] | None)
    @classmethod
    def _require_feature_kinds(cls, value: object) -> object:
        if isinstance(value, list | str):
            raise ValueError("give each feature its kind, as in {amount: numeric, device: categorical}")
        if isinstance(value, dict) and [*value.values()].count("embedding") > MAX_EMBEDDINGS:
            raise ValueError(f"a model may have at most {MAX_EMBEDDINGS} embeddings")
        return value or {}

    @field_validator("segments")
    @classmethod
    def _add_fairness_fields(cls, segments: dict[str, Segment], info: ValidationInfo) -> dict[str, Segment]:
        segments = segments | {field: Segment() for field in info.data.get("fairness", ()) if field not in segments}
        if len(segments) > MAX_SEGMENTS:
            raise ValueError(f"with the fields of `fairness`, there are over {MAX_SEGMENTS} segments")
        features = info.data.get("features", {})
        if vectors := [field for field in input_fields((), segments) if features.get(field) == "embedding"]:
            raise ValueError(f"{vectors[0]} is an embedding, so it cannot be a segment or a field of `fairness`")
        return segments

    @field_validator("rows", mode="before", json_schema_input_type=RowSettings | Literal["on", "off"] | bool)
    @classmethod
    def _parse_rows(cls, value: object) -> object:
        if isinstance(value, dict | RowSettings):
            return value
        if (word := str(value).lower()) not in ROWS_ON + ROWS_OFF:
            raise ValueError("should be on, off, or a mapping such as {per_day: 100000, keep: 30d}")
        return {} if word in ROWS_ON else {"per_day": 0}

    @field_validator("threshold", mode="before", json_schema_input_type=float | dict[str, float] | None)
    @classmethod
    def _parse_threshold(cls, value: object, info: ValidationInfo) -> object:
        if value is None:
            return {DEFAULT_VERSION: DEFAULT_THRESHOLD} if info.data.get("scores") == "probability" else {}
        if info.data.get("task", "binary") != "binary":
            raise ValueError("only a binary model has a threshold")
        return value if isinstance(value, dict) else {DEFAULT_VERSION: value}

    @field_validator("threshold")
    @classmethod
    def _validate_threshold(cls, thresholds: dict[str, float], info: ValidationInfo) -> dict[str, float]:
        scale = scale_of(info.data.get("scores", "unbounded"))
        text = f"should be from {scale.low:g} to {scale.high:g}, or else set `scores`"
        raise_problems(((version,), text) for version, cut in thresholds.items() if not scale.low <= cut <= scale.high)
        return thresholds

    @field_validator("beta", "costs")
    @classmethod
    def _require_binary(cls, value: object, info: ValidationInfo) -> object:
        if value is not None and info.data.get("task", "binary") != "binary":
            raise ValueError("this is for choosing a threshold, which only a binary model has")
        return value

    @field_validator("main_metric")
    @classmethod
    def _validate_main_metric(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name is not None and metrics_are_known(info.data):
            names = [each for each in directed_metrics(info.data) if each not in task_of(info.data).ratio_metrics]
            if name not in names:
                raise ValueError(
                    f"{name!r} cannot rank this model's versions; choose from {', '.join(names) or 'none'}"
                )
        return name

    @field_validator("reference", mode="before", json_schema_input_type=str | dict[str, str] | None)
    @classmethod
    def _parse_reference(cls, value: object) -> object:
        if isinstance(value, dict):
            return value
        return {DEFAULT_VERSION: value} if value else {}

    @field_validator("values")
    @classmethod
    def _validate_value_names(cls, values: dict[str, Value], info: ValidationInfo) -> dict[str, Value]:
        taken = {*EVENT_FIELDS, *(metric.name for metric in defined_metrics(info.data) if metric.reserved)}
        remedy = "is the name of a metric or an event field; choose another, and point to the data with `fields`"
        raise_problems(((name,), f"{name!r} {remedy}") for name in values if name in taken)
        return values

    @field_validator("metrics")
    @classmethod
    def _validate_metrics(cls, metrics: dict[str, MetricSettings], info: ValidationInfo) -> dict[str, MetricSettings]:
        return with_definitions(metrics, info.data, built_in=[metric.name for metric in task_of(info.data).metrics])

    @field_validator("fields")
    @classmethod
    def _validate_fields(cls, fields: Fields, info: ValidationInfo) -> Fields:
        raise_problems(((name,), text) for name, text in field_problems(fields, info.data))
        return fields

    @field_validator("predictions", "outcomes")
    @classmethod
    def _validate_source(cls, source: Source, info: ValidationInfo) -> Source:
        validate_source(source, info.data)
        return source

    @field_validator("labels")
    @classmethod
    def _validate_labels(cls, labels: Labels, info: ValidationInfo) -> Labels:
        if labels.absent == "negative" and info.data.get("task", "binary") not in ("binary", "ranking"):
            raise_problems([(("absent",), "`negative` is for binary and ranking models")])
        if labels.possible_where and info.data.get("task", "binary") is None:
            raise_problems([(("possible_where",), "a model without a `task` has no labels")])
        return labels

    @field_validator("windows")
    @classmethod
    def _validate_windows(cls, windows: tuple[str, ...] | None, info: ValidationInfo) -> tuple[str, ...] | None:
        raise_problems(
            ((index,), text) for index, name in enumerate(windows or ()) for text in window_problems(name, info.data)
        )
        return windows

    @field_validator("checks")
    @classmethod
    def _validate_checks(cls, checks: Checks, info: ValidationInfo) -> Checks:
        if metrics_are_known(info.data) and "features" in info.data:
            choices = {"metrics": directed_metrics(info.data), "features": list(info.data["features"])}
            raise_problems(
                ((key, index), f"{name!r} cannot be watched; choose from {', '.join(names) or 'none'}")
                for key, names in choices.items()
                for index, name in enumerate(getattr(checks, key) or ())
                if name not in names
            )
        return checks

    @field_validator("alerts")
    @classmethod
    def _validate_limits(cls, limits: tuple[Limit, ...], info: ValidationInfo) -> tuple[Limit, ...]:
        raise_problems(
            problem for index, limit in enumerate(limits) for problem in limit_problems(index, limit, info.data)
        )
        return limits


def for_version(by_version: Mapping[str, T], version: str) -> T | None:
    """Look a version up in a setting that is given by version.

    The exact spelling comes first, then another spelling (2.0 for 2), and then the entry for DEFAULT_VERSION.
    """
    if version in by_version:
        return by_version[version]
    wanted = canonical_text(version)
    respelled = (entry for name, entry in by_version.items() if canonical_text(name) == wanted)
    return next(respelled, by_version.get(DEFAULT_VERSION))
