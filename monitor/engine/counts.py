"""Counts the events by status, and the rejects by reason and by model.

A catch-up can give an event a new status. An event of a removed model is rejected as `unknown_model`. Once the model is
back and has read it, the report counts that event as `accepted`, and no longer as rejected. A Prometheus counter may
never fall, so there the event keeps its first status. Either way it counts once.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from monitor.alerting.alert import NO_MODEL
from monitor.ingest.batch import Reject

STATUSES = ("accepted", "duplicate", "late", "rejected", "skipped")


@dataclass
class Counts:
    """How many events got each status, and how many were rejected for each reason."""

    statuses: dict[str, int] = field(default_factory=lambda: dict.fromkeys(STATUSES, 0))
    reasons: dict[str, int] = field(default_factory=dict)

    def add(self, statuses: Mapping[str, int], rejects: Iterable[Reject] = ()) -> Self:
        for status, count in statuses.items():
            self.statuses[status] += count
        self.reasons = dict(Counter(self.reasons) + Counter(reject.reason for reject in rejects))
        return self

    def without(self, recounts: "Recounts") -> "Counts":
        statuses = {status: count - recounts.statuses.get(status, 0) for status, count in self.statuses.items()}
        return Counts(statuses, net(self.reasons, {}, recounts.reasons))


@dataclass
class Answer(Counts):
    """What became of the events of one HTTP request."""

    waiting: int = 0  # KServe responses that wait for their requests. Their rows get a status later


@dataclass
class Recounts:
    """What recounting has added to each status and each reject reason, net. This is a stored document."""

    statuses: dict[str, int] = field(default_factory=dict)
    reasons: dict[str, int] = field(default_factory=dict)
    owed: dict[str, dict[str, int]] = field(default_factory=dict)
    """By model and first reason, the recounted events that have no new status yet. `skipped` is such a reason too."""

    def expect(self, recounted: Mapping[tuple[str, str], int]) -> None:
        """Notes a batch's recounted events, which are given by model and first reason."""
        for (model, reason), count in recounted.items():
            self.owed[model] = net(self.owed.get(model, {}), {reason: count}, {})

    def settle(self, model: str, statuses: Mapping[str, int], rejects: Sequence[Reject]) -> "Recounts":
        """Records the new statuses of a model's next events, and returns their first statuses, to be subtracted.

        If only some of those events are recounted, it is not known which. The accepted ones are then taken first.
        """
        owed = self.owed.pop(model)
        added = _at_most(sum(owed.values()), Counter(statuses) + Counter(rejected=len(rejects)))
        first = _at_most(added.total(), owed)
        if left := net(owed, {}, first):
            self.owed[model] = left
        skipped = first.pop("skipped", 0)
        removed = Recounts({"skipped": skipped, "rejected": first.total()}, first)
        self.statuses = net(self.statuses, added, removed.statuses)
        self.reasons = net(self.reasons, Counter(reject.reason for reject in rejects[: added["rejected"]]), first)
        return removed


@dataclass(frozen=True)
class KeptReject:
    time: int | None  # by the wall clock; None in a replay
    reject: Reject


def rejects_by_model(rejects: Iterable[Reject], models: Collection[str]) -> dict[str, list[Reject]]:
    """Groups rejects by model.

    If exactly one model is configured, it also gets the rejects that name no known model. Otherwise those rejects are
    *unclaimed*, and are listed under NO_MODEL.
    """
    by_model, fallback = defaultdict(list), next(iter(models)) if len(models) == 1 else NO_MODEL
    for reject in rejects:
        by_model[reject.model or fallback].append(reject)
    return by_model


def _at_most(total: int, counts: Mapping[str, int]) -> Counter[str]:
    """Returns the counts cut down to a total, in the order of their keys: 5 of {a: 3, b: 4} is {a: 3, b: 2}."""
    taken = Counter[str]()
    for key in sorted(counts):
        taken[key] = min(counts[key], total - taken.total())
    return taken


def net(counts: Mapping[str, int], added: Mapping[str, int], removed: Mapping[str, int]) -> dict[str, int]:
    """Returns `counts` + `added` - `removed`, without the keys whose count is 0."""
    total = Counter(counts)
    total.update(added)
    total.subtract(removed)
    return {key: count for key, count in total.items() if count}
