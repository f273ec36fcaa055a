"""Writing the outbox's annotations, each of them once.

What is worth a mark on the dashboards, and what has been marked already.
"""

import html
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Literal

from monitor.alerting.alert import Alert
from monitor.alerting.notifier import BaseNotifier
from monitor.alerting.receivers.grafana_api import Grafana, GrafanaError
from monitor.alerting.receivers.send import TIMEOUT_SECONDS, Unreachable, failure_of
from monitor.alerting.templates import ENDINGS, printable
from monitor.config.receivers import GrafanaSettings
from monitor.engine.engine import Engine
from monitor.ingest.batch import OTHER

LONGEST_TAG_VALUE = 100
"""The width of Grafana's column. MySQL and PostgreSQL would refuse more."""
LONGEST_LINE = 2000
NEW_LINE = "<br>"

GRAFANA = "grafana:annotations"
"""In the outbox and as the label `receiver`. No entry of `notify` can have a colon in its name."""


@dataclass(frozen=True)
class Annotation:
    """Its time, tags and `opening` identify it in Grafana, whose API takes no key from the client."""

    kind: Literal["alert", "version"]
    model: str
    time: int
    opening: str  # one line of HTML
    end: int | None = None
    closing: str = ""

    @property
    def tags(self) -> tuple[str, ...]:
        return "model-monitor", self.kind, f"model:{self.model[:LONGEST_TAG_VALUE]}"

    @property
    def text(self) -> str:
        return f"{self.opening}{NEW_LINE}{self.closing}" if self.closing else self.opening


@dataclass
class Chronicle:
    """A record and no notification, so it has silenced alerts and those of a backlog too, each at its own time."""

    firing: dict[str, Annotation] = field(default_factory=dict)  # by the alert's id
    versions: dict[str, list[int]] = field(default_factory=dict)  # their codes, by model

    def news(self, engine: Engine, ended: Iterable[Alert], wall: int) -> list[Annotation]:
        """After an ingest, in which `ended` ended. Those returned are taken to be written."""
        return [*self._of_versions(engine), *self._of_alerts(engine, ended, wall)]

    def _of_versions(self, engine: Engine) -> Iterator[Annotation]:
        for name, model in engine.models.items():
            view, marked = model.view(), self.versions.setdefault(name, [])
            for code in sorted(view.newcomers.keys() - marked):
                marked.append(code)
                if (version := view.codebook.versions[code].text) != OTHER:
                    opening = _as_html(f"Version {version} of {name} began to serve.")
                    yield Annotation("version", name, view.newcomers[code], opening)

    def _of_alerts(self, engine: Engine, ended: Iterable[Alert], wall: int) -> Iterator[Annotation]:
        for alert in ended:
            yield _closed(self.firing.pop(alert.id, _opened(alert)), alert)
        firing = {alert.id: alert for alert in engine.firing}
        # These ended outside an ingest, by a reset of the baseline, or while Grafana was not configured.
        if gone := self.firing.keys() - firing.keys():
            remembered = {alert.id: alert for alert in engine.alerts}
            for key in sorted(gone):
                mark, known = self.firing.pop(key), remembered.get(key)
                yield _closed(mark, known) if known else replace(mark, end=wall, closing="Ended by this time.")
        for key, alert in firing.items():
            if key not in self.firing:
                self.firing[key] = _opened(alert)
                yield self.firing[key]


def _opened(alert: Alert) -> Annotation:
    whose = " ".join(filter(None, (alert.model, alert.key.version))) or "the monitor"
    line = _as_html(f"{alert.key.name} ({alert.severity}) on {whose}: {alert.summary}")
    return Annotation("alert", alert.model, alert.started, f"{line} [{alert.id}]")


def _closed(mark: Annotation, alert: Alert) -> Annotation:
    return replace(mark, end=alert.ended, closing=ENDINGS[alert.ending or "recovered"])


def _as_html(line: str) -> str:
    return html.escape(printable(line)[:LONGEST_LINE])


class GrafanaNotifier(BaseNotifier[GrafanaSettings, Annotation]):
    """Looks for an annotation before it adds one, so a crash or a lost answer doubles nothing."""

    letter_type = Annotation

    def _deliver(self, letters: dict[int, Annotation], standing: Sequence[Alert]) -> None:
        # Many alerts start in one check, and one search serves them all.
        searched: dict[tuple[int, tuple[str, ...]], dict[str, int]] = {}

        def write(mark: Annotation) -> None:
            place = _milliseconds(mark.time), mark.tags
            try:
                if place not in searched:
                    there = grafana.annotations_at(*place)
                    searched[place] = {each.text.partition(NEW_LINE)[0]: each.id for each in there}
                _write(grafana, mark, searched[place])
            except GrafanaError as cause:
                raise failure_of(cause.status, str(cause)) if cause.status else Unreachable(str(cause)) from None

        with closing(Grafana(self.receiver, TIMEOUT_SECONDS)) as grafana:
            self._deliver_each(letters, write, lambda mark: mark.opening)


def _write(grafana: Grafana, mark: Annotation, ids: dict[str, int]) -> None:
    """`ids` has those at its time, by their opening."""
    time, end = _milliseconds(mark.time), _milliseconds(max(mark.time, mark.end or 0))
    if mark.opening not in ids:
        ids[mark.opening] = grafana.add_annotation(time, end, mark.tags, mark.text)
    elif mark.end is not None:
        grafana.end_annotation(ids[mark.opening], end, mark.text)


def _milliseconds(instant: int) -> int:
    """Grafana takes 0 for the present."""
    return max(instant // 1000, 1)
