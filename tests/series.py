"""Builds all the Prometheus series of a report in one pass. The daemon builds them model by model, with caches."""

from collections.abc import Container, Iterator, Mapping

from monitor.alerting.alert import NO_MODEL, Alert
from monitor.export.prometheus.report import (
    alert_series,
    engine_series,
    figure_series,
    is_large_fleet,
    may_abridge,
    state_series,
)
from monitor.export.prometheus.series import Series
from monitor.report.build import ModelTimes
from monitor.report.schema import Report
from monitor.windows.view import ModelView


def report_series(
    report: Report, views: Mapping[str, ModelView], firing: list[Alert], silenced: Container[str] = ()
) -> Iterator[Series]:
    """Yields all the series of a report, which must be of the same moment as the views.

    `silenced` has the ids of the firing alerts that a silence covers.
    """
    yield from engine_series(report["events"], [alert for alert in firing if alert.model == NO_MODEL], silenced)
    for name, model in report["models"].items():
        view, times = views[name], ModelTimes.from_view(views[name], model)
        own_alerts = [alert for alert in firing if alert.model == name]
        state = alert_series(name, own_alerts, silenced) + state_series(name, model, view, times)
        abridge = is_large_fleet(len(views)) and may_abridge(view.settings, own_alerts)
        experiments = {key: result for key, result in report["experiments"].items() if result["model"] == name}
        yield from state
        yield from figure_series(name, model, experiments, view, times, len(state), abridge)
