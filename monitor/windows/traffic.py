"""When each version of a model has been sending."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from monitor.arrays import Array
from monitor.times import DAWN, FOREVER


@dataclass
class Presence:
    first: int
    last: int
    longest_gap: int = 0


@dataclass
class Traffic:
    """By the predictions' own times."""

    versions: dict[int, Presence] = field(default_factory=dict)

    @property
    def first(self) -> int:
        return min((presence.first for presence in self.versions.values()), default=FOREVER)

    @property
    def last(self) -> int:
        return max((presence.last for presence in self.versions.values()), default=DAWN)

    def note(self, predictions: Array) -> None:
        for version in np.unique(predictions["version"]).tolist():
            times = np.sort(predictions["ts"][predictions["version"] == version])
            presence = self.versions.setdefault(version, Presence(int(times[0]), int(times[0])))
            gaps = np.diff(times[times > presence.last], prepend=presence.last)
            presence.longest_gap = max(presence.longest_gap, int(gaps.max(initial=0)))
            presence.first, presence.last = min(presence.first, int(times[0])), max(presence.last, int(times[-1]))

    def withdrawn(self, retired: Collection[int]) -> set[int]:
        """Those of the retired versions that gave way to an older one."""
        oldest = min((seen.first for code, seen in self.versions.items() if code not in retired), default=FOREVER)
        return {code for code in retired if self.versions[code].first > oldest}

    def retired(self, clock: int, at_least: int) -> dict[int, int]:
        """Since when versions have been silent, while another served, for far longer than they ever were before."""
        ends = {code: seen.last + max(at_least, 2 * seen.longest_gap) for code, seen in self.versions.items()}
        return {code: end for code, end in ends.items() if end < min(self.last, clock)}
