"""One version of one model, in detail."""

from dataclasses import dataclass
from functools import cached_property

from monitor.config.model import ModelSettings
from monitor.export.format import displayable_ranking
from monitor.export.page import focus, tables
from monitor.export.page.contents import PageContents
from monitor.export.page.focus import Period
from monitor.export.page.formats import key
from monitor.export.page.history import History
from monitor.report.comparisons import featured_metrics
from monitor.report.schema import ModelReport, VersionRanking, VersionReport
from monitor.tasks.metric import Better

SEGMENT_METRICS = 4


@dataclass(frozen=True)
class Pane:
    contents: PageContents
    name: str
    version: str | None  # None for a model with no predictions

    @property
    def id(self) -> str:
        return key(self.name, self.version)

    @property
    def model(self) -> ModelReport:
        return self.contents.report["models"][self.name]

    @property
    def settings(self) -> ModelSettings:
        return self.contents.settings[self.name]

    @property
    def found(self) -> VersionReport:
        return self.model["versions"][self.version or ""]

    @cached_property
    def versions(self) -> list[str]:
        return focus.versions_by_interest(self.contents, self.name)

    @property
    def ranking(self) -> VersionRanking | None:
        return displayable_ranking(self.contents.report, self.name)

    @cached_property
    def main(self) -> str | None:
        return focus.main_metric(self.contents, self.name, self.found)

    @cached_property
    def chief(self) -> list[str]:
        return list(dict.fromkeys([self.main, *featured_metrics(self.settings)])) if self.main else []

    @cached_property
    def meanings(self) -> dict[str, tuple[Better | None, str]]:
        """Each metric's good direction and description."""
        of_task = {each.name: (each.better, each.help) for each in self.settings.ml_task.metrics}
        text = "Mean of this business value per prediction"
        return of_task | {name: (value.better, text) for name, value in self.settings.values.items()}

    @cached_property
    def latest(self) -> Period:
        return focus.latest_period(self.found, self.main)

    def baseline(self, metric: str) -> float | None:
        return focus.baseline_of(self.found, self.latest, metric)

    @cached_property
    def history(self) -> History | None:
        if (timeline := self.contents.timelines.get(self.name)) is None:
            return None
        mine = (alert for alert in self.contents.report["alerts"] if alert["model"] == self.name)
        alerts = [alert for alert in mine if alert["version"] in (None, self.version)]
        return History(timeline, self.version or "", self.versions, alerts, self.settings.alerts, bool(self.main))

    @property
    def columns(self) -> list[Period]:
        """Of the table of metrics."""
        found, columns = self.found, focus.window_periods(self.found)
        window = self.latest.window or next(iter(found["provisional"]), "")
        if found["windows"] and (now := found["provisional"][window])["end"] != found["windows"][window]["end"]:
            columns.append(Period(f"Last {window}", "provisional", window, True, now))
        return [*columns, focus.settled_period(found)]

    @property
    def evaluated(self) -> list[Period]:
        """Those that the matrix and the curves can be shown for."""
        return [each for each in self._choice(focus.settled_period(self.found)) if each.summary["labelled"]]

    @property
    def segmented(self) -> list[Period]:
        return [each for each in self._choice(focus.settled_period(self.found)) if each.summary["predictions"]]

    def segment_rows(self, field: str, period: Period) -> list[tables.SegmentRow]:
        firing = [each for each in self.contents.troubles(self.name, firing=True) if each["version"] == self.version]
        better = self.meanings[self.main][0] if self.main else None
        return tables.segment_rows(field, self.found["segments"][field], period, self.main, better, firing)

    def segment_scale(self, rows: list[tables.SegmentRow], period: Period) -> tables.Scale:
        summaries = [period.summary, *(row.summary for row in rows)]
        return tables.scale_of(summary["metrics"][self.main] for summary in summaries if self.main)

    @property
    def segment_metrics(self) -> list[str]:
        return self.chief[:SEGMENT_METRICS]

    def _choice(self, everything: Period) -> list[Period]:
        """The first is shown at first: a daemon is asked about now, and a replay about the whole."""
        if self.latest.window is None:
            return [everything]
        return [everything, self.latest] if self.contents.is_replay else [self.latest, everything]
