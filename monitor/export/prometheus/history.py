"""Presents the history of the models' metrics as the Prometheus series `model_monitor_history`.

No such series is stored or scraped. `choose_series` finds what a selector asks for among one model's names, a
`GridCursor` reads that from the buckets, and `history_series` gives the samples their labels.

Every series has the labels `model`, `version`, `metric` and `stat`. The *optional* labels appear only for a selector
that names them, so that a plain selector gets each figure once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from monitor.engine.engine import Engine
from monitor.export.prometheus.quality import main_metric
from monitor.export.prometheus.selectors import NAME, Selector
from monitor.export.prometheus.series import PREFIX, Labels
from monitor.report.history import GridCursor, Segment
from monitor.report.schema import ModelReport

HISTORY = f"{PREFIX}history"
HISTORY_HELP = "A metric by prediction time, including the labels that came later"
LABELS = (NAME, "basis", "main", "metric", "model", "segment", "stat", "value", "version")
STATS = ("value", "low", "high", "mature")
BASES = ("mature", "provisional", "incomplete")
"""A step that is not mature is `incomplete` if its metric has a nowcast: the labels so far are then no fair sample."""


@dataclass(frozen=True)
class ModelNames:
    """The names that one model's series can have in their labels."""

    model: str
    versions: list[str]
    metrics: list[str]
    segments: list[Segment]
    main_metric: str | None
    nowcasts: set[tuple[str, str]]  # each version and metric that has a nowcast


def read_names(model: str, report: ModelReport | None, engine: Engine) -> ModelNames:
    """Reads a model's names. Only the writer may call this. A model that a reload has removed has none."""
    if model not in engine.models:
        return ModelNames(model, [], [], [], None, set())
    view = engine.models[model].view()
    versions = sorted(view.codebook.versions[code].text for code in view.total().versions.tolist())
    entries = (entry for _, entry in view.codebook.segments.items() if entry.field in view.settings.segments)
    segments = sorted({(entry.field, entry.text) for entry in entries})
    nowcasts = {
        (name, metric)
        for name, version in (report["versions"] if report else {}).items()
        for nowcast in version["nowcast"].values()
        for metric in nowcast["metrics"]
    }
    main = main_metric(report, view.settings) if report else None
    return ModelNames(model, versions, list(view.metrics), segments, main, nowcasts)


class SeriesKey(NamedTuple):
    """One series of a model. An empty `basis` stands for the steps of every basis."""

    segment: Segment | None
    version: str
    metric: str
    stat: str
    basis: str


@dataclass(frozen=True)
class Choice:
    """The series that a selector chooses of one model: one for each combination of these values."""

    names: ModelNames
    segments: list[Segment | None]
    versions: list[str]
    metrics: list[str]
    stats: list[str]
    bases: list[str]
    marks_main: bool  # whether the main metric's series have the label `main`

    def __len__(self) -> int:
        return len(self.segments) * len(self.versions) * len(self.metrics) * len(self.stats) * len(self.bases)

    def __iter__(self) -> Iterator[SeriesKey]:
        return map(SeriesKey._make, product(self.segments, self.versions, self.metrics, self.stats, self.bases))

    def labels(self, key: SeriesKey) -> Labels:
        field, value = key.segment or ("", "")
        main = "true" if self.marks_main and key.metric == self.names.main_metric else ""
        labels = {NAME: HISTORY, "model": self.names.model, "version": key.version, "metric": key.metric}
        labels |= {"stat": key.stat, "segment": field, "value": value, "basis": key.basis, "main": main}
        return {label: text for label, text in sorted(labels.items()) if text}

    def values(self, label: str) -> set[str]:
        """Returns the values that the series have for a label, without listing the series."""
        segments = [segment for segment in self.segments if segment]
        by_label = {
            NAME: [HISTORY],
            "model": [self.names.model],
            "version": self.versions,
            "metric": self.metrics,
            "stat": self.stats,
            "segment": [field for field, _ in segments],
            "value": [value for _, value in segments],
            "basis": self.bases,
            "main": ["true"] if self.marks_main and self.names.main_metric in self.metrics else [],
        }
        return set(by_label.get(label, [])) - {""}


def choose_models(selector: Selector, models: list[str]) -> list[str]:
    """Returns the models of which the selector may choose series. A selector of another series chooses none."""
    absent_labels = selector.labels - set(LABELS)
    if selector.keep(NAME, [HISTORY]) and all(selector.keep(label, [""]) for label in absent_labels):
        return selector.keep("model", models)
    return []


def choose_series(selector: Selector, names: ModelNames) -> Choice:
    named = selector.labels
    candidates = [("", ""), *names.segments] if named & {"segment", "value"} else [("", "")]
    fields = set(selector.keep("segment", {field for field, _ in candidates}))
    values = set(selector.keep("value", {value for _, value in candidates}))
    marks = selector.keep("main", ["true", ""])
    metrics = [metric for metric in names.metrics if ("true" if metric == names.main_metric else "") in marks]
    return Choice(
        names,
        [(field, value) if field else None for field, value in candidates if field in fields and value in values],
        selector.keep("version", names.versions),
        selector.keep("metric", metrics),
        selector.keep("stat", STATS),
        selector.keep("basis", ["", *BASES] if "basis" in named else [""]),
        marks_main="main" in named,
    )


def history_series(choice: Choice, cursor: GridCursor) -> Iterator[tuple[Labels, list[tuple[int, float]]]]:
    """Yields the labels and the samples of each series that has any, once the cursor is done.

    An undefined figure has no sample, and neither has a step without predictions.
    """
    for key in choice:
        young = "incomplete" if (key.version, key.metric) in choice.names.nowcasts else "provisional"
        samples = []
        for time, step, is_mature in cursor.steps_on_grid(key.version, key.segment):
            figure = step.metrics[key.metric]
            stats = {"value": figure["value"], "low": figure["low"], "high": figure["high"], "mature": int(is_mature)}
            if (value := stats[key.stat]) is not None and key.basis in ("", "mature" if is_mature else young):
                samples.append((time, value))
        if samples:
            yield choice.labels(key), samples
