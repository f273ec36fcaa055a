"""What may be shown of an experiment that is invalid."""

from typing import Any

from monitor.experiments.results import Result
from monitor.report.schema import Report, VersionRanking

_NO_TEST: Any = {
    "verdict": "invalid",
    "equivalent": False,
    **dict.fromkeys(("low", "high", "relative_low", "relative_high", "p", "fixed_p", "detectable", "waiting_for")),
}


def displayable(result: Result) -> Result:
    """Removes an invalid experiment's verdicts, p-values and intervals, and keeps what each arm measured.

    After a sample ratio mismatch the arms are not comparable, so a test of their difference means nothing.
    """
    if result["verdict"] != "invalid":
        return result
    arms = {arm: {name: found | _NO_TEST for name, found in each.items()} for arm, each in result["arms"].items()}
    return {**result, "arms": arms, "by_day": {}}


def displayable_ranking(report: Report, model: str) -> VersionRanking | None:
    """A model's ranking of versions, or None if an invalid experiment compares two of them: it would name a winner."""
    ranking = report["models"][model]["version_ranking"]
    versions = {each["version"] for each in ranking["versions"]} if ranking else set()
    invalid = (
        each for each in report["experiments"].values() if (each["model"], each["verdict"]) == (model, "invalid")
    )
    return None if any(len(versions & each["traffic"].keys()) > 1 for each in invalid) else ranking
