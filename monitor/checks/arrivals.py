"""NoPredictions, NoOutcomes, LateOutcomes and RejectedEvents: the events are not coming as they should."""

from collections.abc import Iterator

from monitor.checks.findings import AlertKey, Breach, Finding, Firing, Recovered
from monitor.checks.rejects import check_rejects, mishap_findings
from monitor.config.model import ModelSettings
from monitor.core.times import MAX_TIME, MIN_TIME, about, format_duration, iso
from monitor.windows.health import IngestHealth

NO_PREDICTIONS, NO_OUTCOMES = AlertKey("NoPredictions"), AlertKey("NoOutcomes")
LATE = AlertKey("LateOutcomes")
SLACK = 1.1
"""On `expect_every`, since a daily job does not end at the same minute each day."""
LATE_SHARE = 0.05


class Pipeline:
    def __init__(self, pulse: IngestHealth, settings: ModelSettings) -> None:
        self.ends_at = MAX_TIME
        """In a replay, the last prediction. The silence after it is only the end of the file."""
        self._pulse = pulse
        self._settings = settings
        self._timing = settings.timing

    @property
    def predictions_due(self) -> int:
        rhythm, every = self._pulse.predictions, self._settings.expect_every
        if every is not None:
            return max(rhythm.last, self._pulse.since) + round(every * SLACK)
        return MAX_TIME if rhythm.last == MIN_TIME else rhythm.last + rhythm.longest_silence(self._timing)

    @property
    def outcomes_due(self) -> int:
        """They are missed only if a prediction comes after this."""
        predictions, outcomes, labels = self._pulse.predictions, self._pulse.outcomes, self._settings.labels
        if predictions.last == MIN_TIME or not self._settings.expects_outcomes:
            return MAX_TIME
        if outcomes.last == MIN_TIME:
            return predictions.first + labels.wait
        # A gap in the predictions leaves one in their outcomes, up to `wait` later.
        began, ended = predictions.outage
        echo = ended - began if ended + labels.wait >= outcomes.last else 0
        return outcomes.last + outcomes.longest_silence(self._timing) + echo

    def outcomes_stopped(self, clock: int) -> bool:
        """On a backlog, predictions may have been read far ahead of the clock."""
        return min(self._pulse.predictions.last, clock) > self.outcomes_due

    def check(self, clock: int, firing: Firing) -> Iterator[Finding]:
        pulse, now = self._pulse, min(clock, self.ends_at)
        if now > self.predictions_due:
            yield Breach(NO_PREDICTIONS, clock, "critical", self._no_predictions(now))
        elif NO_PREDICTIONS in firing:
            yield Recovered(NO_PREDICTIONS, clock)
        if self.outcomes_stopped(clock):
            yield Breach(NO_OUTCOMES, clock, "warning", self._no_outcomes(now))
        elif NO_OUTCOMES in firing:
            yield Recovered(NO_OUTCOMES, clock)
        wait = format_duration(self._settings.labels.wait)
        late = f"outcomes came over {wait} after their prediction, and were left out. Look at the label feed, or raise"
        span, leniency = self._timing.resolve_after, self._settings.checks.tolerance_factor
        counts = pulse.late.recent(clock, span)
        yield from mishap_findings(LATE, counts, LATE_SHARE * leniency, clock, firing, f"{late} `labels.wait`.")
        yield from check_rejects(pulse.rejected, clock, span, leniency, firing)

    def _no_predictions(self, now: int) -> str:
        last = self._pulse.predictions.last
        since = self._pulse.since if last == MIN_TIME else last
        what = "No prediction has ever come" if last == MIN_TIME else "No prediction has come"
        return (
            f"{what} in the {about(now - since)} since {iso(since)}; a silence of over "
            f"{about(self.predictions_due - since)} is not normal. Look at the model's service and its producer."
        )

    def _no_outcomes(self, now: int) -> str:
        predictions, last = self._pulse.predictions, self._pulse.outcomes.last
        if last == MIN_TIME:
            return (
                f"No outcome has ever come, for {predictions.count:,} predictions since {iso(predictions.first)}. "
                "Until one does, only drift and traffic are checked."
            )
        return (
            f"No outcome has come in the {about(now - last)} since {iso(last)}, while predictions go on. "
            "Metric alerts are held. Look at the label feed."
        )
