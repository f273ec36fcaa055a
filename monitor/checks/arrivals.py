"""The checks behind NoPredictions, NoOutcomes, LateOutcomes and RejectedEvents: events are not arriving as they should.

These checks read a model's `IngestHealth`, and need no baseline and no window. Their times are times of arrival, on the
model's clock. When there are several models, the engine also runs `UnclaimedRejects`, for the rejected events that
belong to none of them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from scipy.special import bdtrc

from monitor.checks.base import CheckContext, CheckResult
from monitor.checks.findings import AlertKey, Breach, Finding, Firing, Recovered
from monitor.config.model import ModelSettings
from monitor.core.times import MAX_TIME, MIN_TIME, about, format_duration, iso
from monitor.ingest.batch import Reject
from monitor.ingest.parse import short_repr
from monitor.windows.health import IngestHealth, RollingErrorRate
from monitor.windows.view import ModelView

NO_PREDICTIONS, NO_OUTCOMES = AlertKey("NoPredictions"), AlertKey("NoOutcomes")
LATE_OUTCOMES, REJECTED_EVENTS = AlertKey("LateOutcomes"), AlertKey("RejectedEvents")
EXPECT_EVERY_SLACK = 1.1
"""Multiplies `expect_every`, since a daily job does not end at the same minute each day."""
BLOCKING_SILENCE_FACTOR = 4
"""Multiplies the outcomes' longest silence if the model blocks what it flags, since a better version gets far fewer."""
TOLERATED_LATE_SHARE, TOLERATED_REJECTED_SHARE = 0.05, 0.01
MAX_TOLERATED_LATE_SHARE = 0.8
"""More late outcomes than this never become usual, since hardly any label is left."""
MIN_ERRORS = 10
"""Fewer late or rejected events than this raise no alert, whatever their share."""
MAX_P_VALUE = 1e-6
"""The error rate is too high if, at the tolerated rate, so many errors would have a probability below this."""
MAX_NAMED_MODELS = 3
"""How many unknown models an alert names."""
UNKNOWN_MODEL = "unknown_model"
"""The reason for rejecting an event that names no configured model."""


@dataclass(frozen=True)
class ArrivalCheck:
    """Raises the four alerts for one model."""

    name = "pipeline"

    last_prediction: int = MAX_TIME  # in a replay, the silence after this time is only the end of the file

    def evaluate(self, view: ModelView, context: CheckContext[Any]) -> CheckResult[Any]:
        disabled = view.settings.checks.disable
        return CheckResult([each for each in self._findings(view, context.firing) if each.key.name not in disabled])

    def _findings(self, view: ModelView, firing: Firing) -> Iterator[Finding]:
        health, settings, clock = view.health, view.settings, view.clock
        now, due = min(clock, self.last_prediction), predictions_due(health, settings)
        if now > due:
            yield Breach(NO_PREDICTIONS, clock, "critical", _no_predictions_summary(health, now, due))
        elif NO_PREDICTIONS in firing:
            yield Recovered(NO_PREDICTIONS, clock)
        if outcomes_have_stopped(view):
            yield Breach(NO_OUTCOMES, clock, "warning", _no_outcomes_summary(health, now))
        elif NO_OUTCOMES in firing:
            yield Recovered(NO_OUTCOMES, clock)
        yield from _judge_late_outcomes(view, firing)
        yield from _judge_rejects(health.rejected, settings.checks.tolerance_factor, clock, firing)


def predictions_due(health: IngestHealth, settings: ModelSettings) -> int:
    """Returns the time after which NoPredictions fires, unless another prediction arrives."""
    predictions = health.predictions
    if settings.expect_every is not None:
        return max(predictions.last, health.since) + round(settings.expect_every * EXPECT_EVERY_SLACK)
    return MAX_TIME if predictions.last == MIN_TIME else predictions.last + predictions.max_silence(settings.timing)


def max_outcome_silence(view: ModelView) -> int:
    return view.health.outcomes.max_silence(view.timing) * (BLOCKING_SILENCE_FACTOR if view.blocks else 1)


def outcomes_have_stopped(view: ModelView) -> bool:
    """Says whether predictions have gone on past the time by which another outcome was due."""
    predictions, outcomes, wait = view.health.predictions, view.health.outcomes, view.settings.labels.wait
    if predictions.last == MIN_TIME or not view.settings.expects_outcomes:
        return False
    if outcomes.last == MIN_TIME:
        due = predictions.first + wait
    else:
        due = outcomes.last + max_outcome_silence(view)
        # A gap in the predictions leaves a gap in their outcomes, up to `wait` later.
        began, ended = predictions.outage
        if ended + wait >= outcomes.last:
            due += ended - began
    # On a backlog, predictions may have been read far ahead of the clock.
    return min(predictions.last, view.clock) > due


def _no_predictions_summary(health: IngestHealth, now: int, due: int) -> str:
    last = health.predictions.last
    since = health.since if last == MIN_TIME else last
    what = "No prediction has ever come" if last == MIN_TIME else "No prediction has come"
    return (
        f"{what} in the {about(now - since)} since {iso(since)}; a silence of over "
        f"{about(due - since)} is not normal. Look at the model's service and its producer."
    )


def _no_outcomes_summary(health: IngestHealth, now: int) -> str:
    predictions, last = health.predictions, health.outcomes.last
    if last == MIN_TIME:
        return (
            f"No outcome has ever come, for {predictions.count:,} predictions since {iso(predictions.first)}. "
            "Until one does, only drift and traffic are checked."
        )
    return (
        f"No outcome has come in the {about(now - last)} since {iso(last)}, while predictions go on. Metric alerts "
        "are on hold until outcomes resume. Look at the label feed."
    )


def _judge_late_outcomes(view: ModelView, firing: Firing) -> Iterator[Finding]:
    """Fires if clearly more outcomes are late than is tolerated, and their odds are twice the usual ones too.

    Some labels have a long tail of delays, as the cancellations of bookings do. Such a tail is announced for a week,
    and is then usual. If 20% of outcomes are usually late, the alert next fires at over 33%.
    """
    health, timing, clock, settings = view.health, view.timing, view.clock, view.settings
    tolerated = TOLERATED_LATE_SHARE * settings.checks.tolerance_factor
    usual = health.late_by_day.usual(clock, timing, MIN_ERRORS)
    events, errors = health.late.totals
    if _is_clearly_over(health.late, max(tolerated, min(2 * usual / (1 + usual), MAX_TOLERATED_LATE_SHARE))):
        summary = (
            f"{errors:,} of the latest {events:,} outcomes came over {format_duration(settings.labels.wait)} after "
            "their prediction, and were left out. Look at the label feed, or raise `labels.wait`."
        )
        yield Breach(LATE_OUTCOMES, clock, "warning", summary)
    elif (alert := firing.get(LATE_OUTCOMES)) and events and errors <= events * MAX_TOLERATED_LATE_SHARE:
        if errors <= events * max(tolerated / 2, health.late_by_day.usual(alert.window_end, timing, MIN_ERRORS)):
            yield Recovered(LATE_OUTCOMES, clock)
        elif clock - alert.window_end >= timing.week:
            yield Recovered(LATE_OUTCOMES, clock, ending="persisted")


def _judge_rejects(rate: RollingErrorRate, tolerance_factor: float, clock: int, firing: Firing) -> Iterator[Finding]:
    """Fires if clearly more than the tolerated share of events was rejected, and recovers at half of that share."""
    tolerated = TOLERATED_REJECTED_SHARE * tolerance_factor
    events, errors = rate.totals
    if _is_clearly_over(rate, tolerated):
        summary = (
            f"{errors:,} of the latest {events:,} events were rejected, most as {rate.cause}. /v1/rejects lists "
            "recent rejects and where they came from."
        )
        yield Breach(REJECTED_EVENTS, clock, "warning", summary)
    elif REJECTED_EVENTS in firing and events and errors <= events * tolerated / 2:
        yield Recovered(REJECTED_EVENTS, clock)


def _is_clearly_over(rate: RollingErrorRate, share: float) -> bool:
    events, errors = rate.totals
    return errors >= MIN_ERRORS and bool(bdtrc(errors - 1, events, share) < MAX_P_VALUE)


@dataclass
class RejectCounts:
    """A summary of some rejected events, which is all that RejectedEvents needs of them."""

    reasons: Counter[str] = field(default_factory=Counter)
    names: Counter[str] = field(default_factory=Counter)  # the commonest of the unknown models that the events named

    def add(self, rejects: Sequence[Reject]) -> "RejectCounts":
        self.reasons.update(reject.reason for reject in rejects)
        self.names.update(reject.unknown_model for reject in rejects if reject.unknown_model)
        self.names = Counter(dict(self.names.most_common(MAX_NAMED_MODELS)))
        return self

    @property
    def total(self) -> int:
        return self.reasons.total()

    @property
    def cause(self) -> str:
        """The commonest reason, with the names of any unknown models. It is empty if nothing was rejected."""
        if not self.reasons:
            return ""
        ((reason, _),) = self.reasons.most_common(1)
        return f"{reason} ({', '.join(map(short_repr, self.names))})" if self.names else reason


@dataclass
class UnclaimedRejects:
    """The recent rejects that belong to no known model. This is a stored document, and goes by the wall clock.

    Events of a model that is not configured raise an alert however small their share of all events is.
    """

    of_unknown_models: RollingErrorRate = field(default_factory=RollingErrorRate)
    others: RollingErrorRate = field(default_factory=RollingErrorRate)

    def record(self, rejects: RejectCounts, other_events: int, wall: int, span: int) -> None:
        """Counts some rejects, and `other_events` events besides them. `span` is how long they are to be remembered."""
        unknown = RejectCounts(Counter({UNKNOWN_MODEL: rejects.reasons[UNKNOWN_MODEL]}), rejects.names)
        if unknown.total:
            self.of_unknown_models.record(unknown.total, unknown.total, wall, span, unknown.cause)
        rest = RejectCounts(rejects.reasons - unknown.reasons)
        self.others.record(other_events + rest.total, rest.total, wall, span, rest.cause)

    def evaluate(self, wall: int, tolerance_factor: float, firing: Firing) -> list[Finding]:
        _, unknown = self.of_unknown_models.totals
        if unknown >= MIN_ERRORS:
            summary = (
                f"{unknown:,} of the latest events were rejected as {self.of_unknown_models.cause}: they name no "
                "configured model. Add the model, or correct its name. /v1/rejects lists recent rejects and where "
                "they came from."
            )
            return [Breach(REJECTED_EVENTS, wall, "warning", summary)]
        findings = _judge_rejects(self.others, tolerance_factor, wall, firing)
        return [finding for finding in findings if not (unknown and isinstance(finding, Recovered))]

    def expire(self, wall: int, span: int) -> None:
        """Forgets the events older than `span`. Call it after `evaluate`."""
        self.of_unknown_models.expire(wall, span)
        self.others.expire(wall, span)
