"""Delays, by 24 hours, an edit that shortens a setting and would therefore delete stored data or mature it early.

For example, after `retention: 90d` becomes `90m`, the model keeps 90 days of history for another 24 hours. A longer
value applies at once, and so does a return to the value from before the edit.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from monitor.config.model import ModelSettings
from monitor.core.times import UndoPeriod, format_duration
from monitor.store.state import StateStore
from monitor.windows.maturity import MaturityState

log = logging.getLogger(__name__)

# These names appear in the notes, and are also the stored keys.
WAIT, GRACE, MATURE_AFTER, RETENTION = "`labels.wait`", "`labels.grace`", "`labels.mature_after`", "`retention`"
LONGEST_WINDOW, KEEP_ROWS = "the longest window", "`rows.keep`"


@dataclass
class DelayedSetting:
    """One setting's configured and effective values. Each is a duration, or None for `mature_after: auto`."""

    configured: int | None
    in_force: int | None
    established: int | None  # the last value that stayed configured for a whole day
    undo: UndoPeriod = field(default_factory=UndoPeriod)


@dataclass
class DelayedSettings:
    """One model's delayed settings. Every `clock` argument is the model's confirmed clock."""

    by_name: dict[str, DelayedSetting] = field(default_factory=dict)

    def configure(self, model: str, settings: ModelSettings, learned_delay: int | None, clock: int) -> None:
        """Records the configured values. A longer value applies at once, and a shorter one after its undo period.

        `learned_delay` is the label delay that `mature_after: auto` resolves to, or None if it is not yet known.
        """
        for name, value in _values(settings).items():
            setting = self.by_name.setdefault(name, DelayedSetting(value, value, value))
            edited = value != setting.configured
            if edited:
                setting.configured, setting.undo = value, UndoPeriod()
            current = learned_delay if setting.in_force is None else setting.in_force
            # A delay that is still to be learned may turn out to be 0.
            wanted = (learned_delay or 0) if value is None else value
            is_shorter = current is not None and wanted < current
            if not is_shorter or value == setting.established or clock >= setting.undo.end:
                setting.in_force = value
            elif edited and not self._is_side_effect(name):
                log.warning("%s: %s", model, _describe(name, setting))

    def note_time(self, wall: int, clock: int) -> None:
        """Starts the undo period of each new edit, and marks a value as `established` once that period is over."""
        for setting in self.by_name.values():
            if setting.established != setting.configured:
                setting.undo.begin(wall)
                if setting.in_force == setting.configured and clock >= setting.undo.end:
                    setting.established = setting.configured

    def is_due(self, clock: int) -> bool:
        """Returns whether a delay is over, so that `configure` would put another value in force."""
        return any(
            setting.in_force != setting.configured and clock >= setting.undo.end for setting in self.by_name.values()
        )

    def applied_to(self, settings: ModelSettings) -> ModelSettings:
        """Returns a copy of the settings with the values that are in force."""
        values = _values(settings) | {name: setting.in_force for name, setting in self.by_name.items()}
        wait, mature_after = values[WAIT] or 0, values[MATURE_AFTER]
        labels = {"wait": wait, "grace": values[GRACE], "mature_after": mature_after and min(mature_after, wait)}
        rows = {} if values[KEEP_ROWS] == settings.keep_rows_for else {"keep": values[KEEP_ROWS]}
        sections = {"labels": settings.labels.model_copy(update=labels), "rows": settings.rows.model_copy(update=rows)}
        return settings.model_copy(update={**sections, "retention": values[RETENTION]})

    @property
    def longest_window(self) -> int:
        """The longest window to keep buckets for. A shorter window applies at once, but the old one's buckets stay."""
        return self.by_name[LONGEST_WINDOW].in_force or 0

    def notes(self) -> Iterator[str]:
        for name, setting in self.by_name.items():
            if setting.in_force != setting.configured and name != LONGEST_WINDOW and not self._is_side_effect(name):
                yield _describe(name, setting)

    def _is_side_effect(self, name: str) -> bool:
        """Says whether `name` is `rows.keep` while a setting from which its default is computed is delayed too.

        For example, shortening `labels.wait` also shortens the default `rows.keep`. The user made one edit, and so gets
        one note, on `labels.wait`.
        """
        sources = (self.by_name[each] for each in (WAIT, GRACE, LONGEST_WINDOW))
        return name == KEEP_ROWS and any(source.in_force != source.configured for source in sources)


def load_delayed_settings(store: StateStore, model: str, configured: ModelSettings, clock: int) -> DelayedSettings:
    """Loads a model's delayed settings, and compares them with the configured ones."""
    if configured.labels.absent == "negative":
        learned_delay: int | None = configured.labels.wait
    else:
        learned_delay = store.load("maturity", MaturityState()).learned
    delayed = store.load("delayed settings", DelayedSettings())
    delayed.configure(model, configured, learned_delay, clock)
    return delayed


def _values(settings: ModelSettings) -> dict[str, int | None]:
    labels = settings.labels
    return {
        WAIT: labels.wait,
        GRACE: labels.grace,
        MATURE_AFTER: labels.mature_after,
        RETENTION: settings.retention,
        LONGEST_WINDOW: settings.timing.longest,
        KEEP_ROWS: settings.keep_rows_for,
    }


def _describe(name: str, setting: DelayedSetting) -> str:
    old, new = ("auto" if at is None else format_duration(at) for at in (setting.in_force, setting.configured))
    return (
        f"{name} was shortened from {old} to {new}. Stored data is still kept as for {old} "
        f"{setting.undo.describe_end()}, so that the edit can still be undone."
    )
