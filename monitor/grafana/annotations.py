"""What is worth a mark on the dashboards, and what has been marked already."""

import html
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from monitor.checks.alerts import Alert
from monitor.engine.engine import Engine
from monitor.events.batch import OTHER
from monitor.notify.wording import ENDINGS, printable

LONGEST_TAG_VALUE = 100
"""The width of Grafana's column. MySQL and PostgreSQL would refuse more."""
LONGEST_LINE = 2000
NEW_LINE = "<br>"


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
    whose = " ".join(filter(None, (alert.model, alert.subject.version))) or "the monitor"
    line = _as_html(f"{alert.subject.name} ({alert.severity}) on {whose}: {alert.summary}")
    return Annotation("alert", alert.model, alert.started, f"{line} [{alert.id}]")


def _closed(mark: Annotation, alert: Alert) -> Annotation:
    return replace(mark, end=alert.ended, closing=ENDINGS[alert.ending or "recovered"])


def _as_html(line: str) -> str:
    return html.escape(printable(line)[:LONGEST_LINE])
