"""Lays out the one screen that `replay` and `report` print by default.

The order is: incidents, experiments' verdicts, each model's main figures, warnings about the data, and how to see more.
"""

from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType

from monitor.experiments.results import Result
from monitor.export.advice import shipping_advice
from monitor.export.format import LEVEL_COLOURS, displayable, literal, plural
from monitor.export.sentences import rejected_sentence, unjoined_sentence
from monitor.export.terminal.context import Context
from monitor.export.terminal.fleet import fleet
from monitor.export.terminal.incidents import in_brief, reported_incidents
from monitor.export.terminal.main_figures import of_model
from monitor.report.schema import EventCounts, Report

WIDTH = 100
MAX_MODELS_WITH_TABLES = 2
"""A report with more models gives each model one line."""
MAX_WARNINGS = 6


def overview(report: Report, context: Context) -> Group:
    incidents = reported_incidents(report, is_replay=context.replay is not None)
    if len(report["models"]) > MAX_MODELS_WITH_TABLES:
        models = [fleet(report, incidents, context)]
        hint = "For one model's figures, add --model NAME. For everything, add --full."
    else:
        models = [of_model(report, name) for name in report["models"]]
        hint = "For every metric, segment and alert, add --full."
    return paragraphs(
        no_predictions_warning(report),
        in_brief(incidents, context),
        (line for name, result in report["experiments"].items() for line in _verdict(name, result)),
        *models,
        [events_line(report["events"]), *_warnings(report), literal(hint, "dim")],
    )


def paragraphs(*parts: Iterable[RenderableType]) -> Group:
    """Puts an empty line between the parts that have any lines."""
    groups = [Group(*lines) for part in parts if (lines := [*part])]
    return Group(*[line for group in groups for line in (group, "")][:-1])


def no_predictions_warning(report: Report) -> Iterator[RenderableType]:
    reasons = report["events"]["rejected_by_reason"]
    if reasons and not any(model["versions"] or model["failing_checks"] for model in report["models"].values()):
        yield literal(rejected_sentence("There are no predictions", "event", reasons), "bold yellow")


def events_line(events: EventCounts) -> RenderableType:
    counts = [f"{count:,} {status}" for status, count in events.items() if isinstance(count, int) and count]
    text = f"Events: {', '.join(counts) or 'none yet'}."
    if reasons := [f"{count:,} {reason}" for reason, count in events["rejected_by_reason"].items()]:
        text += f" Rejected as: {', '.join(reasons)}."
    return literal(text, "yellow" if events["rejected"] or events["late"] else "")


def _verdict(name: str, result: Result) -> Iterator[RenderableType]:
    advice = shipping_advice(displayable(result))
    line = literal(f"Experiment {name} on {result['model']}. ", "bold")
    yield line + literal(advice.sentence, f"not bold {LEVEL_COLOURS.get(advice.level, '')}")
    if advice.label in ("Collecting", "Invalid"):
        yield literal(result["summary"])  # It says what the test is waiting for, or what the shares are.
    yield from (literal(warning["text"], "yellow") for warning in result["warnings"])


def _warnings(report: Report) -> Iterator[RenderableType]:
    """Yields what limits how far the figures can be believed: outcomes that are not joined, and the report's notes."""
    unjoined = [f"{name}: {text}" for name, model in report["models"].items() if (text := unjoined_sentence(model))]
    # Each kind has its own limit, so that a fleet's unjoined outcomes cannot hide all the notes.
    for warnings, noun in ((unjoined, "more model"), (report["notes"], "more note")):
        yield from (literal(warning, "yellow") for warning in warnings[:MAX_WARNINGS])
        if len(warnings) > MAX_WARNINGS:
            yield literal(f"And {plural(len(warnings) - MAX_WARNINGS, noun)}; see --full.", "yellow")
