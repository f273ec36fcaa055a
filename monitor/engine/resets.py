"""Keeps what each reset of a model's baseline replaced, so that the reset can be undone.

A reset moves the baseline periods, frees their buckets, starts the ups and downs again, and may give features new bins.
The pipeline saves all of that here first. The earlier baseline's buckets stay pinned while the reset can be undone.
Times are on the model's clock, unless they are said to be event times.
"""

from dataclasses import dataclass, field

import msgspec

from monitor.baseline.placement import EarlierBaselines
from monitor.checks.runner import CheckMemories
from monitor.core.errors import UserError
from monitor.core.times import WEEK, iso
from monitor.join.features import Feature
from monitor.store.state import Documents, StateStore
from monitor.windows.buckets import Pin

DOCUMENT = "resets"
UNDO_WITHIN = WEEK
MAX_RESETS = 5
"""How many resets in a row can be undone. Each keeps a baseline's buckets."""
_PIN_PREFIX = "before reset "


@dataclass(frozen=True)
class Reset:
    """What readers see of a reset that can be undone."""

    number: int  # counts the model's resets from 1
    time: int
    incidents: tuple[str, ...]  # the incidents of the alerts that it ended

    @property
    def undo_until(self) -> int:
        return self.time + UNDO_WITHIN


class SavedReset(msgspec.Struct):
    reset: Reset
    baselines: EarlierBaselines
    checks: CheckMemories
    feature_codes: dict[str, int]  # as they were before the reset


@dataclass
class ResetsState:
    """The resets that can be undone, oldest first. This is a stored document."""

    count: int = 0
    saved: list[SavedReset] = field(default_factory=list)


class Resets:
    """One model's resets. `pins` are those of the model's buckets."""

    def __init__(self, store: StateStore, pins: dict[str, Pin]) -> None:
        self._state = store.load(DOCUMENT, ResetsState())
        self._pins = pins
        self._has_changed = False

    @property
    def latest(self) -> Reset | None:
        """The reset that would be undone next."""
        return self._state.saved[-1].reset if self._state.saved else None

    def add(
        self,
        time: int,
        incidents: tuple[str, ...],
        baselines: EarlierBaselines,
        checks: CheckMemories,
        feature_codes: dict[str, int],
    ) -> None:
        self._state.count += 1
        saved = SavedReset(Reset(self._state.count, time, incidents), baselines, checks, feature_codes)
        self._keep([*self._state.saved, saved][-MAX_RESETS:])

    def pop(self, number: int | None) -> SavedReset:
        """Removes and returns the latest reset. Raises UserError if there is none, or if it is not reset `number`."""
        if not (latest := self.latest):
            raise UserError("There is no reset to undo. A reset can be undone for 7 days.")
        if number not in (None, latest.number):
            raise UserError(
                f"Only the latest reset can be undone: number {latest.number} at {iso(latest.time)}, not {number}."
            )
        *earlier, saved = self._state.saved
        self._keep(earlier)
        return saved

    def clear(self) -> None:
        """Makes the resets final. After `forget`, the earlier baselines may rest on predictions that are gone."""
        if self._state.saved:
            self._keep([])

    def expire(self, confirmed: int) -> None:
        if self._state.saved and self._state.saved[0].reset.undo_until <= confirmed:
            self._keep([saved for saved in self._state.saved if saved.reset.undo_until > confirmed])

    def rewind(self, now: int) -> None:
        """Moves the resets' times back to `now`, after a wrong clock."""
        for saved in self._state.saved:
            saved.reset = Reset(saved.reset.number, min(saved.reset.time, now), saved.reset.incidents)
            self._has_changed = True

    def save(self) -> Documents:
        """Returns the document to store. It may be large, so it is returned only if it has changed."""
        has_changed, self._has_changed = self._has_changed, False
        return {DOCUMENT: self._state} if has_changed else {}

    def _keep(self, kept: list[SavedReset]) -> None:
        self._state.saved, self._has_changed = kept, True
        for name in [name for name in self._pins if name.startswith(_PIN_PREFIX)]:
            del self._pins[name]
        for saved in kept:
            self._pins |= {
                f"{_PIN_PREFIX}{saved.reset.number} {name}": pin for name, pin in saved.baselines.pins.items()
            }


def restore_bins(features: list[Feature], earlier_codes: dict[str, int]) -> None:
    """Gives each feature that a reset replaced its earlier bins again."""
    for earlier in earlier_codes.values():
        if features[earlier].replaced:
            identity = features[earlier].name, features[earlier].kind
            for code, feature in enumerate(features):
                if (feature.name, feature.kind) == identity and not feature.component:
                    feature.replaced = code != earlier
