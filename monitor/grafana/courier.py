"""Writing the outbox's annotations, each of them once."""

from collections.abc import Sequence
from contextlib import closing

from monitor.checks.alerts import Alert
from monitor.config.grafana import GrafanaSettings
from monitor.grafana.annotations import NEW_LINE, Annotation
from monitor.grafana.client import Grafana, GrafanaError
from monitor.notify.courier import BaseCourier
from monitor.notify.failures import Unreachable, failure_of
from monitor.notify.send import TIMEOUT_SECONDS

GRAFANA = "grafana:annotations"
"""In the outbox and as the label `receiver`. No entry of `notify` can have a colon in its name."""


class GrafanaCourier(BaseCourier[GrafanaSettings, Annotation]):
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
