"""Prepares the page's tables of rejected events, and finds the models that lack data because of them.

The engine keeps only the latest rejects. Their reasons, models and times are aggregates, which any reader may see. What
was wrong with an event, where it came from and its text are contents, which need the right to read events.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from monitor.alerting.alert import NO_MODEL
from monitor.engine.counts import KeptReject, rejects_by_model
from monitor.export.page.contents import PageContents
from monitor.export.page.formats import timestamp
from monitor.export.sentences import rejected_sentence

MAX_LATEST = 50


@dataclass(frozen=True)
class ReasonRow:
    reason: str
    count: int  # since the start
    models: list[str]  # those of the kept rejects
    latest: int | None  # by the wall clock
    example: str | None  # what was wrong with the latest, if the reader may see it


@dataclass(frozen=True)
class Shortage:
    """Data that a model lacks, while events that could have been that data were rejected."""

    model: str
    kind: Literal["prediction", "outcome"]
    sentence: str


def reason_rows(contents: PageContents) -> list[ReasonRow]:
    """Returns a row for each reason of rejection, the commonest first."""
    rows = []
    for reason, count in Counter(contents.report["events"]["rejected_by_reason"]).most_common():
        kept = [entry for entry in contents.rejects if entry.reject.reason == reason]
        models = sorted({entry.reject.model for entry in kept if entry.reject.model})
        example = kept[-1].reject.detail if kept and contents.shows_rejected_events else None
        rows.append(ReasonRow(reason, count, models, kept[-1].time if kept else None, example))
    return rows


def latest_rejects(contents: PageContents) -> list[KeptReject]:
    """Returns the latest rejects, newest first, or none if the reader may not see them."""
    return [*reversed(contents.rejects[-MAX_LATEST:])] if contents.shows_rejected_events else []


def shortages(contents: PageContents) -> list[Shortage]:
    """Returns the shortage of each model that has one."""
    return [shortage for name in contents.report["models"] if (shortage := shortage_of(contents, name))]


def shortage_of(contents: PageContents, name: str) -> Shortage | None:
    """Returns the first lack of data in a model that rejected events can explain, or None."""
    is_complete = len(contents.rejects) >= contents.report["events"]["rejected"]
    for kind, lack, since in _lacks(contents, name):
        kept = (entry for entry in contents.rejects if since is None or (entry.time or 0) >= since)
        of_kind = (entry.reject for entry in kept if entry.reject.kind == kind)
        by_model = rejects_by_model(of_kind, contents.report["models"])
        if rejects := by_model.get(name):
            noun: str = kind
        elif since is None and (rejects := by_model.get(NO_MODEL)):
            noun = f"unassigned {kind}"
        else:
            continue
        reasons = Counter(reject.reason for reject in rejects)
        return Shortage(name, kind, rejected_sentence(lack, noun, reasons, is_complete))
    return None


def _lacks(contents: PageContents, name: str) -> Iterator[tuple[Literal["prediction", "outcome"], str, int | None]]:
    """Yields each kind of event that a model lacks, with words for that, and since when, if not always."""
    model = contents.report["models"][name]
    versions = model["versions"].values()
    if not versions:
        if not model["failing_checks"]:
            yield "prediction", f"{name} has no predictions", None
        return
    if model["clock"] and not contents.is_replay:
        times = contents.times[name]
        window, length = next(iter(times.windows.items()))
        if not any(version["provisional"][window]["predictions"] for version in versions):
            yield "prediction", f"{name} has no predictions since {timestamp(times.now - length)}", times.now - length
    if contents.settings[name].expects_outcomes and not contents.has_any_outcome(name):
        yield "outcome", f"{name} has no outcomes", None
