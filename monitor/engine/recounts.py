"""Moves events from the status under which they were first counted to the status that a catch-up has given them.

An event of a removed model is rejected as `unknown_model`. Once the model is back and has read it, the report counts
that event as `accepted`, and no longer as rejected. A Prometheus counter may never fall, so there the event keeps its
first status. Either way it counts once.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from monitor.ingest.batch import Reject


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
        """Takes what became of a model's next events, and returns what must be taken off the counts for them.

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
