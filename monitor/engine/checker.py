"""What is done at a check of one model: its baselines grow, its checks and experiments run, and its alerts follow."""

from collections.abc import Iterable
from functools import partial

from monitor.checks.alerts import Alert, Finding
from monitor.checks.book import AlertBook
from monitor.checks.reset import outgrown_features, reset
from monitor.checks.watch import Watch
from monitor.experiments import announcing
from monitor.experiments.roster import Roster
from monitor.times import DAWN
from monitor.windows.traffic import Traffic
from monitor.windows.view import View


class Checker:
    """It knows no clock but a view's. Each method returns the alerts that ended."""

    def __init__(self, watch: Watch, roster: Roster, alerts: AlertBook, traffic: Traffic) -> None:
        self._watch = watch
        self._roster = roster
        self._alerts = alerts
        self._traffic = traffic

    def check(self, view: View, live: bool) -> list[Alert]:
        found, guard = self._watched(view), self._watch.guard
        self._roster.check(view, guard)
        news = announcing.findings(self._roster.experiments, self._alerts.firing, view.clock, live)
        found += guard.run("verdicts", partial(list[Finding], news)) or []
        return self._record(found, view)

    def check_skipped(self, view: View) -> list[Alert]:
        """For mature windows that maturity has leapt over. Experiments have no windows, and so miss nothing."""
        return self._record(self._watched(view), view)

    def reset_baseline(self, view: View, start: int | None, end: int | None) -> tuple[list[Alert], bool]:
        """Also whether some features are to get new bins. Raises UserError, having changed nothing."""
        baselines = self._watch.baselines
        outgrown = outgrown_features(view) if start is None and end is None else []
        accepted = reset(view, baselines, self._alerts.firing, start, end, bool(outgrown))
        ended = self._alerts.end(accepted, view.clock, "accepted")
        baselines.update(view)
        for feature in outgrown:
            feature.replaced = True
        return ended, bool(outgrown)

    def _watched(self, view: View) -> list[Finding]:
        self._watch.guard.run("baseline", partial(self._watch.baselines.update, view))
        return [*self._watch.check(view, self._alerts.firing)]

    def _record(self, findings: Iterable[Finding], view: View) -> list[Alert]:
        names = {code: view.codebook.versions[code].text for code in view.retired}
        retired = {names[code]: since for code, since in view.retired.items()}
        withdrawn = {names[code] for code in self._traffic.withdrawn(view.retired)}
        settled = DAWN if view.mature_until is None else view.mature_until
        return self._alerts.record(findings, view.clock, retired, settled, withdrawn)
