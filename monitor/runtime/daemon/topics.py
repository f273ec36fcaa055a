"""What is stored about the Kafka topics besides their offsets: which they are, and what they lost."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from monitor.core.times import MIN_TIME, iso
from monitor.ingest.kafka.connection import SourceCheckpoint


@dataclass
class Topics:
    ids: dict[str, str] = field(default_factory=dict)
    lost: int = 0
    lost_at: int = MIN_TIME
    remade: dict[str, list[int]] = field(default_factory=dict)  # when each was found made anew

    @property
    def times_remade(self) -> int:
        return sum(map(len, self.remade.values()))

    def follow(self, bookmark: SourceCheckpoint, wall: int) -> None:
        for name, identity in bookmark.topic_ids.items():
            if self.ids.get(name) not in (None, "", identity):
                self.remade.setdefault(name, []).append(wall)
        self.lost_at = wall if bookmark.lost > self.lost else self.lost_at
        self.ids, self.lost = bookmark.topic_ids, bookmark.lost

    def notes(self) -> Iterator[str]:
        """For good, since the totals lack those events for good."""
        if self.lost:
            yield (
                f"Kafka deleted {self.lost:,} records before they were read, and no metric has them. "
                f"The latest loss was found at {iso(self.lost_at)}."
            )
        for name, times in self.remade.items():
            yield (
                f"The topic {name} was found deleted and made again at {iso(times[-1])}. "
                "Records of the old one that had not been read are lost, and cannot be counted."
            )
