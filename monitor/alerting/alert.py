"""Defines an alert and its three states.

    pending --(the breach lasts for `for_duration`)--> firing --(it recovers, retires, ...)--> ended

Most breaches have no `for_duration`, and fire at once. A pending alert whose breach stops is forgotten. An ended alert
never fires again: a new breach of the same key makes a new alert with a new id. `tracker` makes these transitions.

The times of a model's alert are on that model's clock. The times of an alert about the daemon are on the wall clock.
"""

from collections.abc import Mapping
from math import isfinite
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from monitor.checks.findings import AlertKey, Breach, Change, Ending, Evidence, Suspect
from monitor.checks.suspects import NO_SUSPECT
from monitor.config.limits import AlertSeverity
from monitor.ingest.batch import text_hash

NO_MODEL = ""
"""The model of an alert about the daemon itself, such as `LowDiskSpace`."""


class PendingAlert(NamedTuple):
    """A breach that has not lasted long enough to fire. It has no id, and neither reports nor receivers see it."""

    key: AlertKey
    since: int  # the time of the first check that found the breach


class Values(Struct, frozen=True):
    """How far an alert's quantity has moved, from the check that fired it to the latest."""

    first: Change
    latest: Change
    worst: float
    announced_size: float  # the size when the alert fired, or when its incident was last found much worse
    window_end: int  # of the finding that brought `latest`

    @property
    def by_name(self) -> dict[str, float | None]:
        """The values under their names in the report and in payloads. `fired` is None if the quantity changed."""
        fired = self.first.now if self.first.quantity == self.latest.quantity else None
        return {"usual": self.latest.usual, "fired": fired, "now": self.latest.now, "worst": self.worst}


class Slice(Struct, frozen=True):
    """The rows with some values of one or two fields, which hold much of the loss that a drop has added."""

    where: tuple[Suspect, ...]  # each is a filter of the rows, written as `field=value`
    value: float  # the alert's metric on these rows, since the onset
    usual: float  # the same in the normal past
    share: float  # of the added loss, from 0 to 1
    traffic: float | None = None  # the share of the predictions since the onset
    usual_traffic: float | None = None

    @property
    def filters(self) -> dict[str, str]:
        return {each.field: each.value for each in self.where}


class Alert(Struct, frozen=True):
    """An alert that has fired. Its severity is fixed, while its summary, suspects and values follow the evidence."""

    id: str
    model: str
    key: AlertKey = field(name="subject")
    started: int
    severity: AlertSeverity
    summary: str
    suspects: tuple[Suspect, ...] = ()
    ended: int | None = None
    ending: Ending | None = None
    recovering_since: int | None = field(default=None, name="clear_since")
    """While the data looks normal again: the `window_end` of the first finding that showed a recovery."""
    window_end: int = field(default=0, name="until")
    """The exclusive end, in event time, of the data that the alert fired on."""
    size: float = 0
    """How large the drop or the drift was."""
    incident: str = ""
    """The id of the alert's incident. The tracker sets it when the alert fires."""
    values: Values | None = None
    causes: tuple[Suspect, ...] = ()
    """The suspects that clearly hold the added loss."""
    worsening: int = 0
    """Which of its incident's `worsenings` this alert last took part in, counted from 1. It is 0 for none."""
    slices: tuple[Slice, ...] = ()
    """Where the stored rows show the added loss to be, the worst slice first."""
    examples: tuple[str, ...] = ()
    """The ids of some predictions that went wrong. No notification, log or series may show them."""
    searched_until: int | None = None
    """The exclusive end, in event time, of the rows that were last searched for slices."""
    tags: dict[str, str] = {}
    """The model's tags. They follow the configuration until the alert's incident is over."""
    fired_tags: dict[str, str] = {}
    """The model's tags when the alert fired."""
    file: str | None = None
    """The included file that an alert about the configuration is about."""
    models: tuple[str, ...] = ()
    """The models of that file which have these tags. A receiver that matches one of them gets the alert."""

    @property
    def onset(self) -> int | None:
        """The event time at which the change began, if the alert's check estimates that."""
        return self.values.latest.onset if self.values else None

    @property
    def is_firing(self) -> bool:
        return self.ended is None

    @property
    def labels(self) -> dict[str, str]:
        """The labels that routes and silences match, and that notifications carry."""
        return self._own_labels | self.tags

    @property
    def fired_labels(self) -> dict[str, str]:
        """The labels of the alert's series. They never change, because Prometheus would take that for a new alert."""
        return self._own_labels | self.fired_tags

    @property
    def _own_labels(self) -> dict[str, str]:
        key = self.key
        labels = {
            "alert": key.name,
            "model": self.model,
            "version": key.version,
            "metric": key.metric,
            "feature": key.feature,
            "segment": key.segment,
            "value": key.value,
            "window": key.window,
            "severity": self.severity,
            "id": self.id,
            "experiment": key.experiment,
            "file": self.file,
        }
        return {name: text for name, text in labels.items() if text}

    def as_ended(self, time: int | None, ending: Ending | None) -> "Alert":
        return replace(self, ended=time, ending=ending)

    def with_evidence(self, evidence: Evidence, window_end: int) -> "Alert":
        values = _updated(self.values, evidence.change, window_end)
        alert = replace(self, summary=evidence.summary, suspects=evidence.suspects, causes=evidence.causes)
        return replace(alert, values=values).with_slices(self.slices)

    def with_slices(self, slices: tuple[Slice, ...]) -> "Alert":
        """Return the alert with these slices. If there are any, its summary no longer says that nothing stands out."""
        return replace(
            self, slices=slices, summary=self.summary.replace(f" {NO_SUSPECT}", "") if slices else self.summary
        )


def fire(model: str, breach: Breach, clock: int, tags: Mapping[str, str] | None = None) -> Alert:
    """Return the firing alert that a breach starts at the time `clock`, on a model that has these tags."""
    tags = dict(tags or breach.tags)
    return Alert(
        id=_alert_id(model, breach.key, clock, breach.window_end),
        model=model,
        key=breach.key,
        started=clock,
        severity=breach.severity,
        summary=breach.summary,
        suspects=breach.suspects,
        window_end=breach.window_end,
        size=breach.size,
        values=_updated(None, breach.change, breach.window_end),
        tags=tags,
        fired_tags=tags,
        file=breach.file,
        models=breach.models,
    )


def _updated(values: Values | None, change: Change | None, window_end: int) -> Values | None:
    """Return the values after a change. An undefined change is ignored, since JSON cannot store it."""
    if change is None or not isfinite(change.usual + change.now + change.size):
        return values
    change = Change(int(change.onset), float(change.usual), float(change.now), float(change.size), change.quantity)
    if values is None:
        return Values(change, change, change.now, change.size, window_end)
    # A drift can show best in another range of values at each check, and the shares of two ranges cannot be compared.
    earlier = [values.worst] if change.quantity == values.latest.quantity else []
    earlier += [values.first.now] if change.quantity == values.first.quantity else []
    direction = values.first if change.quantity == values.first.quantity else change
    worse = max if direction.now > direction.usual else min
    return replace(values, latest=change, worst=worse([*earlier, change.now]), window_end=window_end)


def _alert_id(model: str, key: AlertKey, started: int, window_end: int) -> str:
    """Derive an alert's id from what fired and when, so that reading the same events again gives the same id.

    Ids are public, so the format of the hashed text is hard-coded. Renaming a class or a field must not change it.
    """
    key_text = (
        f"Subject(name={key.name!r}, version={key.version!r}, metric={key.metric!r}, feature={key.feature!r}, "
        f"segment={key.segment!r}, value={key.value!r}, window={key.window!r}, rule={key.rule!r}, "
        f"experiment={key.experiment!r})"
    )
    return f"{text_hash(f'{model} {key_text} {started} {window_end}'):016x}"
