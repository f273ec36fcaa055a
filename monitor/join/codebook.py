"""Keeps the small integer codes that replace a model's names in its records and cells.

There are codes for versions, segment fields and their values, features, business values and past settings. A code must
keep its meaning for as long as stored data uses it, so the codebook is stored with that data. It also rejects settings
under which the stored sums would change their meaning.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from monitor.config.model import ModelSettings
from monitor.core.arrays import Ints
from monitor.core.errors import UserError
from monitor.core.times import format_duration
from monitor.join.dictionary import Dictionary, DictState
from monitor.join.features import MAX_STORED_FEATURES, OUTPUT, Feature
from monitor.join.raw_inputs import RawInputs
from monitor.stats.projection import COMPONENTS
from monitor.store.state import Documents, StateStore
from monitor.tasks.base import ReferenceGroups
from monitor.tasks.custom import MAX_DEFINITIONS
from monitor.tasks.definitions import Definition
from monitor.tasks.quantiles import MAX_LEVEL_SETS, level_sets

MAX_VALUES = 256
"""A business value's code is one byte. Values that were removed keep their codes, and so count too."""
_FIXED_IF_ABSENT = {"labels.join_on": "id", "labels.applies_to": "all"}
"""The values of these settings in a state that was stored before they existed."""


@dataclass(frozen=True)
class SettingsVersion:
    """The settings that a prediction was read under. A correction subtracts its old cells under the same settings."""

    wait: int
    cutoffs: tuple[int, ...]  # a ranking's `k`
    values: tuple[int, ...]  # the codes of the configured business values
    counts_ages: bool = False  # whether its labels are counted by age too
    has_labels_by_output: bool = False  # whether its labels are counted by `Task.add_labels_by_output` too
    sums_by_unit: bool = False  # whether its predictions add to UNIT_SUMS, which earlier releases did not keep
    fairness_fields: tuple[int, ...] = ()  # the codes of the segment fields whose groups are counted by unit
    custom_metrics: tuple[int, ...] = ()  # the codes of the definitions of its `metrics`
    levels: tuple[int, ...] = ()  # a forecast's quantiles


@dataclass(frozen=True)
class StoredValue:
    """The definition of a business value, which cannot change once it has sums."""

    name: str
    summed: bool
    zero_if_absent: bool


class StoredSchema(msgspec.Struct):
    """Everything that a model has ever been configured with. Each list only grows, and an entry's index is its code."""

    fixed: dict[str, str]  # the settings that can never change
    segment_fields: list[str] = []
    values: list[StoredValue] = []
    settings_versions: list[SettingsVersion] = msgspec.field(default_factory=list, name="epochs")
    features: list[Feature] = []
    experiment_slots: int = 0  # the most experiments that have run at once
    weighted: bool = False  # whether `weight` was ever set
    marks_unlabellable: bool = False  # whether `labels.possible_where` was ever set
    covariate_fields: list[str] = []
    definitions: list[Definition] = []  # of custom metrics. An edited metric gets a new entry


class Codebook:
    """Loads a model's codes, and extends them for what is new in the settings.

    `experiments` is how many experiments need a slot in each prediction. Raises UserError if the stored sums cannot be
    continued under these settings.
    """

    def __init__(self, model: str, settings: ModelSettings, store: StateStore, experiments: int) -> None:
        self.settings = settings
        fixed = _fixed_settings(settings)
        self._schema = schema = store.load("shape", StoredSchema(fixed))
        self.values, self.value_codes = schema.values, _value_codes(schema.values, settings)
        self.features, self.feature_codes = schema.features, _feature_codes(schema.features, settings)
        self.definitions, self.custom_codes = schema.definitions, _custom_codes(schema.definitions, settings)
        self.embedding_codes = {name: self.codes_of(name) for name in settings.embeddings}
        changed = [*_conflicts(schema, fixed, [name for name in settings.values if name not in self.value_codes])]
        # The history has today's levels once, whether or not they are stored yet, since it is part of each fit's key.
        all_levels = [*(version.levels for version in schema.settings_versions), settings.ml_task.levels]
        level_history = tuple(dict.fromkeys(filter(None, all_levels)))
        if len(level_sets(level_history)) > MAX_LEVEL_SETS:
            changed.append(f"it would have more than {MAX_LEVEL_SETS:,} sets of `quantiles`, counting earlier ones")
        if changed:
            raise UserError(
                f"The stored metrics of the model {model} cannot be continued: {'; '.join(changed)}. "
                "Change that back, or start afresh with another model name or `state` folder."
            )

        custom = tuple(each._replace(code=self.custom_codes[each.name]) for each in settings.ml_task.custom)
        self.task = settings.ml_task
        """The model's task, with the codes under which its sums are stored."""
        if custom or level_history:
            self.task = replace(self.task, custom=custom, level_history=level_history)

        schema.segment_fields += [name for name in settings.segments if name not in schema.segment_fields]
        current = SettingsVersion(
            wait=settings.labels.wait,
            cutoffs=settings.k,
            values=tuple(self.value_codes.values()),
            counts_ages=settings.ml_task.has_positive_class,
            has_labels_by_output=True,
            sums_by_unit=True,
            fairness_fields=tuple(sorted(map(schema.segment_fields.index, settings.fairness))),
            custom_metrics=tuple(sorted(set(self.custom_codes.values()))),
            levels=settings.ml_task.levels,
        )
        if current not in schema.settings_versions:
            schema.settings_versions.append(current)
        schema.experiment_slots = self.experiment_slots = max(schema.experiment_slots, experiments)
        schema.weighted = self.weighted = schema.weighted or settings.weight is not None
        schema.marks_unlabellable |= bool(settings.labels.possible_where)
        self.marks_unlabellable = schema.marks_unlabellable
        self.settings_versions = schema.settings_versions
        self.settings_version = schema.settings_versions.index(current)
        self.segment_fields = schema.segment_fields
        schema.covariate_fields += [name for name in settings.covariate_fields if name not in schema.covariate_fields]
        self.raw_inputs = RawInputs(schema.covariate_fields, schema.definitions)
        self.versions = Dictionary(store.load("versions", DictState()))
        self.segments = Dictionary(store.load("segments", DictState()))

    def codes_of(self, name: str) -> range:
        """Returns a feature's code, followed by those of its components if it is an embedding."""
        code = self.feature_codes[name]
        return range(code, code + 1 + (len(COMPONENTS) if self.features[code].kind == "embedding" else 0))

    def code_of(self, definition: Definition) -> int:
        """Returns the code of a custom metric's definition, which must have been configured at some time."""
        return next(code for code, stored in enumerate(self.definitions) if stored.means_the_same(definition))

    @property
    def waits(self) -> Ints:
        """The `wait` of each settings version, by its code."""
        return np.array([version.wait for version in self.settings_versions])

    @property
    def reference_groups(self) -> ReferenceGroups:
        """The code of each value of the `fairness` fields, with that of its reference group."""
        if not (fairness := self.settings.fairness):
            return ()
        references = {field: self.segments.code(field, group) or 0 for field, group in fairness.items()}
        return tuple(
            (code, references[entry.field]) for code, entry in self.segments.items() if entry.field in fairness
        )

    @property
    def documents(self) -> Documents:
        return {"shape": self._schema, "versions": self.versions.state, "segments": self.segments.state}

    def reload(self, store: StateStore) -> None:
        """Loads the codes and bins that other processes have stored. It updates the objects that the stages share."""
        self.versions.replace_with(store.reload("versions", DictState))
        self.segments.replace_with(store.reload("segments", DictState))
        for feature, stored in zip(self.features, store.reload("shape", StoredSchema).features, strict=True):
            vars(feature).update(vars(stored))


def _fixed_settings(settings: ModelSettings) -> dict[str, str]:
    """Returns the settings on which the meaning of the stored sums depends."""
    return {
        "task": settings.task or "none",
        "classes": str(list(settings.classes)),
        "scores": str(settings.scores),
        "bucket": format_duration(settings.timing.bucket),
        "labels.absent": settings.labels.absent,
        "labels.join_on": settings.labels.join_on,
        "labels.applies_to": settings.labels.applies_to,
    }


def _value_codes(stored: list[StoredValue], settings: ModelSettings) -> dict[str, int]:
    """Appends new values to `stored`, and returns the codes by name. A value that was redefined gets no code."""
    wanted = [StoredValue(name, spec.combine == "sum", spec.zero_if_absent) for name, spec in settings.values.items()]
    known = {value.name for value in stored}
    stored += [value for value in wanted if value.name not in known]
    return {value.name: stored.index(value) for value in wanted if value in stored}


def _custom_codes(stored: list[Definition], settings: ModelSettings) -> dict[str, int]:
    """Appends new definitions to `stored`, and returns the codes by name. A renamed metric keeps its code."""
    codes = {}
    for name, definition in settings.definitions.items():
        codes[name] = next((code for code, old in enumerate(stored) if old.means_the_same(definition)), len(stored))
        if codes[name] == len(stored):
            stored.append(definition)
    return codes


def _feature_codes(stored: list[Feature], settings: ModelSettings) -> dict[str, int]:
    """Appends new features to `stored`, and returns the codes by name. A feature whose kind changed is a new one."""
    output = OUTPUT, settings.ml_task.output_kind
    known = {(each.name, each.kind): code for code, each in enumerate(stored) if not (each.replaced or each.component)}
    codes = {}
    for name, kind in (output, *settings.features.items()):
        codes[name] = known.get((name, kind), len(stored))
        if codes[name] == len(stored):
            stored.append(Feature(name, kind))
            if kind == "embedding":
                stored += [Feature(name, "numeric", component=component) for component in COMPONENTS]
    return codes


def _conflicts(schema: StoredSchema, fixed: dict[str, str], redefined_values: list[str]) -> Iterator[str]:
    """Yields each reason why the stored sums cannot be continued."""
    stored = _FIXED_IF_ABSENT | schema.fixed
    for key, now in fixed.items():
        if stored[key] != now:
            yield f"`{key}` was {stored[key]} and is now {now}"
    for name in redefined_values:
        yield f"the value {name} had another `combine` or `absent`"
    if len(schema.values) > MAX_VALUES:
        yield f"it would have more than {MAX_VALUES} values, counting removed ones"
    if len(schema.definitions) > MAX_DEFINITIONS:
        yield f"its `metrics` would have more than {MAX_DEFINITIONS} definitions, counting earlier ones"
    if len(schema.features) > MAX_STORED_FEATURES:
        yield f"it would have more than {MAX_STORED_FEATURES - 1} features, counting removed ones"
