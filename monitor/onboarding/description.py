"""What a configuration comes to, in sentences."""

from collections.abc import Iterator

import numpy as np
from rich.filesize import decimal

from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.config.settings import Settings
from monitor.core.arrays import Ints
from monitor.core.times import DAY, about, format_duration
from monitor.export.prometheus.budget import expected_series
from monitor.ingest.batch import MISSING, OTHER, HoldOut
from monitor.ingest.files.reference import read_references
from monitor.join.records import OUTCOME_FIELD, prediction_size
from monitor.store.database import name_of

COPIES = 2
"""Of a record: one in the journal, and one in the index."""


def described(settings: Settings) -> Iterator[str]:
    references = read_references(settings.models)
    if kafka := settings.kafka:
        topics = ", ".join(f"{topic} ({kind}s)" if kind else topic for topic, kind in settings.topics.items())
        yield f"Kafka at {','.join(kafka.servers)}: reads {topics}."
    yield f"Listens on {settings.listen}, and keeps its state in {name_of(settings.state)}."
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


def disk_use(model: ModelSettings, times: Ints) -> str:
    """From the times of some predictions, if each gets its outcomes."""
    each = COPIES * (prediction_size(model) + OUTCOME_FIELD.itemsize * (bool(model.task) + len(model.values)))
    span, kept = int(np.ptp(times)) if len(times) else 0, model.labels.wait + model.labels.grace
    if span:
        rate = (len(times) - 1) / span
        return (
            f"At the sample's {rate * DAY:,.0f} predictions a day, {rate * kept:,.0f} ids are remembered "
            f"for {about(kept)}. They take up to {decimal(round(rate * kept * each))} of disk, besides the buckets."
        )
    return f"A million remembered ids take up to {decimal(10**6 * each)} of disk, besides the buckets."
