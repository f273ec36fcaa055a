"""Lays out the full report for a terminal, which `replay` and `report` print with `--full`.

The report may have come from a daemon as JSON, so this package reads no settings and no engine. A star marks a
provisional figure, whose labels are still arriving.
"""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from monitor.export.format import displayable_ranking, literal
from monitor.export.sentences import (
    baseline_facts,
    decay_sentence,
    maturity_sentence,
    unjoined_sentence,
    version_wait_sentence,
)
from monitor.export.terminal import experiments, tables
from monitor.export.terminal.context import Context
from monitor.export.terminal.incidents import in_full, reported_incidents
from monitor.export.terminal.overview import events_line, no_predictions_warning, paragraphs
from monitor.report.schema import ModelReport, Report
from monitor.tasks.catalogue import task_class

MAX_SEGMENT_METRICS = 4


def render(report: Report, context: Context, brief: bool = False) -> Group:
    """Renders the incidents, the models, the experiments and the notes.

    `brief` leaves out the classes, dummy predictors, thresholds, calibration, histograms and an experiment's days.
    """
    parts = [part for name in report["models"] for part in _model(name, report, brief)]
    for name, result in report["experiments"].items():
        parts += experiments.experiment(name, result, brief)
    return paragraphs(
        no_predictions_warning(report),
        in_full(reported_incidents(report, is_replay=context.replay is not None), context),
        *([part] for part in parts),
        [events_line(report["events"]), *(literal(note, "yellow") for note in report["notes"])],
    )


def _model(name: str, report: Report, brief: bool) -> Iterator[RenderableType]:
    model = report["models"][name]
    facts = [*filter(None, (maturity_sentence(model), *baseline_facts(model), unjoined_sentence(model)))]
    if not model["versions"]:
        facts.append("No predictions yet.")
    yield Group(literal(f"{name} ({model['task'] or 'no task'})", "bold underline"), *map(literal, facts))
    for version_name in model["versions"]:
        yield from _version(version_name, model, brief, decay_sentence(report, name, version_name))
    if ranking := displayable_ranking(report, name):
        yield tables.ranking(ranking)


def _version(name: str, model: ModelReport, brief: bool, decay: str | None) -> Iterator[RenderableType]:
    """Renders one version. While labels are arriving the total may be skewed, so its mature part is shown first."""
    version, task = model["versions"][name], task_class(model["task"])
    total, mature, overall = version["total"], version["mature"], tables.overall_column(version)
    columns, is_mature_part = [overall], overall.title == "mature"
    # A nowcast takes the place of the skewed total.
    if is_mature_part and not version.get("nowcast"):
        columns.append(tables.Column("total", total, True))
    windows = version["windows"] or version["provisional"]
    columns += [tables.Column(window, summary, not version["windows"]) for window, summary in windows.items()]
    if version.get("nowcast") and not mature:
        yield literal(f"version {name}: {total['predictions']:,} predictions, none of them mature yet.")
    else:
        yield tables.metrics(name, columns)
    if wait := version_wait_sentence(model, name):
        yield literal(wait)
    if biases := list(tables.bias_sentences(model, columns)):
        yield Group(*map(literal, biases))
    yield from tables.nowcasts(version)
    yield from tables.watched(version)
    if decay:
        yield literal(decay)
    yield from tables.drift(version)
    yield from tables.confusion(mature or total)
    # The report of an earlier release's daemon has no custom metrics and no reference groups.
    custom = model.get("custom_metrics", [])
    key_metrics = [metric for metric in total["metrics"] if task.is_key_metric(metric) and metric not in custom]
    for field, segments in version["segments"].items():
        summaries = {value: segment["mature"] or segment["total"] for value, segment in segments.items()}
        title = f"{field}, mature" if is_mature_part else tables.starred(field, overall.is_provisional)
        yield tables.segments(title, summaries, key_metrics[:MAX_SEGMENT_METRICS])
        for first in range(0, len(custom), MAX_SEGMENT_METRICS):
            yield tables.segments(title, summaries, custom[first : first + MAX_SEGMENT_METRICS])
    for field, reference in model.get("reference_groups", {}).items():
        yield tables.fairness(version, field, reference)
    if version["offline"]:
        yield tables.offline(version["offline"])
    if not brief:
        yield from tables.details(mature or total)
