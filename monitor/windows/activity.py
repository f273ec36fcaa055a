"""When each version of a model has been sending."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from monitor.core.arrays import Array
from monitor.core.times import MAX_TIME, MIN_TIME


@dataclass
class VersionSpan:
    first: int
    last: int
    since: int  # when it last came back
    gaps: tuple[int, int] = (0, 0)  # the second longest and the longest: one alone may be that after a trial


@dataclass
class VersionActivity:
    """By the predictions' own times."""

    versions: dict[int, VersionSpan] = field(default_factory=dict)
    earliest: int = MAX_TIME  # the first prediction of the versions that were removed

    @property
    def first(self) -> int:
        return min([self.earliest, *(presence.first for presence in self.versions.values())])

    @property
    def last(self) -> int:
        return max((presence.last for presence in self.versions.values()), default=MIN_TIME)

    def note(self, predictions: Array, at_least: int) -> None:
        for version in np.unique(predictions["version"]).tolist():
            times = np.sort(predictions["ts"][predictions["version"] == version])
            first = int(times[0])
            presence = self.versions.setdefault(version, VersionSpan(first, first, first))
            new = times[times > presence.last]
            gaps = np.diff(new, prepend=presence.last)
            second, longest = np.sort(np.append(gaps, presence.gaps))[-2:].tolist()
            presence.gaps = second, longest
            presence.since = int(new[gaps > max(at_least, 2 * second)].max(initial=presence.since))
            presence.first, presence.last = min(presence.first, first), max(presence.last, int(times[-1]))

    def remove(self, versions: Collection[int]) -> None:
        self.earliest = self.first
        self.versions = {code: seen for code, seen in self.versions.items() if code not in versions}

    def rewind(self, now: int) -> None:
        for seen in self.versions.values():
            seen.first, seen.last, seen.since = min(seen.first, now), min(seen.last, now), min(seen.since, now)

    @property
    def newcomers(self) -> dict[int, int]:
        """Since when each version but the first has been serving."""
        first = self.first
        return {code: seen.since for code, seen in self.versions.items() if seen.first > first}

    def withdrawn(self, retired: Collection[int]) -> set[int]:
        """Those of the retired versions that gave way to an older one."""
        oldest = min((seen.first for code, seen in self.versions.items() if code not in retired), default=MAX_TIME)
        return {code for code in retired if self.versions[code].first > oldest}

    def retired(self, clock: int, at_least: int) -> dict[int, int]:
        """Since when versions have been silent, while another served, for far longer than they usually are."""
        ends = {code: seen.last + max(at_least, 2 * seen.gaps[0]) for code, seen in self.versions.items()}
        latest = min(self.last, clock)
        return {code: end for code, end in ends.items() if end < latest}
