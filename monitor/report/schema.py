"""The report's keys. Times are ISO 8601 in UTC, and None is undefined."""

from typing import Literal, NotRequired, TypedDict

from monitor.experiments.results import Result


class EventCounts(TypedDict):
    read: int
    accepted: int
    duplicate: int
    late: int
    rejected: int
    skipped: int
    rejected_by_reason: dict[str, int]


Verdict = Literal["better", "worse", "unclear"]


class Trivial(TypedDict):
    name: str
    description: str
    value: float
    verdict: Verdict | None  # of the model against it


class Figure(TypedDict):
    value: float | None
    low: float | None
    high: float | None
    n: int
    error_bound: NotRequired[float | None]
    trivial: NotRequired[Trivial]


class Mistake(TypedDict):
    actual: str
    predicted: str
    count: int


class Matrix(TypedDict):
    classes: list[str]
    counts: list[list[int]]


class ClassFigures(TypedDict):
    actual: int
    predicted: int
    metrics: dict[str, Figure]


class ThresholdRow(TypedDict):
    threshold: float
    tp: int
    fp: int
    fn: int
    tn: int
    accuracy: float | None
    precision: float | None
    recall: float | None
    specificity: float | None
    false_positive_rate: float | None
    f1: float | None
    value: NotRequired[float]  # of what a best threshold is best at


class CalibrationBin(TypedDict):
    start: float
    end: float
    mean_score: float
    positive_rate: Figure


class Bin(TypedDict):
    start: float | None
    end: float | None
    count: int


class Details(TypedDict, total=False):
    thresholds: list[ThresholdRow]
    best_thresholds: dict[str, ThresholdRow]
    curve: list[ThresholdRow]
    calibration: list[CalibrationBin]
    histograms: dict[str, list[Bin]]


class Summary(Details):
    predictions: int
    labelled: int
    metrics: dict[str, Figure]
    confusion: NotRequired[Matrix]
    most_confused: NotRequired[list[Mistake]]
    by_class: NotRequired[dict[str, ClassFigures]]
    trivial: NotRequired[dict[str, dict[str, float | None]]]
    start: NotRequired[str]
    end: NotRequired[str]


class Gap(Figure):
    verdict: Verdict | None


class Spread(TypedDict):
    mean: float | None
    sd: float | None
    min: float | None
    max: float | None
    n: int


class Offline(TypedDict):
    source: str
    predictions: int
    labelled: int
    rejected: int
    metrics: dict[str, Figure]
    folds: dict[str, Spread] | None
    basis: str
    live: dict[str, Figure]
    gap: dict[str, Gap]
    window_gaps: dict[str, dict[str, Gap]]


class Ranked(Figure):
    version: str
    rank: int
    gap: Gap | None  # to the first


class VersionRanking(TypedDict):
    metric: str
    basis: str
    versions: list[Ranked]


class Periods(TypedDict):
    total: Summary
    windows: dict[str, Summary]
    provisional: dict[str, Summary]
    since: NotRequired[str]  # its earlier predictions may be pooled in `__other__`


class DriftBin(TypedDict):
    bin: int
    name: str
    share: float
    baseline: float


class Drifted(TypedDict):
    drifted: bool
    distance: float | None
    limit: float | None
    psi: float | None
    jensen_shannon: float | None
    ks: float | None
    wasserstein: float | None
    missing_rate: float | None
    baseline_missing_rate: float | None
    unseen_rate: float | None
    window: str | None
    n: int
    bins: list[DriftBin]


class Watched(TypedDict):
    baseline: float | None
    tolerance: float | None
    detectable_drop: float | None


class Estimated(TypedDict):
    start: str
    end: str
    predictions: int
    metrics: dict[str, Figure]


class Checked(TypedDict):
    watched: dict[str, dict[str, Watched]]  # by window and metric
    held: bool
    estimated: dict[str, Estimated]
    drift: dict[str, Drifted]
    prediction_drift: Drifted | None
    label_drift: Drifted | None


class BaselineReport(TypedDict):
    state: Literal["learning", "growing", "complete"]
    source: Literal["first days", "reference", "reset"]
    progress: float
    start: str | None
    end: str | None
    predictions: int


class SegmentReport(Periods):
    mature: Summary | None


class VersionReport(Periods, Checked):
    segments: dict[str, dict[str, SegmentReport]]
    mature: Summary | None
    offline: Offline | None


class ModelReport(TypedDict):
    task: str | None
    clock: str | None
    mature_until: str | None
    mature_after_seconds: float | None
    waiting_outcomes: int
    unmatched_outcomes: int
    stored_ids: int
    irregular: dict[str, int]
    failing_checks: list[str]
    baseline: dict[str, BaselineReport]  # of the inputs, and of the outcomes if the model has any
    versions: dict[str, VersionReport]
    version_ranking: VersionRanking | None


class AlertReport(TypedDict):
    id: str
    name: str
    model: str | None  # None for an alert about the daemon itself
    version: str | None
    metric: str | None
    feature: str | None
    segment: dict[str, str] | None
    window: str | None
    experiment: str | None
    started: str
    ended: str | None
    ending: str | None
    severity: str
    summary: str
    suspects: list[dict[str, str]]
    silenced: bool


class Report(TypedDict):
    events: EventCounts
    models: dict[str, ModelReport]
    experiments: dict[str, Result]
    alerts: list[AlertReport]
    notes: list[str]


class Point(Figure):
    start: str
    end: str
    mature: bool
    predictions: int
    labelled: int
