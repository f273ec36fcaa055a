"""RejectedEvents: for one model, and for the rejects that belong to none of several models."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from scipy.special import bdtrc

from monitor.checks.findings import AlertKey, Breach, Finding, Firing, Recovered
from monitor.ingest.batch import Reject
from monitor.ingest.parse import short_repr
from monitor.windows.health import RollingErrorRate

KEY = AlertKey("RejectedEvents")
TOLERATED_SHARE = 0.01
MIN_MISHAPS = 10
BY_CHANCE = 1e-6
MAX_NAMES = 3
UNKNOWN_MODEL = "unknown_model"


@dataclass
class RejectCounts:
    """A summary of some rejects, which is all that the alert needs of them."""

    reasons: Counter[str] = field(default_factory=Counter)
    names: Counter[str] = field(default_factory=Counter)  # of unknown models

    def add(self, rejects: Sequence[Reject]) -> "RejectCounts":
        self.reasons.update(reject.reason for reject in rejects)
        self.names.update(reject.unknown_model for reject in rejects if reject.unknown_model)
        self.names = Counter(dict(self.names.most_common(MAX_NAMES)))
        return self

    def note_in(self, rejected: RollingErrorRate, others: int, clock: int, span: int) -> None:
        """Records these rejects, and that many other events."""
        rejected.note(others + self.reasons.total(), self.reasons.total(), clock, span)
        for reason, _ in self.reasons.most_common(1):
            rejected.cause = f"{reason} ({', '.join(map(short_repr, self.names))})" if self.names else reason


@dataclass
class UnclaimedRejects:
    """The rejects of no known model. A model that is not configured is news however small its share of all events."""

    of_unknown_models: RollingErrorRate = field(default_factory=RollingErrorRate)
    others: RollingErrorRate = field(default_factory=RollingErrorRate)

    def note(self, counts: RejectCounts, others: int, clock: int, span: int) -> None:
        unknown = Counter({UNKNOWN_MODEL: counts.reasons[UNKNOWN_MODEL]})
        if unknown.total():
            RejectCounts(unknown, counts.names).note_in(self.of_unknown_models, 0, clock, span)
        RejectCounts(counts.reasons - unknown).note_in(self.others, others, clock, span)

    def check(self, clock: int, span: int, leniency: float, firing: Firing) -> Iterator[Finding]:
        _, unknown = self.of_unknown_models.recent(clock, span)
        found = list(check_rejects(self.others, clock, span, leniency, firing))
        if unknown >= MIN_MISHAPS:
            summary = (
                f"{unknown:,} of the latest events were rejected as {self.of_unknown_models.cause}: they name no "
                "configured model. Add the model, or correct its name. /v1/rejects has the latest, with their origin."
            )
            yield Breach(KEY, clock, "warning", summary)
        else:
            yield from (each for each in found if not (unknown and isinstance(each, Recovered)))


def check_rejects(
    rejected: RollingErrorRate, clock: int, span: int, leniency: float, firing: Firing
) -> Iterator[Finding]:
    what = f"events were rejected, most as {rejected.cause}. /v1/rejects has the latest, with their origin."
    return mishap_findings(KEY, rejected.recent(clock, span), TOLERATED_SHARE * leniency, clock, firing, what)


def mishap_findings(
    key: AlertKey, counts: tuple[int, int], share: float, clock: int, firing: Firing, what: str
) -> Iterator[Finding]:
    """Finds whether clearly more than `share` of some events went wrong. `counts` is (events, wrong ones)."""
    events, wrong = counts
    if wrong >= MIN_MISHAPS and bdtrc(wrong - 1, events, share) < BY_CHANCE:
        yield Breach(key, clock, "warning", f"{wrong:,} of the latest {events:,} {what}")
    elif key in firing and events and wrong <= events * share / 2:
        yield Recovered(key, clock)
