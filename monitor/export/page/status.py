"""Is anything wrong? Silence counts as good news only from a model that could have raised an alert."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, get_args

from monitor.config.model import ModelSettings
from monitor.config.sections import BASELINE_STAGES
from monitor.core.times import MINUTE, about
from monitor.export.page.contents import PageContents
from monitor.export.page.focus import Glance, glance, serving
from monitor.export.page.formats import counted, instant
from monitor.report.notes import why_not_mature
from monitor.report.schema import AlertReport, ModelReport, VersionReport

Level = Literal["critical", "warning", "past", "unjudged", "ok"]
"""The worst first. `past` is for a replay whose alerts have all ended."""
BEHIND_AFTER = 2 * MINUTE
NAMES_LISTED = 3


@dataclass(frozen=True)
class ModelStatus:
    name: str
    level: Level
    word: str
    reason: str
    glance: Glance | None


@dataclass(frozen=True)
class Headline:
    level: Level
    text: str
    detail: str


def model_statuses(contents: PageContents) -> list[ModelStatus]:
    """The worst first, and otherwise as configured."""
    found = [ModelStatus(name, *_state(contents, name), glance(contents, name)) for name in contents.report["models"]]
    return sorted(found, key=lambda standing: get_args(Level).index(standing.level))


def headline(contents: PageContents, models: list[ModelStatus]) -> Headline:
    worst = models[0].level
    troubled = [each.name for each in models if each.level in ("critical", "warning")]
    unjudged = [each.name for each in models if each.level == "unjudged"]
    fine = sum(each.level == "ok" for each in models)
    ended = sum(len(contents.troubles(each.name, firing=False)) for each in models) * contents.is_replay
    detail = " ".join(
        [f"{ended:,} more fired and ended."] * bool(troubled and ended)
        + [f"Not fully judged: {_listed(unjudged)}."] * bool(unjudged)
        + [f"{counted(fine, 'model')} {'is' if fine == 1 else 'are'} checked, with no alert."] * bool(fine)
    )
    if alerts := [alert for name in (*troubled, None) for alert in contents.troubles(name, firing=True)]:
        whose = _listed(troubled + ["the monitor itself"] * (alerts[-1]["model"] is None))
        text = f"{counted(len(alerts), 'alert')} firing on {whose}{' at the end' * contents.is_replay}"
        return Headline(_level(alerts), text, detail)
    if worst == "past":
        past = [each.name for each in models if each.level == "past"]
        return Headline(worst, f"{counted(ended, 'alert')} fired on {_listed(past)}, and ended", detail)
    if contents.problem:
        return Headline("unjudged", "No alert is firing, but the daemon has a problem", "")
    quiet = "No alert fired" if contents.is_replay else "No alert is firing"
    if not any(model["versions"] for model in contents.report["models"].values()):
        return Headline(worst, "No predictions yet", "Nothing can be judged until some arrive.")
    if unjudged:
        return Headline(worst, f"{quiet}, but not everything can be judged", detail)
    return Headline(worst, quiet, detail)


def _state(contents: PageContents, name: str) -> tuple[Level, str, str]:
    model, settings = contents.report["models"][name], contents.settings[name]
    if firing := contents.troubles(name, firing=True):
        level = _level(firing)
        return level, level.capitalize(), _tally(firing) + " (silenced)" * all(alert["silenced"] for alert in firing)
    if contents.is_replay and (ended := contents.troubles(name, firing=False)):
        return "past", "Alerts ended", _tally(ended)
    if failing := model["failing_checks"]:
        return "unjudged", "Check failing", f"Failing: {_listed(failing)}. The notes say more."
    if not model["versions"]:
        return "unjudged", "No data", "No predictions yet."
    if not model["clock"]:
        return "unjudged", "Totals only", "The predictions have no times, so nothing is checked."
    if not contents.is_replay and (lag := contents.taken - instant(model["clock"])) > BEHIND_AFTER:
        return "unjudged", "Behind", f"Its events have been read up to {about(lag)} ago."
    if not contents.is_replay and instant(model["clock"]) - contents.taken > BEHIND_AFTER:
        return "unjudged", "Clock ahead", "Its clock is in the future, so nothing is checked. The notes say more."
    if found := _not_judged(model, settings):
        return "unjudged", *found
    return "ok", "No alert", "" if _watches_drops(settings) else "Metric drops are not checked."


def _level(firing: list[AlertReport]) -> Level:
    return "critical" if any(alert["severity"] == "critical" for alert in firing) else "warning"


def _not_judged(model: ModelReport, settings: ModelSettings) -> tuple[str, str] | None:
    drops = _watches_drops(settings)
    figures = (figure for found in model["versions"].values() for figure in found["total"]["metrics"].values())
    if drops and not any(figure["n"] for figure in figures):
        return "No labels", "No prediction has its outcome yet, so no metric is known."
    if drops and not model["mature_until"]:
        return "Learning", f"No window is mature, since {why_not_mature(model)}."
    baseline = model["baseline"]["outcomes" if drops else "inputs"]
    if baseline["state"] == "learning":
        return (
            "Learning",
            f"Its baseline is {baseline['progress']:.0%} learned, and is used from {1 / BASELINE_STAGES:.0%}.",
        )
    versions = {name: model["versions"][name] for name in serving(model)}
    if "outcomes" in model["baseline"] and any(found["held"] for found in versions.values()):
        return "Held", "Its mature windows lack labels, so metric alerts are held."
    blind = [name for name, found in versions.items() if not (_shows_drops(found) if drops else _shows_drift(found))]
    lack = "too few recent mature labels to show a drop" if drops else "nothing recent to hold against a baseline"
    if len(blind) == len(versions):
        return "Not judged", f"It has {lack}."
    return ("Partly judged", f"Version {_listed(blind)} has {lack}.") if blind else None


def _watches_drops(settings: ModelSettings) -> bool:
    return bool(settings.watched) and "MetricDrop" not in settings.checks.disable


def _shows_drops(found: VersionReport) -> bool:
    return any(each["detectable_drop"] is not None for window in found["watched"].values() for each in window.values())


def _shows_drift(found: VersionReport) -> bool:
    return any(each and each["distance"] is not None for each in (*found["drift"].values(), found["prediction_drift"]))


def _tally(alerts: list[AlertReport]) -> str:
    names = Counter(alert["name"] for alert in sorted(alerts, key=lambda alert: alert["severity"]))
    return ", ".join(name + f" ({times})" * (times > 1) for name, times in names.items())


def _listed(names: list[str]) -> str:
    if len(names) > NAMES_LISTED:
        return f"{', '.join(names[: NAMES_LISTED - 1])} and {len(names) - NAMES_LISTED + 1} more"
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1]))) if names else ""
