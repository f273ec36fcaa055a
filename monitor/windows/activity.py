"""Tracks when each version of a model has served, to tell which versions are new, retired or rolled back.

Every accepted prediction is recorded here. The checks name a new version as a suspect, and alerting ends the alerts of
a retired version. Times are the predictions' own timestamps. A version is identified by its code in the codebook.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from monitor.core.arrays import Array
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.windows.removal import RemovedTraffic


@dataclass
class VersionSpan:
    """The times of one version's first and last prediction, and its pauses between them."""

    first: int
    last: int
    since: int  # when the version began to serve, or last came back after a pause
    # The second longest and the longest gap between predictions. The rules use the second longest, since the longest
    # may be the wait between a few trial requests and the real deployment.
    gaps: tuple[int, int] = (0, 0)


@dataclass
class VersionActivity:
    """The spans of all of a model's versions. This is a stored document."""

    versions: dict[int, VersionSpan] = field(default_factory=dict)
    earliest: int = MAX_TIME  # the model's first prediction, kept in case that prediction's version is removed

    @property
    def first(self) -> int:
        """The time of the model's first prediction, or MAX_TIME if it has had none."""
        return min([self.earliest, *(span.first for span in self.versions.values())])

    @property
    def last(self) -> int:
        """The time of the model's latest prediction, or MIN_TIME if it has had none."""
        return max((span.last for span in self.versions.values()), default=MIN_TIME)

    def record(self, predictions: Array, min_pause: int) -> None:
        """Extends the versions' spans with some predictions.

        A gap is a *pause* if it exceeds both `min_pause` and twice the second longest gap. A pause restarts `since`.
        """
        for version in np.unique(predictions["version"]).tolist():
            times = np.sort(predictions["ts"][predictions["version"] == version])
            first = int(times[0])
            span = self.versions.setdefault(version, VersionSpan(first, first, first))
            new = times[times > span.last]
            gaps = np.diff(new, prepend=span.last)
            second, longest = np.sort(np.append(gaps, span.gaps))[-2:].tolist()
            span.gaps = second, longest
            span.since = int(new[gaps > max(min_pause, 2 * second)].max(initial=span.since))
            span.first, span.last = min(span.first, first), max(span.last, int(times[-1]))

    def remove(self, versions: Collection[int]) -> None:
        self.earliest = self.first
        self.versions = {code: span for code, span in self.versions.items() if code not in versions}

    def forget(self, traffic: RemovedTraffic, versions_left: Collection[int]) -> None:
        """Shortens the spans to the predictions that a removal leaves. An end that moves is exact to a bucket."""
        self.versions = {code: span for code, span in self.versions.items() if code in versions_left}
        for code, span in self.versions.items():
            if traffic.version not in (0, code):
                continue
            left = traffic.left(version=code)
            if traffic.overlaps(span.first, span.first + 1):
                span.first = int(left[left >= traffic.end].min(initial=span.last))
            if traffic.overlaps(span.last, span.last + 1):
                span.last = int(left[left < traffic.first].max(initial=span.first))
            span.since = min(max(span.since, span.first), span.last)
        if not self.versions or (not traffic.version and traffic.overlaps(self.earliest, self.earliest + 1)):
            self.earliest = MAX_TIME

    def rewind(self, now: int) -> None:
        """Moves back to `now` the times that a wrong clock has put in the future."""
        for span in self.versions.values():
            span.first, span.last, span.since = min(span.first, now), min(span.last, now), min(span.since, now)

    @property
    def new_versions(self) -> dict[int, int]:
        """For each version but the model's first, the time since which it has been serving."""
        first = self.first
        return {code: span.since for code, span in self.versions.items() if span.first > first}

    def retired(self, clock: int, min_pause: int) -> dict[int, int]:
        """Returns the versions that have stopped serving while another goes on, with the time of their retirement.

        A version retires once the time since its last prediction exceeds both `min_pause` and twice its second longest
        gap. For example, a nightly batch model retires 48 hours after its last prediction.
        """
        ends = {code: span.last + max(min_pause, 2 * span.gaps[0]) for code, span in self.versions.items()}
        latest = min(self.last, clock)
        return {code: end for code, end in ends.items() if end < latest}

    def withdrawn(self, retired: Collection[int]) -> set[int]:
        """Returns the retired versions that are newer than some version that still serves, as after a rollback."""
        oldest = min((span.first for code, span in self.versions.items() if code not in retired), default=MAX_TIME)
        return {code for code in retired if self.versions[code].first > oldest}
