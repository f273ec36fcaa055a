"""The report, for people.

Live against offline, and versions against each other, for people.
"""

import re
from collections.abc import Iterator

from rich.console import Group, RenderableType

from monitor.core.times import SECOND, about
from monitor.export.format import PROVISIONAL, displayable_ranking, interval, literal, number, table
from monitor.export.terminal import checks, details, experiments
from monitor.report.schema import (
    AlertReport,
    EventCounts,
    Gap,
    OfflineComparison,
    Report,
    Summary,
    VersionRanking,
    VersionReport,
)
from monitor.tasks.catalogue import task_class

SEGMENT_VALUES_SHOWN = 12
SEGMENT_METRICS_SHOWN = 4
ENDED_ALERTS_SHOWN = 20


def _gap(gap: Gap | None) -> list[str]:
    if gap is None:
        return ["", "", ""]
    return [number(gap["value"]), interval(gap), "" if gap["verdict"] in (None, "unclear") else str(gap["verdict"])]


def offline(found: OfflineComparison) -> RenderableType:
    folds, star = found["folds"], "*" * (found["basis"] != "mature")
    rows = [
        [
            name,
            number(figure["value"]),
            *([f"{number(folds[name]['mean'])} ± {number(folds[name]['sd'])}"] if folds else []),
            number(found["live"][name]["value"]),
            *_gap(found["gap"][name]),
        ]
        for name, figure in found["metrics"].items()
    ]
    of_folds = [f"mean ± sd of {max(spread['n'] for spread in folds.values())} folds"] if folds else []
    return Group(
        literal(f"Live against {found['source']}, which has {found['labelled']:,} labelled rows:"),
        table("", ["offline", *of_folds, f"live{star}", "gap", "95% interval", ""], rows),
        *[PROVISIONAL] * bool(star),
    )


def _ranking(found: VersionRanking) -> RenderableType:
    star = "*" * (found["basis"] != "mature")
    rows = (
        [f"{each['rank']}. {each['version']}", number(each["value"]), interval(each), *_gap(each["gap"])]
        for each in found["versions"]
    )
    columns = [found["metric"] + star, "95% interval", "gap to the first", "95% interval", ""]
    return Group(table("versions", columns, rows), *[PROVISIONAL] * bool(star))


def render(report: Report, brief: bool = False) -> Group:
    """The alerts come last, where a terminal leaves them in sight."""
    parts = [part for name in report["models"] for part in _model(name, report, brief)]
    for name, result in report["experiments"].items():
        parts += experiments.experiment(name, result, brief)
    parts.append(Group(_events(report["events"]), *(literal(note, "yellow") for note in report["notes"])))
    parts.append(Group(*_alerts(report["alerts"])))
    return Group(*[line for part in parts for line in (part, "")][:-1])


def _events(events: EventCounts) -> RenderableType:
    counts = [f"{count:,} {status}" for status, count in events.items() if isinstance(count, int) and count]
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in events["rejected_by_reason"].items())
    return literal(f"Events: {', '.join(counts) or 'none yet'}." + f" Rejected as: {reasons}." * bool(reasons))


def _model(name: str, report: Report, brief: bool) -> Iterator[RenderableType]:
    model, facts = report["models"][name], []
    if model["mature_until"]:
        after = model["mature_after_seconds"]
        facts.append(f"Labels are complete up to {model['mature_until']}.")
        facts += [f"They take up to {about(round(after * SECOND))}."] if after else []
    facts += checks.baselines(model)
    if model["waiting_outcomes"] or model["unmatched_outcomes"]:
        facts.append(
            f"{model['waiting_outcomes']:,} outcomes wait for their prediction, "
            f"and {model['unmatched_outcomes']:,} never met one."
        )
    if not model["versions"]:
        facts.append("No predictions yet.")
    yield Group(literal(f"{name} ({model['task'] or 'no task'})", "bold underline"), *map(literal, facts))
    for version, found in model["versions"].items():
        yield from _version(version, found, model["task"], brief)
    if ranking := displayable_ranking(report, name):
        yield _ranking(ranking)


def _version(version: str, found: VersionReport, task: str | None, brief: bool) -> Iterator[RenderableType]:
    """While labels are still coming, the total may be skewed, and the mature part takes its place."""
    total, mature = found["total"], found["mature"]
    main = mature or total
    star = "*" * bool(found["provisional"] and (not mature or mature["predictions"] < total["predictions"]))
    columns = {"mature": mature, "total*": total} if mature and star else {f"total{star}": total}
    columns |= found["windows"] or {f"{name}*": summary for name, summary in found["provisional"].items()}
    yield Group(_metrics(version, columns), *[PROVISIONAL] * any("*" in name for name in columns))
    yield from checks.watched(found)
    yield from checks.drift(found)
    yield from details.confusion(main)
    key = [name for name in total["metrics"] if task_class(task).is_key_family(re.sub(r"_at_\d+$", "_at_k", name))]
    for field, segments in found["segments"].items():
        summaries = {value: each["mature"] or each["total"] for value, each in segments.items()}
        yield _segments(f"{field}, mature" if mature and star else field + star, summaries, key[:SEGMENT_METRICS_SHOWN])
    if found["offline"]:
        yield offline(found["offline"])
    if not brief:
        yield from details.details(main)


def _metrics(version: str, columns: dict[str, Summary]) -> RenderableType:
    """The first column gets its interval and the trivial baseline."""
    (title, *titles), (first, *others) = columns, columns.values()
    rows = [
        ["predictions", f"{first['predictions']:,}", "", "", *(f"{each['predictions']:,}" for each in others)],
        ["labelled", f"{first['labelled']:,}", "", "", *(f"{each['labelled']:,}" for each in others)],
    ]
    for name, figure in first["metrics"].items():
        trivial = number(figure["trivial"]["value"]) if "trivial" in figure else ""
        values = (number(each["metrics"][name]["value"]) for each in others)
        rows.append([name, number(figure["value"]), interval(figure), trivial, *values])
    return table(f"version {version}", [title, "95% interval", "trivial" * bool(first.get("trivial")), *titles], rows)


def _segments(field: str, segments: dict[str, Summary], metrics: list[str]) -> RenderableType:
    totals = sorted(segments.items(), key=lambda each: -each[1]["predictions"])
    rows = [
        [value, f"{total['labelled']:,}", *(number(total["metrics"][name]["value"]) for name in metrics)]
        for value, total in totals[:SEGMENT_VALUES_SHOWN]
    ]
    hidden = len(totals) - len(rows)
    return Group(table(field, ["labelled", *metrics], rows), *[f"and {hidden} smaller ones; see --json"] * bool(hidden))


def _alerts(alerts: list[AlertReport]) -> Iterator[RenderableType]:
    firing = [alert for alert in alerts if not alert["ended"]]
    ended = [alert for alert in alerts if alert["ended"]]
    yield literal(f"Alerts: {len(firing)} firing, {len(ended)} ended." if alerts else "No alerts.", "bold")
    if len(ended) > ENDED_ALERTS_SHOWN:
        yield f"The latest {ENDED_ALERTS_SHOWN} that ended follow; --json has them all."
    for alert in [*ended[-ENDED_ALERTS_SHOWN:], *firing]:
        whose = " ".join(filter(None, (alert["model"], alert["version"]))) or "the monitor"
        since = "since" if alert["severity"] == "info" else "FIRING since"
        when = f"{alert['started']} to {alert['ended']}" if alert["ended"] else f"{since} {alert['started']}"
        colour = "" if alert["ended"] else {"critical": "red", "warning": "yellow"}.get(alert["severity"], "green")
        yield literal(f"{alert['name']} on {whose}, {when}{' (silenced)' * alert['silenced']}", f"bold {colour}")
        yield literal(f"  {alert['summary']}")
