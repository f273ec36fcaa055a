"""Declares what the terminal shows beside the report, and narrows a report to one model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from monitor.report.incidents import IncidentSummary
from monitor.report.schema import Report


@dataclass(frozen=True)
class Context:
    """Where a report comes from. The defaults describe a daemon at the default address."""

    replay: IncidentSummary | None = None  # None for a daemon's report
    unjudged: Sequence[str] = ()  # why some of a replay's models could not have raised an alert
    url: str | None = None  # the daemon's address, if a suggested command needs `--url`


def narrowed(report: Report, context: Context, model: str) -> tuple[Report, Context]:
    """Leaves out whatever is about the other models. The event counts, and the daemon's own alerts and notes, stay."""
    others = tuple(f"{name}: " for name in report["models"] if name != model)
    report = {
        **report,
        "models": {model: report["models"][model]},
        "experiments": {name: each for name, each in report["experiments"].items() if each["model"] == model},
        "alerts": [alert for alert in report["alerts"] if alert["model"] in (model, None)],
        "notes": [note for note in report["notes"] if not note.startswith(others)],
    }
    if replay := context.replay:
        replay = replace(replay, incidents=[each for each in replay.incidents if each.incident.model == model])
    unjudged = [reason for reason in context.unjudged if not reason.startswith(others)]
    return report, replace(context, replay=replay, unjudged=unjudged)
