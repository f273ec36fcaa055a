"""`check`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from monitor.cli.options import Config, Outcomes
from monitor.cli.printing import say
from monitor.cli.replay import watched_replay
from monitor.config.experiment import ExperimentSettings
from monitor.config.load import load
from monitor.config.model import ModelSettings
from monitor.config.settings import Settings
from monitor.events.batch import MISSING, OTHER, HoldOut
from monitor.outputs.budget import expected_series
from monitor.report.schema import Report
from monitor.sources.reference import read_references
from monitor.times import DAY, format_duration


def check(
    config: Config,
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="Sample predictions.")] = None,
    outcomes: Outcomes = None,
) -> None:
    """Validate a configuration. Given samples, show how they decode and how many join."""
    settings = load(config)
    lines = [f"{config} is valid.", *_described(settings)]
    if file or outcomes:
        lines += ["", *_tried(watched_replay(_assuming_nothing(settings), [file] if file else [], outcomes or []))]
    say(*lines)


def _described(settings: Settings) -> Iterator[str]:
    references = read_references(settings.models)
    if kafka := settings.kafka:
        topics = f"predictions from {', '.join(kafka.predictions)}; outcomes from {', '.join(kafka.outcomes)}"
        yield f"Kafka at {','.join(kafka.servers)}: {topics}."
    yield f"Listens on {settings.listen}, and keeps its state in {settings.state}."
    yield f"Notifies {', '.join(settings.receivers) or 'nobody: alerts show in /metrics and the report'}."
    for name, model in settings.models.items():
        yield f"{name}: {_model(model)}."
        yield f"  {_series(model)}."
        for version, held in references[name].items():
            yield f"  Reference for version {version}: {_reference(held)}."
    for name, experiment in settings.experiments.items():
        yield f"Experiment {name}: {_experiment(experiment)}."
        if experiment.min_duration % (7 * DAY):
            yield "  Its `min_duration` is not whole weeks, so some weekdays will weigh more than others."


def _experiment(experiment: ExperimentSettings) -> str:
    first, *guardrails = experiment.metrics
    arms = ", ".join(experiment.named_arms[1:]) or "every other arm"
    return (
        f"{arms} against {experiment.control} on {experiment.model}{', paired by id' * experiment.paired}; "
        f"{first} decides; guardrails: {', '.join(guardrails) or 'none'}; "
        f"{'a' if experiment.split and not experiment.paired else 'no'} sample-ratio check"
    )


def _reference(held: HoldOut) -> str:
    rows = sum(len(events.predictions or ()) for events in held.events)
    labelled = sum(len(events.facts["place"].unique()) for events in held.events if events.facts)
    text = f"{rows:,} rows of {held.path}, {labelled:,} with an outcome"
    for first in held.rejects[:1]:
        text += f"; the file has {len(held.rejects):,} bad rows, such as {first.origin}: {first.detail}"
    return text


def _model(model: ModelSettings) -> str:
    timing = model.timing
    return (
        f"{model.task or 'no task'}; buckets of {format_duration(timing.bucket)}; "
        f"windows of {', '.join(timing.windows)}; "
        f"labels count for {format_duration(model.labels.wait)}; "
        f"baseline: {'the reference' if model.reference else f'the first {format_duration(timing.baseline)}'}; "
        f"watches {', '.join(model.watched) or 'no metric'}; fixed limits: {len(model.alerts)}"
    )


def _series(model: ModelSettings) -> str:
    own, per_value = expected_series(model)
    text = f"Prometheus series for each version: up to {own:,}"
    most = own + per_value * sum(segment.max + len((MISSING, OTHER)) for segment in model.segments.values())
    if model.segments:
        text += f", and {per_value:,} for each segment value, so {most:,} at the segments' `max`"
    return f"{text}. `max_series` is {model.max_series:,}" + ", and past it detail is dropped" * (
        most > model.max_series
    )


def _assuming_nothing(settings: Settings) -> Settings:
    """So that a prediction has a label only if an outcome joined it."""
    models = {
        name: model.model_copy(
            update={"labels": model.labels.model_copy(update={"absent": "unknown"}), "reference": {}}
        )
        for name, model in settings.models.items()
    }
    return settings.model_copy(update={"models": models})


def _tried(report: Report) -> Iterator[str]:
    yield "Samples: " + ", ".join(f"{n:,} {status}" for status, n in report["events"].items() if isinstance(n, int))
    for name, model in report["models"].items():
        for version, found in model["versions"].items():
            total = found["total"]
            yield f"{name} {version}: {total['predictions']:,} predictions, {total['labelled']:,} with an outcome."
            for field, values in found["segments"].items():
                yield f"  {field}: {', '.join(list(values)[:8])}{', ...' * (len(values) > 8)}"
        if alone := model["waiting_outcomes"] + model["unmatched_outcomes"]:
            yield f"{name}: {alone:,} outcomes met no prediction. If that is most of them, compare the two ids."
    yield from report["notes"]
