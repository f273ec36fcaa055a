"""Implements `check`, which validates a configuration and tries it on samples with `monitor.onboarding`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from monitor.api.access import warn_if_open
from monitor.cli.options import LOCATIONS, Config, Outcomes
from monitor.cli.printing import say, show, warn
from monitor.cli.replay import replay_with_progress
from monitor.config.kafka_rules import require_connectable
from monitor.config.load import load
from monitor.config.model import ModelSettings
from monitor.config.secrets import KNOWN_SECRETS
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.core.times import DAY, MINUTE, about, now
from monitor.export.format import literal, table
from monitor.ingest.batch import KINDS
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.listing import Listing, list_files
from monitor.ingest.kafka.connection import client_class
from monitor.onboarding import samples
from monitor.onboarding.description import describe_disk_use, describe_settings
from monitor.onboarding.diagnosis import Diagnosis, describe_halves
from monitor.onboarding.join_mistakes import MIN_JOIN_SHARE
from monitor.onboarding.meeting import read_meeting_samples
from monitor.onboarding.mistakes import find_lookalikes, find_mistakes
from monitor.report.schema import Report
from monitor.report.selection import BY_CLASS_NOTE
from monitor.store.postgres import require_driver
from monitor.windows.health import offset_notes

MAX_LISTED_VALUES = 8
_WINDOW_DEPENDENT_ALERTS = ("MetricDrop", "FeatureDrift", "PredictionDrift", "LabelDrift")
"""The quick replay does not use the model's own windows, so its report must not say whether these alerts can fire."""


def check(
    config: Config,
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help=f"Sample predictions: {LOCATIONS}.")] = None,
    outcomes: Outcomes = None,
    topics: Annotated[
        bool, typer.Option("--topics", help="Use the first messages of the Kafka topics as samples.")
    ] = False,
) -> None:
    """Validate a configuration. With sample events, also show how they are read and how many outcomes join."""
    settings = load(config)
    if topics and (file or outcomes):
        raise UserError("Give either sample files or --topics.")
    if not isinstance(settings.state, Path):
        require_driver()
    if settings.kafka:
        require_connectable(settings.kafka)
        client_class(settings.kafka)
    say(f"{config} is valid.", *map(KNOWN_SECRETS.hide, describe_settings(settings)))
    warn_if_open(settings)
    if topics:
        sources, missing = samples.read_topics(settings)
        say(*(f"Kafka has no topic {topic}." for topic in missing), style="yellow")
        diagnosis = Diagnosis(settings.models, sources)
        _show_fields(diagnosis, settings)
        say("", *diagnosis.counts())
        _show_mistakes(diagnosis, settings)
        _require_events(diagnosis)
    elif file or outcomes:
        _try_files(settings, list_files([file] if file else [], outcomes or []))


def _try_files(settings: Settings, listing: Listing) -> None:
    """Shows the fields from the first rows of the files, and the join from a replay of all rows."""
    warn(*listing.notes)
    diagnosis = Diagnosis(
        settings.models, read_meeting_samples(listing.files, Headers.for_models(settings.models.values())).sources
    )
    _show_fields(diagnosis, settings)
    report = None
    try:
        report = replay_with_progress(_join_only_settings(settings), listing)
        say("", *_describe_replay(report, settings))
    finally:
        _show_mistakes(diagnosis, settings, report)
    _require_events(diagnosis)


def _require_events(diagnosis: Diagnosis) -> None:
    for (name, kind), sample in diagnosis.samples.items():
        if sample.is_all_rejected:
            raise UserError(f"{name}: every sample {kind} was rejected. For example: {sample.rejects[0].detail}")


def _show_fields(diagnosis: Diagnosis, settings: Settings) -> None:
    for name, kind in ((name, kind) for name in settings.models for kind in KINDS):
        if count := len(diagnosis.samples[name, kind].columns):
            show("", literal(f"{name}: {count:,} sample {kind}s", "bold"))
            show(table("field", ["path", "present", "example"], diagnosis.field_rows(name, kind)))


def _show_mistakes(diagnosis: Diagnosis, settings: Settings, report: Report | None = None) -> None:
    lines, report_notes = [], "\n".join(report["notes"]) if report else ""
    for name, model in settings.models.items():
        predictions, outcomes = (diagnosis.samples[name, kind] for kind in KINDS)
        say(f"{name}: {describe_disk_use(model, diagnosis.times(name))}")
        # In a join by unit, one outcome labels many predictions. A sample that is the whole file judges better.
        is_whole = model.labels.join_on == "unit" and len(predictions.columns) < samples.SAMPLE_SIZE
        joins_well = not is_whole and _joins_well(report, name)
        lines += [f"{name}: {line}" for line in find_mistakes(model, predictions, outcomes, now(), joins_well)]
        lines += [f"{name}: {line}" for line in find_lookalikes(model, predictions) if line not in report_notes]
        lines += [f"{name}: {line}" for line in _clock_offset_notes(diagnosis, name, model)]
    if lines:
        say("", *lines, style="yellow")


def _clock_offset_notes(diagnosis: Diagnosis, name: str, model: ModelSettings) -> Iterator[str]:
    """Yields notes if a producer's clock seems to be wrong.

    A Kafka event's `ts` is compared with its record's timestamp. A file event's `ts` can only be compared with the
    present.
    """
    tables = [
        events.predictions for model_name, events in diagnosis.batch.events if model_name == name and events.predictions
    ]
    if not tables:
        return
    ts, arrival = (np.concatenate([rows[column].to_numpy() for rows in tables]) for column in ("ts", "arrival"))
    yield from offset_notes(ts - arrival, model.timing)
    if (ts == arrival).all() and MINUTE < (ahead := int(ts.max()) - now()) < DAY:
        yield (
            f"The latest prediction's `ts` is {about(ahead)} ahead of this machine's clock. "
            "Look at the producer's clock and at `time.zone`."
        )


def _joins_well(report: Report | None, name: str) -> bool:
    """Whether the replay of the whole files joined most outcomes.

    The samples alone cannot show this, because the first rows of two matching files may be from different times.
    """
    if not report:
        return False
    model = report["models"][name]
    joined = sum(version["total"]["labelled"] for version in model["versions"].values())
    return joined >= MIN_JOIN_SHARE * (joined + model["waiting_outcomes"] + model["unmatched_outcomes"]) > 0


def _join_only_settings(settings: Settings) -> Settings:
    """Returns settings for a quick replay: few checks, and no label unless an outcome joined the prediction."""
    coarse: dict[str, object] = {"bucket": DAY, "check_every": None, "windows": ("30d",), "alerts": (), "reference": {}}
    models = {}
    for name, model in settings.models.items():
        labels = model.labels.model_copy(update={"absent": "unknown"})
        checks = model.checks.model_copy(update={"disable": (*model.checks.disable, *_WINDOW_DEPENDENT_ALERTS)})
        models[name] = model.model_copy(update=coarse | {"labels": labels, "checks": checks})
    return settings.model_copy(update={"models": models})


def _describe_replay(report: Report, settings: Settings) -> Iterator[str]:
    yield "Samples: " + ", ".join(f"{n:,} {status}" for status, n in report["events"].items() if isinstance(n, int))
    for name, model in report["models"].items():
        if halves := model.get("halves"):
            yield describe_halves(name, halves["paired"], halves["lone_responses"], halves["lone_requests"])
        for version, figures in model["versions"].items():
            total = figures["total"]
            yield f"{name} {version}: {total['predictions']:,} predictions, {total['labelled']:,} with an outcome."
            for field, values in figures["segments"].items():
                listed = [*values][:MAX_LISTED_VALUES]
                if len(values) > MAX_LISTED_VALUES:
                    listed.append("...")
                yield f"  {field}: {', '.join(listed)}"
        if unjoined := model["waiting_outcomes"] + model["unmatched_outcomes"]:
            yield f"{name}: {unjoined:,} outcomes match no prediction."
    # The quick replay imputes no negatives, so to it a model with `absent: negative` seems to lack their labels.
    imputing = (name for name, model in settings.models.items() if model.labels.absent == "negative")
    untrue = {f"{name}: {BY_CLASS_NOTE}" for name in imputing}
    yield from (note for note in report["notes"] if note not in untrue)
