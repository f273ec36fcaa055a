"""Delays the settings whose shortening would delete stored data or make it mature.

For example, after `retention: 90d` becomes `90m`, the model keeps 90 days of history for another 24 hours. A longer
value applies at once, and so does a return to the value from before the edit.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from monitor.config.model import ModelSettings
from monitor.core.times import UndoPeriod, format_duration

log = logging.getLogger(__name__)

WAIT, GRACE, MATURE_AFTER, RETENTION = "`labels.wait`", "`labels.grace`", "`labels.mature_after`", "`retention`"
LONGEST_WINDOW = "the longest window"


@dataclass
class DelayedSetting:
    """Each value is a duration, or None for `mature_after: auto`."""

    configured: int | None
    in_force: int | None
    established: int | None  # the last value that stayed configured for a whole day
    undo: UndoPeriod = field(default_factory=UndoPeriod)


@dataclass
class DelayedSettings:
    by_name: dict[str, DelayedSetting] = field(default_factory=dict)

    def configure(self, model: str, settings: ModelSettings, learned_delay: int | None, clock: int) -> None:
        """Takes in the configured values. `learned_delay` is what `mature_after: auto` stands for, if that is known."""
        for name, value in _values(settings).items():
            each = self.by_name.setdefault(name, DelayedSetting(value, value, value))
            edited = value != each.configured
            if edited:
                each.configured, each.undo = value, UndoPeriod()
            current = learned_delay if each.in_force is None else each.in_force
            # A delay that is still to be learned may turn out to be 0.
            wanted = (learned_delay or 0) if value is None else value
            is_shorter = current is not None and wanted < current
            if not is_shorter or value == each.established or clock >= each.undo.end:
                each.in_force = value
            elif edited:
                log.warning("%s: %s", model, _describe(name, each))

    def note_time(self, wall: int, clock: int) -> None:
        for each in self.by_name.values():
            if each.established != each.configured:
                each.undo.begin(wall)
                if each.in_force == each.configured and clock >= each.undo.end:
                    each.established = each.configured

    def is_due(self, clock: int) -> bool:
        """Whether a delay is over, so that `configure` would put another value in force."""
        return any(each.in_force != each.configured and clock >= each.undo.end for each in self.by_name.values())

    def applied_to(self, settings: ModelSettings) -> ModelSettings:
        """The settings with the values that are in force."""
        values = _values(settings) | {name: each.in_force for name, each in self.by_name.items()}
        wait, mature_after = values[WAIT] or 0, values[MATURE_AFTER]
        labels = {"wait": wait, "grace": values[GRACE], "mature_after": mature_after and min(mature_after, wait)}
        return settings.model_copy(
            update={"labels": settings.labels.model_copy(update=labels), "retention": values[RETENTION]}
        )

    @property
    def longest_window(self) -> int:
        """A shorter window applies at once, but the buckets that the longer one needs are kept."""
        return self.by_name[LONGEST_WINDOW].in_force or 0

    def notes(self) -> Iterator[str]:
        for name, each in self.by_name.items():
            if each.in_force != each.configured and name != LONGEST_WINDOW:
                yield _describe(name, each)


def _values(settings: ModelSettings) -> dict[str, int | None]:
    labels = settings.labels
    return {
        WAIT: labels.wait,
        GRACE: labels.grace,
        MATURE_AFTER: labels.mature_after,
        RETENTION: settings.retention,
        LONGEST_WINDOW: settings.timing.longest,
    }


def _describe(name: str, setting: DelayedSetting) -> str:
    old, new = ("auto" if each is None else format_duration(each) for each in (setting.in_force, setting.configured))
    return (
        f"{name} was shortened from {old} to {new}. What is stored is kept as "
        f"under {old} {setting.undo.describe_end()}, so that the edit can still be undone."
    )
