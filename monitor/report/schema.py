"""Declares the keys of the report, which are public.

Times are ISO 8601 text in UTC. A period or a window includes its start and excludes its end. None means undefined,
which is not zero. The key `trivial` holds the scores of dummy predictors, which ignore their input.
"""

from typing import Literal, NotRequired, TypedDict

from monitor.experiments.results import Result


class EventCounts(TypedDict):
    """How many events were read, and what became of them."""

    read: int
    accepted: int
    duplicate: int
    late: int
    rejected: int
    skipped: int
    rejected_by_reason: dict[str, int]


Verdict = Literal["better", "worse", "unclear"]


class DummyScore(TypedDict):
    """The score of the dummy predictor that is hardest to beat on a metric."""

    name: str
    description: str
    value: float
    verdict: Verdict | None  # how the model does against it


class Figure(TypedDict):
    """A metric's value, the ends of its 95% confidence interval, and the number of cases behind it."""

    value: float | None
    low: float | None
    high: float | None
    n: int
    error_bound: NotRequired[float | None]  # the most by which binning can have moved the value
    design_effect: NotRequired[float]  # repeated units have multiplied the variance by this, and widened the interval
    trivial: NotRequired[DummyScore]
    reason: NotRequired[str]  # why the metric cannot be known from the labels that there are
    failed: NotRequired[int]  # the rows that a custom metric left out, since an expression failed on them
    nulls: NotRequired[int]  # those that it left out since an expression was NULL


class Mistake(TypedDict):
    """A cell of the confusion matrix that is off its diagonal."""

    actual: str
    predicted: str
    count: int


class ConfusionMatrix(TypedDict):
    """The counts have a row for each true class, and a column for each predicted class."""

    classes: list[str]
    counts: list[list[int]]


class ClassFigures(TypedDict):
    """How often a class was the label and the prediction, and its metrics against all other classes."""

    actual: int
    predicted: int
    metrics: dict[str, Figure]


class ThresholdRow(TypedDict):
    """What a binary model would score if every score at or above the threshold were positive."""

    threshold: float
    tp: float  # these four count rows, or sum their weights
    fp: float
    fn: float
    tn: float
    accuracy: float | None
    precision: float | None
    recall: float | None
    specificity: float | None
    false_positive_rate: float | None
    f1: float | None
    value: NotRequired[float]  # a best threshold has the F1, F-beta or cost that it reaches


class CalibrationBin(TypedDict):
    """The mean score and the share of positive labels, in a tenth of the range of scores."""

    start: float
    end: float
    mean_score: float
    positive_rate: Figure


class Bin(TypedDict):
    """A bin of a histogram. An edge is None where the bin is open."""

    start: float | None
    end: float | None
    count: float  # of rows, or the sum of their weights


class Details(TypedDict, total=False):
    """The curves and histograms of a summary. A version's summary has them, and a segment's does not."""

    thresholds: list[ThresholdRow]
    best_thresholds: dict[str, ThresholdRow]
    curve: list[ThresholdRow]
    calibration: list[CalibrationBin]
    histograms: dict[str, list[Bin]]


class Summary(Details):
    """The figures of one version, or of one of its segments, over one period. Only a window has a start and an end."""

    predictions: int
    estimated_predictions: NotRequired[int]  # in a slice of sampled rows, how many predictions they stand for
    labelled: int
    unlabellable: NotRequired[int]  # the predictions that fail `labels.possible_where`, if any do
    adjusted: NotRequired[bool]  # True if the metrics are corrected for who gets a label, and otherwise absent
    metrics: dict[str, Figure]
    confusion: NotRequired[ConfusionMatrix]
    most_confused: NotRequired[list[Mistake]]
    by_class: NotRequired[dict[str, ClassFigures]]
    trivial: NotRequired[dict[str, dict[str, float | None]]]
    start: NotRequired[str]
    end: NotRequired[str]


class Gap(Figure):
    """The difference between two figures, with its interval."""

    verdict: Verdict | None


class FoldSpread(TypedDict):
    """How a metric varies over the `n` folds of the reference file in which it is defined."""

    mean: float | None
    sd: float | None
    min: float | None
    max: float | None
    n: int


class OfflineComparison(TypedDict):
    """A version's metrics on its reference file, and the gaps: its live metrics minus the reference's."""

    source: str
    predictions: int
    labelled: int
    rejected: int
    metrics: dict[str, Figure]
    folds: dict[str, FoldSpread] | None
    basis: str
    live: dict[str, Figure]
    gap: dict[str, Gap]
    window_gaps: dict[str, dict[str, Gap]]


class RankedVersion(Figure):
    version: str
    rank: int
    gap: Gap | None  # this version minus the first


class VersionRanking(TypedDict):
    """The versions in order of the main metric, best first."""

    metric: str
    basis: str
    versions: list[RankedVersion]


class Periods(TypedDict):
    """The summaries of a version or a segment: over all time, and by mature and by provisional window."""

    total: Summary
    windows: dict[str, Summary]
    provisional: dict[str, Summary]
    since: NotRequired[str]  # predictions before this time may be pooled in `__other__`


class DriftBin(TypedDict):
    """A bin's share of the values in the window, and in the baseline."""

    bin: int
    name: str
    share: float
    baseline: float


class DriftReport(TypedDict):
    """How far the distribution of a feature, the predictions or the labels is from its baseline."""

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
    component: NotRequired[str]  # the component of an embedding that the distances and the bins are of


class WatchedMetric(TypedDict):
    """What the drop check expects of a metric, and the smallest drop that would raise an alert."""

    baseline: float | None
    tolerance: float | None
    detectable_drop: float | None


class EstimatedWindow(TypedDict):
    """The metrics that a provisional window is expected to have, estimated without its labels."""

    start: str
    end: str
    predictions: int
    metrics: dict[str, Figure]


class NowcastFigure(TypedDict):
    """What a metric will be once its labels have come. The value is None where only a range can be given."""

    value: float | None
    low: float
    high: float


class NowcastWindow(TypedDict):
    """The projected metrics of a window that ends now."""

    start: str
    end: str
    metrics: dict[str, NowcastFigure]


class VersionChecks(TypedDict):
    """What the automatic checks see of one version."""

    watched: dict[str, dict[str, WatchedMetric]]  # by window and metric
    seconds_left: NotRequired[float]  # until it has mature predictions to check; absent from then on
    held: bool  # its metric alerts are inhibited, since its mature windows lack labels
    estimated: dict[str, EstimatedWindow]
    drift: dict[str, DriftReport]
    prediction_drift: DriftReport | None
    label_drift: DriftReport | None


class BaselineReport(TypedDict):
    """Where a baseline comes from, and how much of it is learned."""

    state: Literal["learning", "growing", "complete"]
    source: Literal["first days", "reference", "reset"]
    progress: float
    start: str | None
    end: str | None
    predictions: int
    seconds_left: NotRequired[float]  # until a window can first be judged against it; absent from then on


class SegmentReport(Periods):
    mature: Summary | None


class Ratio(TypedDict):
    """A group's rate divided by that of the reference group, with the ends of its 95% interval."""

    ratio: float | None
    low: float | None
    high: float | None


class VersionReport(Periods, VersionChecks):
    segments: dict[str, dict[str, SegmentReport]]  # by field and value
    mature: Summary | None
    offline: OfflineComparison | None
    nowcast: dict[str, NowcastWindow]  # by window; empty unless a binary model's labels are slow
    fairness: dict[str, dict[str, dict[str, Ratio]]]  # by field, group and rate


class HalvesReport(TypedDict):
    """What has become of a KServe model's requests and responses. Each counts as one, however many rows it has."""

    paired: int  # calls
    waiting_requests: int
    waiting_responses: int
    lone_requests: int  # expired without a response
    lone_responses: int  # counted without features
    late_requests: int  # came after their response was counted without them
    cut_short: int  # of the lone halves, those that left early because too many were waiting


class ModelReport(TypedDict):
    task: str | None
    tags: dict[str, str]
    clock: str | None  # the event time up to which the input has been read; None without timestamps
    mature_until: str | None
    mature_after_seconds: float | None
    waiting_outcomes: int
    unmatched_outcomes: int
    halves: NotRequired[HalvesReport]  # only with `format: kserve`
    stored_ids: int
    stored_rows: int
    irregular: dict[str, int]  # how many events had each data warning
    failing_checks: list[str]
    baseline: dict[str, BaselineReport]  # under "inputs", and under "outcomes" if the model has any
    versions: dict[str, VersionReport]
    version_ranking: VersionRanking | None
    reference_groups: dict[str, str]  # by the field of `fairness`
    custom_metrics: list[str]  # the names under `metrics`


class AlertValues(TypedDict):
    """The values of an alert's metric, or of a share such as a missing rate."""

    usual: float
    fired: float | None  # None if the alert fired on the share of other values than it now describes
    now: float  # of an alert that has ended, the last value while it fired
    worst: float


class SliceReport(TypedDict):
    """The rows that hold much of the loss that a drop has added."""

    where: dict[str, str]  # one or two fields. `FIELD=VALUE` is a filter of `/v1/rows` and `/v1/slice`
    value: float  # the alert's metric on these rows, since the onset
    usual: float
    share: float  # of the added loss
    traffic: float | None  # the share of the predictions since the onset
    usual_traffic: float | None


class AlertReport(TypedDict):
    id: str
    incident: str  # the id of the first alert of its incident
    name: str
    model: str | None  # None for an alert about the daemon itself
    version: str | None
    metric: str | None
    feature: str | None
    segment: dict[str, str] | None
    window: str | None
    experiment: str | None
    tags: dict[str, str]  # those of its model
    file: str | None  # the included file that a ConfigFileError is about
    started: str
    ended: str | None
    ending: str | None
    severity: str
    summary: str
    suspects: list[dict[str, str]]
    onset: str | None  # the event time at which the change began
    values: AlertValues | None
    slices: list[SliceReport]  # the worst first. This and `examples` are empty for a reader who may not read events
    examples: list[str]  # the ids of some predictions that went wrong
    silenced: bool


class NotificationReport(TypedDict):
    """A notification that a receiver with no `match` was sent or, in a replay, would have been sent."""

    time: str
    incident: str
    model: str | None  # None for an incident of the daemon itself
    status: Literal["firing", "worse", "resolved"]
    reason: Literal["critical", "doubled", "cause"] | None  # why the status is "worse"
    severity: str  # that of the first of its alerts
    alerts: list[str]  # their ids, the most important first


class Report(TypedDict):
    events: EventCounts
    models: dict[str, ModelReport]
    experiments: dict[str, Result]
    alerts: list[AlertReport]
    notifications: list[NotificationReport]
    notes: list[str]


class Point(Figure):
    """One step in the answer of `GET /v1/history`."""

    start: str
    end: str
    mature: bool
    predictions: int
    labelled: int
