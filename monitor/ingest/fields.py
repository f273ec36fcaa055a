"""Defines `FieldMapping`, which says where each field is in a model's events, according to the setting `fields`."""

from functools import cached_property

from monitor.config.fields import EVENT_FIELDS
from monitor.config.model import ModelSettings
from monitor.config.source import steps
from monitor.ingest.batch import Kind
from monitor.ingest.calls import ELEMENT
from monitor.ingest.envelopes import FORMATS_WITH_PATH, HEADERS, KEY, PATH
from monitor.ingest.parse import normalize
from monitor.ingest.paths import IN_MESSAGE, Cut, find_cuts, is_shared, leading_keys
from monitor.ingest.presence import PLAIN, UNSENT, Presence

INPUT_PARENTS = ("features", "segments")
"""The nested objects in which features and segments are looked for, before the event's top level."""
VALUE_PARENTS = ("values",)
"""The same for business values."""
OUTPUT_FIELDS = ("score", "prediction", "probabilities", "items")
INHERITED_FIELDS = ("id", "model", "version", "ts", "arm", "unit", "event_id", "outcome_ts", "retract")
"""Under `each`, an element that lacks one of these fields takes its message's, unless `fields` gives it a path."""
NEVER_ZERO = ("id", "unit", "event_id", "ts", "outcome_ts", "retract")
"""A plain Protobuf field at 0 counts as not set for these fields."""


class FieldMapping:
    """Says where each field is in a model's predictions, or in its outcomes."""

    def __init__(self, settings: ModelSettings, kind: Kind) -> None:
        self.kind = kind
        self._settings = settings
        self.source = settings.predictions if kind == "prediction" else settings.outcomes
        self.time = self.source.time or settings.time
        self.joins_by_unit = settings.labels.join_on == "unit"
        self._configured = {
            name: paths and tuple(map(self.own_path, paths))
            for name, paths in (settings.fields | self.source.fields).items()
            # A source with no elements, such as a reference file, has such a field under its own name.
            if self.source.each or not any(path.startswith(ELEMENT) for path in paths or ())
        }
        self.plain_paths = [*self.source.where, *filter(None, [settings.weight])]
        """The paths that settings other than `fields` name."""
        if kind == "prediction":
            self.plain_paths += settings.labels.possible_where
        self.plain_paths = list(map(self.own_path, self.plain_paths))
        self._all_paths = [*self.plain_paths, *(path for paths in self._configured.values() for path in paths or ())]
        # A path in a composite id stays available to other fields: with `id: [customer, ts]`, `ts` is still read.
        self._taken_paths = {paths[0] for paths in self._configured.values() if paths and len(paths) == 1}

    def own_path(self, path: str) -> str:
        """Return a path as this source reads it. Where a message is one event, `$message.id` is just `id`."""
        return path if self.source.has_rows else path.removeprefix(IN_MESSAGE)

    def inherits(self, name: str) -> bool:
        """Return whether an element that lacks a field takes the field of its message."""
        return bool(self.source.each) and name in INHERITED_FIELDS and not self.is_remapped(name)

    @cached_property
    def shared_paths(self) -> tuple[str, ...]:
        """The paths at which all rows of a call read the same value."""
        inherited = [IN_MESSAGE + name for name in INHERITED_FIELDS if self.inherits(name)]
        return (*inherited, *sorted(filter(is_shared, self._all_paths))) if self.source.has_rows else ()

    @cached_property
    def cuts(self) -> list[Cut]:
        """The places where a path takes one entry of a list that may be a batch.

        A batch shows in the outputs and the outcomes, so positional features are left alone. Where a message is split
        already, only the paths that lead back into it can cut a batch, and any field's may.
        """
        settings, paths = self._settings, {name: own[0] for name, own in self._configured.items() if own}
        if self.source.has_rows:
            paths = {name: path for name, path in paths.items() if path.startswith(IN_MESSAGE)}
            return [cut._replace(is_suspect=False) for cut in find_cuts(paths, self._all_paths) if cut.sibling_path]
        names = [*settings.ml_task.label_fields, *settings.values]
        if self.kind == "prediction":
            names = [*OUTPUT_FIELDS, *settings.ml_task.output_fields]
        paths = {name: path for name, path in paths.items() if name in names}
        return [] if self.source.each is False else list(find_cuts(paths, self._all_paths))

    @cached_property
    def where(self) -> dict[str, set[str | float]]:
        """The source's filter, with the allowed values in the form that `Columns.normalized` gives."""
        return {path: set(map(normalize, allowed)) for path, allowed in self.source.where.items()}

    def routes(self) -> set[tuple[str, ...]]:
        """Return the keys that lead to each value that decoding may read. A route ends where its path enters a list."""
        settings = self._settings
        inputs = [*settings.inputs, *settings.covariate_fields]
        outputs = [*settings.ml_task.output_fields, *(f"proba_{name}" for name in settings.classes)]
        names = [*EVENT_FIELDS, *outputs, *inputs, *settings.values]
        paths = [*self._all_paths, *(path for name in names for path in self.paths(name))]
        paths += [path for cut in self.cuts for path in (cut.list_path, cut.sibling_path) if path]
        nested = [(parent, name) for parent in INPUT_PARENTS for name in inputs]
        nested += [(parent, name) for parent in VALUE_PARENTS for name in (*EVENT_FIELDS, *settings.values)]
        flat = [(path,) for path in (*paths, *map(".".join, nested))]
        return {*flat, *nested, *(leading_keys(steps(path)) for path in paths)}

    @property
    def reads_key_or_headers(self) -> bool:
        """Whether decoding needs the key or the headers of a Kafka message."""
        return self.source.format in ("cloudevents", "kserve") or any(
            path.startswith((KEY, HEADERS)) for path in self._all_paths
        )

    @property
    def reads_path(self) -> bool:
        """Whether decoding needs the path of the file that a message is from."""
        is_named = any(PATH in (path, path.partition(".")[2]) for path in self._all_paths)
        return is_named or self.source.format in FORMATS_WITH_PATH

    @property
    def reads_key(self) -> bool:
        return any(path.startswith(KEY) for path in self._all_paths)

    def paths(self, name: str) -> tuple[str, ...]:
        """Return the paths of a field. Only a composite id or unit has more than one.

        A field has none if `fields` maps it to null, or if another field is mapped to its default path. With
        `fields: {score: prediction}`, for example, the field `prediction` has no path.
        """
        if name in self._configured:
            return self._configured[name] or ()
        return () if name in EVENT_FIELDS and name in self._taken_paths else (name,)

    def is_remapped(self, name: str) -> bool:
        """Return whether the setting `fields` gives the field a path of its own, or ignores it."""
        return name in self._configured

    @cached_property
    def outcome_fields(self) -> tuple[str, ...]:
        """The fields that hold an outcome's label and business values. A prediction may have them inline."""
        labels = self._settings.ml_task.label_fields
        return (*(labels if self.kind == "outcome" else labels[:1]), *self._settings.values)

    def counts_as_missing(self, name: str) -> tuple[Presence, ...]:
        """Return when a plain Protobuf field counts as missing, although it has a value.

        On a prediction, a plain label of 0 may be unknown or negative. Reading only the other values would keep just
        the positives, so the field is ignored. It is read if a missing outcome means 0 anyway, or if the source's
        `fields` names it.
        """
        if name in NEVER_ZERO:
            return (Presence.ZERO,)
        if self.kind == "outcome" or name not in self.outcome_fields or name in self.source.fields:
            return ()
        if value := self._settings.values.get(name):
            return UNSENT if value.absent == "zero" or value.combine == "sum" else PLAIN
        return UNSENT if self._settings.labels.absent == "negative" else PLAIN
