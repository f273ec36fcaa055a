"""Replays files through the engine, and returns the report.

A replay first decodes every file into one *spool* per model, which sorts the events on disk. It then feeds each model
its events in order of time. Afterwards it names the *unjudged* models, for which no alert could have fired, so that
`--fail-on-alert` does not pass them silently.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from monitor.alerting.alert import NO_MODEL
from monitor.checks.arrivals import RejectCounts
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.core.times import MIN_TIME
from monitor.engine.counts import rejects_by_model
from monitor.engine.engine import Engine
from monitor.engine.replay_end import end_at, keep_all_buckets
from monitor.ingest.batch import Batch, Events, Reject
from monitor.ingest.files.listing import Listing, describe_unreadable, list_files
from monitor.ingest.files.reader import Files
from monitor.ingest.files.reference import read_references
from monitor.report.build import build_report
from monitor.report.incidents import IncidentSummary, summarize_incidents
from monitor.report.schema import Report
from monitor.runtime.replay.exports import FileDecoder
from monitor.runtime.replay.periods import fit_periods
from monitor.runtime.replay.spool import Spool
from monitor.runtime.replay.unjudged import unjudged_models
from monitor.store.database import Database


@dataclass(frozen=True)
class ReplayCallbacks:
    """The callbacks through which a caller follows a replay."""

    progress: Callable[[str, float], None] = lambda stage, share: None
    """Is called with the name of the current stage, and the share of that stage that is done."""
    rejected: Callable[[Reject], None] = lambda reject: None
    unjudged: Callable[[str], None] = lambda reason: None
    """Is called for each model that could not have raised an alert, with the cause and the remedy. It is also
    called if some files could not be read."""
    finished: Callable[[Engine, Report], None] | None = None
    """Is called at the end, while the engine can still be read. If this is set, `retention` deletes no bucket."""
    incidents: Callable[[IncidentSummary], None] = lambda summary: None
    """Is called once, at the end."""
    unreadable: Callable[[str], None] = lambda problem: None
    """Is called with sentences about the files of a folder that could not be read."""


def replay(
    models: Mapping[str, ModelSettings],
    predictions: Sequence[str | Path],
    outcomes: Sequence[str | Path] = (),
    callbacks: ReplayCallbacks | None = None,
    experiments: Mapping[str, ExperimentSettings] | None = None,
) -> Report:
    """Replays the files, folders, patterns or `s3://` URLs of predictions and of outcomes."""
    return replay_listing(models, list_files(predictions, outcomes), callbacks, experiments)


def replay_listing(
    models: Mapping[str, ModelSettings],
    listing: Listing,
    callbacks: ReplayCallbacks | None = None,
    experiments: Mapping[str, ExperimentSettings] | None = None,
) -> Report:
    """Replays files that are already listed. The state lives in a temporary folder, which is then deleted."""
    callbacks = callbacks or ReplayCallbacks()
    decoder = FileDecoder(listing.files, models)
    files, models = decoder.files, decoder.models
    references = read_references(models)
    with ExitStack() as opened:
        folder = Path(opened.enter_context(tempfile.TemporaryDirectory(prefix="model-monitor-")))
        spools = {name: opened.enter_context(closing(Spool(folder / f"spool-{at}"))) for at, name in enumerate(models)}
        database = opened.enter_context(Database(folder, durable=False, throwaway=True))
        rejects = _decode(files, decoder, spools, database, callbacks)

        fitted = {name: fit_periods(models[name], spool) for name, spool in spools.items()}
        notes = [f"{name}: {note}" for name, (_, note) in fitted.items() if note]
        if unreadable := [*listing.unreadable, *files.unreadable.values()]:
            *problems, count = describe_unreadable(unreadable)
            for problem in problems:
                callbacks.unreadable(problem)
            callbacks.unjudged(count)
            notes.insert(0, count)
        settings = {name: model for name, (model, _) in fitted.items()}
        engine = Engine(settings, database, references=references, experiments=experiments)
        engine.show_halves(decoder.pairing.counts)
        for name, spool in spools.items():
            if callbacks.finished:
                keep_all_buckets(engine.models[name])
            _feed(engine, name, spool, rejects[name], callbacks)
        if (unclaimed := rejects[NO_MODEL]).reasons:
            other_events = sum(engine.counts.statuses.values()) - unclaimed.reasons.total()
            end = max(0, *(model.clock.time for model in engine.models.values()))
            engine.alerting.check_unclaimed_rejects(engine.models.values(), unclaimed, other_events, end)
        report = build_report(engine, frozenset(name for name, spool in spools.items() if spool.timeless))
        report["notes"][:0] = notes
        for reason in unjudged_models(engine, report):
            callbacks.unjudged(reason)
        callbacks.incidents(summarize_incidents(engine))
        if callbacks.finished:
            callbacks.finished(engine, report)
    return report


def _decode(
    files: Files, decoder: FileDecoder, spools: Mapping[str, Spool], database: Database, callbacks: ReplayCallbacks
) -> dict[str, RejectCounts]:
    """Decodes the files into the spools. Returns the rejects' counts by model, or NO_MODEL if that is unknown."""
    # An engine without models stores the rejects, since the models' periods cannot be chosen before all is read.
    counter = Engine({}, database)
    by_model = {name: RejectCounts() for name in (*spools, NO_MODEL)}

    def count_all_but_events(batch: Batch) -> None:
        for name, own_rejects in rejects_by_model(batch.rejects, spools).items():
            by_model[name].add(own_rejects)
        counter.ingest(Batch(rejects=batch.rejects, skipped=batch.skipped, half_statuses=batch.half_statuses), MIN_TIME)
        for rejected in batch.rejects:
            callbacks.rejected(rejected)

    for batch in decoder.decode_all(files.read(lambda share: callbacks.progress("Reading", share))):
        for name, events in batch.events:
            spools[name].add(events)
        count_all_but_events(batch)
    for name, spool in spools.items():
        detail = "the prediction has no ts, but other predictions do"
        dropped = spool.fill_missing_times()
        untimed = [Reject("prediction", files.origin(position), "missing_ts", detail, name, "") for position in dropped]
        count_all_but_events(Batch(rejects=untimed))
    counter.commit()
    return by_model


def _feed(engine: Engine, name: str, spool: Spool, rejected: RejectCounts, callbacks: ReplayCallbacks) -> None:
    """Runs one model on the time of its own events. Rejected rows have no time, so all are counted at the end."""
    model, rows_done, events_read = engine.models[name], 0, 0
    end_at(model, spool.extent().last)
    newest = spool.newest_time()
    spool.bring_forward_late_outcomes(model.settings.labels.wait)
    engine.ingest(Batch([(name, Events(data_warnings=spool.data_warnings))]), MIN_TIME)
    for events, watermark in spool.in_time_order():
        events_read += engine.ingest(Batch([(name, events)]), watermark, only=name).statuses.total()
        engine.commit()
        rows_done += len(events.predictions or ()) + len(events.outcome_fields or ())
        callbacks.progress(f"Replaying {name}", rows_done / len(spool))
    engine.ingest(Batch(), newest, only=name)
    model.count_rejects(rejected, events_read)
    engine.finish(name, spool.timeless)
