"""All that a page is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from monitor.config.model import ModelSettings
from monitor.core.times import now
from monitor.engine.engine import Engine
from monitor.report.history import Timeline, read_timeline
from monitor.report.schema import AlertReport, Report


@dataclass(frozen=True)
class PageContents:
    report: Report
    settings: Mapping[str, ModelSettings]
    timelines: Mapping[str, Timeline]  # of the models whose history has been read
    taken: int
    files: Sequence[str] | None = None  # that a replay read; None for a daemon
    problem: str | None = None  # of the daemon itself

    @property
    def is_replay(self) -> bool:
        return self.files is not None

    def troubles(self, model: str | None, firing: bool) -> list[AlertReport]:
        """An announcement, such as an experiment's verdict, is no trouble."""
        mine = (alert for alert in self.report["alerts"] if alert["model"] == model and alert["severity"] != "info")
        return [alert for alert in mine if (alert["ended"] is None) == firing]


def replay_contents(engine: Engine, report: Report, files: Sequence[str]) -> PageContents:
    """For an engine that has stopped, as at the end of a replay."""
    timed = [name for name, model in report["models"].items() if model["clock"]]
    timelines = {name: read_timeline(engine, name, report["alerts"]) for name in timed}
    return PageContents(
        report, {name: model.settings for name, model in engine.models.items()}, timelines, now(), files
    )
