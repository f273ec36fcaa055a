"""Which version, window and metric stand for a model where there is room for one."""

from dataclasses import dataclass

from monitor.export.page.contents import PageContents
from monitor.export.page.formats import instant
from monitor.report.comparisons import featured_metrics
from monitor.report.schema import Figure, ModelReport, Summary, VersionReport

MINOR_SHARE = 0.1
"""Of the busiest version's traffic."""


@dataclass(frozen=True)
class Period:
    """One of a version's summaries. Its segments have the same."""

    title: str
    part: str  # the key in the report
    window: str | None
    provisional: bool
    summary: Summary


@dataclass(frozen=True)
class Glance:
    version: str
    period: Period
    metric: str | None
    figure: Figure | None
    baseline: float | None
    predictions: int  # of all versions, in the window that ends now
    elapsed: int | None  # of that window, whose last bucket is still filling
    coverage: float | None  # the share of the period's predictions that have a label


def serving(model: ModelReport) -> list[str]:
    """The versions in the shortest window that has any, or else all."""
    versions = model["versions"]
    for window in next(iter(versions.values()))["provisional"] if versions else ():
        if names := [name for name, found in versions.items() if found["provisional"][window]["predictions"]]:
            return names
    return list(versions)


def versions_by_interest(contents: PageContents, name: str) -> list[str]:
    """Arms of about equal size go by name, so that the order does not flip from one refresh to the next."""
    model = contents.report["models"][name]
    alerts = contents.troubles(name, firing=True) or contents.troubles(name, firing=False) * contents.is_replay
    troubled, active = {alert["version"] for alert in alerts}, serving(model)
    sizes = {
        version: [found["total"], *found["provisional"].values()][-1]["predictions"] or found["total"]["predictions"]
        for version, found in model["versions"].items()
    }
    minor = MINOR_SHARE * max((sizes[version] for version in active), default=0)
    return sorted(sizes, key=lambda v: (v in troubled, v in active, sizes[v] >= minor, len(v), v), reverse=True)


def window_periods(found: VersionReport) -> list[Period]:
    """The mature windows. While there are none, or if the model awaits no outcome, those that end now."""
    has_outcomes = bool(found["total"]["metrics"])
    if found["windows"] and has_outcomes:
        return [Period(f"Mature {name}", "windows", name, False, each) for name, each in found["windows"].items()]
    windows = found["provisional"].items()
    return [Period(f"Last {name}", "provisional", name, has_outcomes, each) for name, each in windows]


def total_period(found: VersionReport) -> Period:
    total, mature = found["total"], found["mature"]
    young = bool(found["provisional"]) and (not mature or mature["predictions"] < total["predictions"])
    return Period("All time", "total", None, young and bool(total["metrics"]), total)


def settled_period(found: VersionReport) -> Period:
    """While labels are still coming, the total may be skewed, and the mature part takes its place."""
    total, mature = total_period(found), found["mature"]
    return Period("All mature", "mature", None, False, mature) if mature and total.provisional else total


def latest_period(found: VersionReport, metric: str | None) -> Period:
    """The shortest window that could show a drop, or else the longest that has the metric, or else everything."""
    periods = window_periods(found)
    if metric is None:
        return next(iter(periods), total_period(found))
    periods = [each for each in periods if each.summary["metrics"][metric]["value"] is not None]
    for each in periods:
        if (watched := found["watched"].get(each.window or "", {}).get(metric)) and watched["detectable_drop"]:
            return each
    return periods[-1] if periods else settled_period(found)


def baseline_of(found: VersionReport, period: Period, metric: str | None) -> float | None:
    watched = found["watched"].get(period.window or "", {}).get(metric or "")
    return watched["baseline"] if watched else None


def main_metric(contents: PageContents, name: str, found: VersionReport) -> str | None:
    """The first that has a value: a classifier that sends no scores has no AUC."""
    metrics = found["total"]["metrics"]
    names = [*featured_metrics(contents.settings[name]), *metrics]
    return next((each for each in names if metrics[each]["value"] is not None), next(iter(names), None))


def glance(contents: PageContents, name: str) -> Glance | None:
    model = contents.report["models"][name]
    if not model["versions"]:
        return None
    version = versions_by_interest(contents, name)[0]
    found = model["versions"][version]
    metric = main_metric(contents, name, found)
    period = latest_period(found, metric)
    summary = period.summary
    recent = (each["provisional"].get(period.window or "", each["total"]) for each in model["versions"].values())
    now = found["provisional"].get(period.window or "")
    return Glance(
        version,
        period,
        metric,
        summary["metrics"][metric] if metric else None,
        baseline_of(found, period, metric),
        sum(each["predictions"] for each in recent),
        min(instant(now["end"]), instant(model["clock"] or now["end"])) - instant(now["start"]) if now else None,
        summary["labelled"] / summary["predictions"] if model["task"] and summary["predictions"] else None,
    )
