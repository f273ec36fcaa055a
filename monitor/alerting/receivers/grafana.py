"""Delivers the outbox's annotations to Grafana, so that each appears there exactly once.

Grafana cannot deduplicate annotations. The notifier therefore searches for each annotation before it adds one, so that
a crash or a lost response creates no duplicate.
"""

from collections.abc import Sequence
from contextlib import closing

from monitor.alerting.alert import Alert
from monitor.alerting.notifier import BaseNotifier
from monitor.alerting.receivers.grafana_api import Grafana, GrafanaError
from monitor.alerting.receivers.http import TIMEOUT_SECONDS, Unreachable, error_for_status
from monitor.alerting.receivers.payloads import LINE_BREAK, Annotation
from monitor.config.receivers import GrafanaSettings

GRAFANA = "grafana:annotations"
"""Grafana's name as a receiver, in the outbox and in metrics. No entry of `notify` can have a colon in its name."""


class GrafanaNotifier(BaseNotifier[GrafanaSettings, Annotation]):
    body_type = Annotation

    def _deliver(self, queue: dict[int, Annotation], firing: Sequence[Alert]) -> None:
        with closing(Grafana(self.receiver, TIMEOUT_SECONDS)) as grafana:
            self._deliver_each(queue, _AnnotationWriter(grafana).write, lambda annotation: annotation.opening)


class _AnnotationWriter:
    """Writes the annotations of one attempt. Many alerts start in one check, so it reuses each search's result."""

    def __init__(self, grafana: Grafana) -> None:
        self._grafana = grafana
        self._searches: dict[tuple[int, tuple[str, ...]], dict[str, int]] = {}

    def write(self, annotation: Annotation) -> None:
        """Add the annotation if Grafana lacks it, and otherwise set its end if it has one. Raises Undelivered."""
        time, end = _milliseconds(annotation.time), _milliseconds(max(annotation.time, annotation.end or 0))
        try:
            ids = self._ids_by_opening(time, annotation.tags)
            if annotation.opening not in ids:
                ids[annotation.opening] = self._grafana.add_annotation(time, end, annotation.tags, annotation.text)
            elif annotation.end is not None:
                self._grafana.end_annotation(ids[annotation.opening], end, annotation.text)
        except GrafanaError as error:
            raise error_for_status(error.status, str(error)) if error.status else Unreachable(str(error)) from None

    def _ids_by_opening(self, time: int, tags: tuple[str, ...]) -> dict[str, int]:
        """Return the ids of Grafana's annotations with this start and these tags, by their first line."""
        if (time, tags) not in self._searches:
            stored = self._grafana.annotations_at(time, tags)
            self._searches[time, tags] = {entry.text.partition(LINE_BREAK)[0]: entry.id for entry in stored}
        return self._searches[time, tags]


def _milliseconds(microseconds: int) -> int:
    """Convert a timestamp for Grafana. The result is at least 1, because Grafana reads 0 as the current time."""
    return max(microseconds // 1000, 1)
