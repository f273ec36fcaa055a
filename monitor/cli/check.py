"""`check`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from monitor.api.access import warn_if_open
from monitor.cli.options import Config, Outcomes
from monitor.cli.printing import say, terminal
from monitor.cli.replay import replay_with_progress
from monitor.config.load import load
from monitor.config.model import ModelSettings
from monitor.config.secrets import SEEN
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.core.times import DAY, MINUTE, about, now
from monitor.export.format import literal, table
from monitor.ingest.batch import KINDS, Kind
from monitor.ingest.files.headers import Headers
from monitor.onboarding import samples
from monitor.onboarding.description import described, disk_use
from monitor.onboarding.diagnosis import Diagnosis
from monitor.onboarding.mistakes import FEW_JOIN, lookalikes, mistakes
from monitor.report.schema import Report
from monitor.store.postgres import require_driver
from monitor.windows.health import offset_notes


def check(
    config: Config,
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="Sample predictions.")] = None,
    outcomes: Outcomes = None,
    topics: Annotated[bool, typer.Option("--topics", help="Take the first messages of the topics as samples.")] = False,
) -> None:
    """Validate a configuration. Given samples, show how they decode and how many join."""
    settings = load(config)
    if topics and (file or outcomes):
        raise UserError("Give either sample files or --topics.")
    if not isinstance(settings.state, Path):
        require_driver()
    say(f"{config} is valid.", *map(SEEN.hide, described(settings)))
    warn_if_open(settings)
    if topics:
        sample, missing = samples.of_topics(settings)
        say(*(f"Kafka has no topic {topic}." for topic in missing), style="yellow")
        diagnosis = Diagnosis(settings.models, sample)
        _show_fields(diagnosis, settings)
        say("", *diagnosis.counts())
        _show_mistakes(diagnosis, settings)
        _require_events(diagnosis)
    elif file or outcomes:
        _try_files(settings, [file] if file else [], outcomes or [])


def _try_files(settings: Settings, predictions: list[Path], outcomes: list[Path]) -> None:
    """Fields are shown from the first rows, and the join from all of them."""
    kinds: dict[Kind, list[Path]] = {"prediction": predictions, "outcome": outcomes}
    paths = [(path, kind) for kind, some in kinds.items() for path in some]
    diagnosis = Diagnosis(settings.models, samples.of_files(paths, Headers.of(settings.models.values())))
    _show_fields(diagnosis, settings)
    report = None
    try:
        report = replay_with_progress(_only_joining(settings), predictions, outcomes)
        say("", *_tried(report))
    finally:
        _show_mistakes(diagnosis, settings, report)
    _require_events(diagnosis)


def _require_events(diagnosis: Diagnosis) -> None:
    for (name, kind), side in diagnosis.sides.items():
        if side.is_all_rejected:
            raise UserError(f"{name}: every sample {kind} was rejected, as with {side.rejects[0].detail}")


def _show_fields(diagnosis: Diagnosis, settings: Settings) -> None:
    console = terminal()
    for name, kind in ((name, kind) for name in settings.models for kind in KINDS):
        if count := len(diagnosis.sides[name, kind].columns):
            console.print("", literal(f"{name}: {count:,} sample {kind}s", "bold"), sep="\n")
            console.print(table("field", ["path", "present", "example"], diagnosis.field_rows(name, kind)))


def _show_mistakes(diagnosis: Diagnosis, settings: Settings, report: Report | None = None) -> None:
    found, said = [], "\n".join(report["notes"]) if report else ""
    for name, model in settings.models.items():
        served, known = (diagnosis.sides[name, kind] for kind in KINDS)
        say(f"{name}: {disk_use(model, diagnosis.times(name))}")
        found += [f"{name}: {line}" for line in mistakes(model, served, known, now(), _joins_well(report, name))]
        found += [f"{name}: {line}" for line in lookalikes(model, served) if line not in said]
        found += [f"{name}: {line}" for line in _clock_offsets(diagnosis, name, model)]
    say(*[""] * bool(found), *found, style="yellow")


def _clock_offsets(diagnosis: Diagnosis, name: str, model: ModelSettings) -> Iterator[str]:
    """A Kafka message's `ts` is compared with its record's time. A file's can only be compared with the present."""
    tables = [events.predictions for of, events in diagnosis.batch.events if of == name and events.predictions]
    if not tables:
        return
    ts, arrival = (np.concatenate([each[column].to_numpy() for each in tables]) for column in ("ts", "arrival"))
    yield from offset_notes(ts - arrival, model.timing)
    if (ts == arrival).all() and MINUTE < (ahead := int(ts.max()) - now()) < DAY:
        yield (
            f"The latest prediction's `ts` is {about(ahead)} ahead of this machine's clock. "
            "Look at the producer's clock and at `time.zone`."
        )


def _joins_well(report: Report | None, name: str) -> bool:
    """The first rows of two files may be of different times, though the files go together."""
    if not report:
        return False
    model = report["models"][name]
    joined = sum(found["total"]["labelled"] for found in model["versions"].values())
    return joined >= FEW_JOIN * (joined + model["waiting_outcomes"] + model["unmatched_outcomes"]) > 0


def _only_joining(settings: Settings) -> Settings:
    """A prediction then has a label only if an outcome joined it, and little time goes into checks."""
    coarse: dict[str, object] = {"bucket": DAY, "check_every": None, "windows": ("30d",), "alerts": (), "reference": {}}
    models = {
        name: model.model_copy(update=coarse | {"labels": model.labels.model_copy(update={"absent": "unknown"})})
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
            yield f"{name}: {alone:,} outcomes met no prediction."
    yield from report["notes"]
