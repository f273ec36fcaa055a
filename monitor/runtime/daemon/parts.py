"""Builds one model's part of the snapshot: its section of the report, and its Prometheus series.

The work is in proportion to what has changed:

- While a model rests, only its clock and its times left move.
- After a check or at a new bucket, its section is built again, but a window whose cells are the same keeps its summary.
- Its figures are rendered for Prometheus only if some of them differ.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any
from weakref import ref

from monitor.alerting.alert import Alert
from monitor.config.model import ModelSettings
from monitor.core.times import MIN_TIME, MINUTE, ceil
from monitor.engine.pipeline import ModelPipeline
from monitor.export.prometheus.report import alert_series, figure_series, may_abridge, state_series
from monitor.export.prometheus.series import Rendered, Series, render
from monitor.report.build import ModelTimes, Section, build_section, fallback_section, with_clock, with_status
from monitor.report.summary_cache import SummaryCache

_TIME_KEYS = frozenset({"start", "end", "seconds_left"})
_BY_WINDOW_KEYS = "windows", "provisional", "estimated", "nowcast"


@dataclass
class FiringAlerts:
    """One model's firing alerts, and the ids of those that a silence covers."""

    alerts: list[Alert] = field(default_factory=list)
    silenced: set[str] = field(default_factory=set)

    def add(self, alert: Alert, is_silenced: bool) -> None:
        self.alerts.append(alert)
        if is_silenced:
            self.silenced.add(alert.id)

    @property
    def key(self) -> list[tuple[str, bool]]:
        return [(alert.id, alert.id in self.silenced) for alert in self.alerts]


@dataclass(frozen=True)
class ModelPart:
    """What a snapshot has of one model. It is never changed, so any thread may read it."""

    section: Section
    times: ModelTimes
    settings: ModelSettings
    state: Rendered  # the series of its alerts, clocks and join
    figures: Rendered


class PartBuilder:
    """Keeps the `part` of the model with this name, which exists from the first `build`.

    A build reads only its own model. It must not run while that model takes events.
    """

    part: ModelPart

    def __init__(self, name: str, in_large_fleet: bool = False) -> None:
        self.in_large_fleet = in_large_fleet
        self.built_at = 0.0
        """When the part was last built, by `time.monotonic`."""
        self._name = name
        self._model: ref[ModelPipeline] | None = None
        self._edits = 0
        self._revision: int | None = None  # None after a build that failed, so that it is tried again
        self._valid_until = MIN_TIME
        self._firing = FiringAlerts()
        self._summaries = SummaryCache()
        self._section: Section | None = None  # the latest that could be built
        self._rendered: tuple[object, Rendered] = None, {}  # the figures' series, and all that they were made from

    def is_edited(self, model: ModelPipeline, firing: FiringAlerts) -> bool:
        """Says whether events, a command or a reload have changed the model since the build, or its alerts differ."""
        return not self._is_of(model) or model.edits != self._edits or firing.key != self._firing.key

    def has_aged(self, model: ModelPipeline) -> bool:
        """Says whether time has changed more than `move_clock` can bring up to date."""
        return model.revision != self._revision or model.clock.time > self._valid_until

    def build(self, model: ModelPipeline, firing: FiringAlerts) -> None:
        """Builds the part. If the section cannot be built, the last one is kept, with a note that it is stale."""
        if not self._is_of(model):
            self._model, self._summaries, self._rendered = ref(model), SummaryCache(), (None, {})
        self.built_at, self._edits, self._firing, self._revision = monotonic(), model.edits, firing, None
        if section := build_section(model, summarize=self._summaries):
            self._summaries.drop_unused()
            self._section, self._revision, self._valid_until = section, model.revision, _valid_until(model)
            self._publish(section, model)
        else:
            section = fallback_section(model, self._section)
            self._publish(section, model, self.part.times if section.model["versions"] else None)

    def move_clock(self, model: ModelPipeline) -> None:
        """Moves the part on to the clock of a model that is neither edited nor aged."""
        assert self._section
        self._publish(with_clock(self._section, model), model, has_same_figures=True)

    def _is_of(self, model: ModelPipeline) -> bool:
        return self._model is not None and self._model() is model

    def _publish(
        self, section: Section, model: ModelPipeline, times: ModelTimes | None = None, has_same_figures: bool = False
    ) -> None:
        """Renders a section's series. If that fails, the model has only the series of its alerts."""
        name, view = self._name, model.view()
        times = times or ModelTimes.from_view(view, section.model)
        alerts = alert_series(name, self._firing.alerts, self._firing.silenced)

        def render_series() -> tuple[list[Series], Rendered]:
            state = alerts + state_series(name, section.model, view, times)
            if not has_same_figures:
                abridge = self.in_large_fleet and may_abridge(view.settings, self._firing.alerts)
                source = _without_times(section), view.settings, len(state), abridge
                if source != self._rendered[0]:
                    figures = figure_series(name, section.model, section.experiments, view, times, len(state), abridge)
                    self._rendered = source, render(figures)
            return state, self._rendered[1]

        if not (series := model.isolation.run("series", render_series)):
            series, self._revision = (alerts, {}), None
        self.part = ModelPart(with_status(section, model), times, view.settings, render(series[0]), series[1])


def _valid_until(model: ModelPipeline) -> int:
    """Returns the latest time on a resting model's clock (inclusive) at which its figures are still those of now."""
    now = model.clock.time
    if max(model.clock.last_event, model.aggregator.activity.last) > now:
        return now  # Events that are dated or read ahead of the clock take effect as the clock passes them.
    return min(ceil(now, model.timing.bucket), ceil(now, MINUTE))


def _without_times(section: Section) -> object:
    """Returns a section's figures without the times that move each minute. Comparing shared summaries is quick."""

    def strip(periods: Mapping[str, Any]) -> dict[str, Any]:
        by_window = {
            key: {window: _timeless(summary) for window, summary in periods[key].items()}
            for key in _BY_WINDOW_KEYS
            if key in periods
        }
        segments = {
            (name, value): strip(segment)
            for name, by_value in periods.get("segments", {}).items()
            for value, segment in by_value.items()
        }
        return {**_timeless(periods), **by_window, "segments": segments}

    return {name: strip(version) for name, version in section.model["versions"].items()}, section.experiments


def _timeless(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in _TIME_KEYS}
