"""Defines `Scope`, which says which of a model's predictions `forget` removes."""

from dataclasses import dataclass

from monitor.core.arrays import Array, Bools
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.join.records import hash_version


@dataclass(frozen=True)
class Scope:
    """The predictions with a timestamp from `start`, inclusive, to `end`, exclusive, of one version or of all."""

    start: int = MIN_TIME
    end: int = MAX_TIME
    version: str | None = None  # as the codebook spells it

    @property
    def has_period(self) -> bool:
        return (self.start, self.end) != (MIN_TIME, MAX_TIME)

    @property
    def version_hash(self) -> int | None:
        """The version as the join's records have it, or None for all versions."""
        return None if self.version is None else hash_version(self.version)

    def holds(self, records: Array, version_field: str = "version_hash") -> Bools:
        """Marks the records in the scope. They need the field `ts`, and a version's hash in `version_field`."""
        inside: Bools = (records["ts"] >= self.start) & (records["ts"] < self.end)
        return inside if self.version is None else inside & (records[version_field] == self.version_hash)
