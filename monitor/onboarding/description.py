"""Summarises a configuration in sentences for `check`, with the series and the disk space that it will need."""

from collections.abc import Iterator

import numpy as np
from rich.filesize import decimal

from monitor.config.experiment import ExperimentSettings
from monitor.config.match import fits_model
from monitor.config.model import ModelSettings
from monitor.config.settings import Settings
from monitor.config.spelling import MISSING, OTHER
from monitor.core.arrays import Ints
from monitor.core.times import DAY, about, format_duration
from monitor.export.prometheus.sizing import expected_series
from monitor.ingest.batch import HoldOut
from monitor.ingest.files.reference import read_references
from monitor.join.records import OUTCOME_FIELD, prediction_size
from monitor.rows.schema import row_size
from monitor.store.database import display_name

COPIES_PER_RECORD = 2
"""The join stores each record twice: in its journal and in its index."""


def describe_settings(settings: Settings) -> Iterator[str]:
    """Yields the lines of the summary. It reads the reference files, and raises UserError for a bad one."""
    references = read_references(settings.models)
    if kafka := settings.kafka:
        topics = ", ".join(f"{topic} ({kind}s)" if kind else topic for topic, kind in settings.topics.items())
        yield f"Kafka at {','.join(kafka.servers)}: reads {topics}."
        if kafka.oauth:
            yield f"  Logs in with OAuth, as {kafka.oauth.client_id}. To test the login, run `check --topics`."
        if kafka.msk_iam:
            yield f"  Logs in with IAM, in {kafka.msk_iam.region}. To test the login, run `check --topics`."
    yield f"Listens on {settings.listen}, and keeps its state in {display_name(settings.state)}."
    yield f"Notifies {', '.join(settings.receivers) or 'nobody: alerts show in /metrics and the report'}."
    yield from _routing(settings)
    for name, model in settings.models.items():
        yield f"{name}: {_periods(model)}."
        yield f"  {_outcomes(model)}. {_alerts(model)}."
        if model.tags:
            yield f"  Tags: {', '.join(f'{tag}={value}' for tag, value in model.tags.items())}."
        yield f"  {_series(model)}."
        yield f"  {_rows(settings.daemon_models[name], is_set='rows' in model.model_fields_set)}."
        for version, hold_out in references[name].items():
            yield f"  Reference for version {version}: {_reference(hold_out)}."
    for name, experiment in settings.experiments.items():
        yield f"Experiment {name}: {_experiment(experiment)}."
        if experiment.min_duration % (7 * DAY):
            yield "  Its `min_duration` is not whole weeks, so some weekdays will weigh more than others."


def _experiment(experiment: ExperimentSettings) -> str:
    first, *guardrails = experiment.metrics
    arms = ", ".join(experiment.named_arms[1:]) or "every other arm"
    pairing = ", paired by id" if experiment.paired else ""
    adjusted = "".join(f"{name} is adjusted for {field}; " for name, field in experiment.covariates.items())
    return (
        f"{arms} against {experiment.control} on {experiment.model}{pairing}; "
        f"{first} decides the winner; guardrails: {', '.join(guardrails) or 'none'}; {adjusted}"
        f"{'a' if experiment.split and not experiment.paired else 'no'} sample-ratio check"
    )


def _reference(hold_out: HoldOut) -> str:
    rows = sum(len(events.predictions or ()) for events in hold_out.events)
    labelled = sum(
        len(events.outcome_fields["position"].unique()) for events in hold_out.events if events.outcome_fields
    )
    text = f"{rows:,} rows of {hold_out.path}, {labelled:,} with an outcome"
    if hold_out.rejects:
        first = hold_out.rejects[0]
        text += f"; the file has {len(hold_out.rejects):,} bad rows, such as {first.origin}: {first.detail}"
    return text


def _periods(model: ModelSettings) -> str:
    timing = model.timing
    baseline = "the reference" if model.reference else f"the first {format_duration(timing.baseline)} of traffic"
    return (
        f"{model.task or 'no task'}; buckets of {format_duration(timing.bucket)}; "
        f"windows of {', '.join(timing.windows)}; baseline: {baseline}"
    )


def _outcomes(model: ModelSettings) -> str:
    text = f"An outcome counts for up to {format_duration(model.labels.wait)} after its prediction"
    if model.labels.join_on == "unit":
        text += (
            f", and applies to {'all' if model.labels.applies_to == 'all' else 'the latest'} of its unit's predictions"
        )
    return text


def _alerts(model: ModelSettings) -> str:
    return f"Watched for drops: {', '.join(model.watched) or 'no metric'}. Fixed limits: {len(model.alerts)}"


def _series(model: ModelSettings) -> str:
    per_version, per_value = expected_series(model)
    text = f"Prometheus series for each version: up to {per_version:,}"
    maximum = per_version + per_value * sum(segment.max + len((MISSING, OTHER)) for segment in model.segments.values())
    if model.segments:
        text += f", and {per_value:,} for each segment value, so {maximum:,} at the segments' `max`"
    text += f". `max_series` is {model.max_series:,}"
    condition = "" if per_version > model.max_series else "with that many segment values "
    return f"{text}, so {condition}some detailed series would be dropped" if maximum > model.max_series else text


def _rows(model: ModelSettings, is_set: bool) -> str:
    if not model.rows.per_day:
        cause = "" if is_set else ", since the daemon listens beyond loopback with no `token`"
        return f"Keeps no rows{cause}"
    days = -(-model.keep_rows_for // DAY) + 1
    size = decimal(model.rows.per_day * days * row_size(model))
    return (
        f"Keeps up to {model.rows.per_day:,} rows a day, with their ids and fields, for "
        f"{format_duration(model.keep_rows_for)}: at most about {size} of disk"
    )


def describe_disk_use(model: ModelSettings, times: Ints) -> str:
    """Estimates the join's disk space from the sample predictions' timestamps, assuming that all get outcomes."""
    outcome_fields = len(model.values)
    if model.task:
        outcome_fields += 1  # the label
    id_bytes = COPIES_PER_RECORD * (prediction_size(model) + OUTCOME_FIELD.itemsize * outcome_fields)
    span, lifetime = int(np.ptp(times)) if len(times) else 0, model.labels.wait + model.labels.grace
    if span:
        rate = (len(times) - 1) / span
        ids = rate * lifetime
        return (
            f"At the sample's {rate * DAY:,.0f} predictions a day, {ids:,.0f} ids are remembered "
            f"for {about(lifetime)} to join their outcomes. They take up to {decimal(round(ids * id_bytes))} of disk, "
            "besides the stored metrics."
        )
    return f"A million remembered ids take up to {decimal(10**6 * id_bytes)} of disk, besides the stored metrics."


def _routing(settings: Settings) -> Iterator[str]:
    """Names the receivers whose `match` fits no model, and the models that no receiver's `match` fits."""
    unrouted = dict.fromkeys(settings.models if settings.notify else ())
    for receiver_name, receiver in settings.receivers.items():
        fitting = [name for name, model in settings.models.items() if fits_model(receiver.match, name, model.tags)]
        if not fitting:
            yield f"The `match` of {receiver_name} fits no model."
        for name in fitting:
            unrouted.pop(name, None)
    if unrouted:
        yield f"No receiver gets the alerts of {', '.join(unrouted)}."
