"""The numbers that stand for a model's versions, segment values, features, business values and past settings."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from monitor.config.model import ModelSettings
from monitor.core.arrays import Ints
from monitor.core.errors import UserError
from monitor.core.times import format_duration
from monitor.join.dictionary import Dictionary, DictState
from monitor.join.features import MAX_STORED_FEATURES, OUTPUT, Feature
from monitor.store.state import Documents, StateStore

MAX_VALUES = 256


@dataclass(frozen=True)
class SettingsVersion:
    """The settings that a prediction was read under. What it added is taken back under the same ones."""

    wait: int
    cutoffs: tuple[int, ...]
    values: tuple[int, ...]


@dataclass(frozen=True)
class StoredValue:
    name: str
    summed: bool
    zero_if_absent: bool


@dataclass
class StoredSchema:
    """The lists only grow, and a position in one is a code."""

    fixed: dict[str, str]
    segment_fields: list[str] = field(default_factory=list)
    values: list[StoredValue] = field(default_factory=list)
    epochs: list[SettingsVersion] = field(default_factory=list)
    features: list[Feature] = field(default_factory=list)
    experiment_slots: int = 0  # the most experiments that have run at once


class Codebook:
    """Raises UserError if the stored sums were made under settings that the new ones cannot continue."""

    def __init__(self, model: str, settings: ModelSettings, store: StateStore, experiments: int) -> None:
        self.settings = settings
        fixed = _fixed_settings(settings)
        self._schema = shape = store.load("shape", StoredSchema(fixed))
        self.values, self.value_codes = shape.values, _value_codes(shape.values, settings)
        self.features, self.feature_codes = shape.features, _feature_codes(shape.features, settings)
        if changed := [*_conflicts(shape, fixed, [name for name in settings.values if name not in self.value_codes])]:
            raise UserError(
                f"The stored metrics of the model {model} cannot be continued: {'; '.join(changed)}. "
                "Change that back, or start afresh with another model name or `state` folder."
            )

        epoch = SettingsVersion(settings.labels.wait, settings.k, tuple(self.value_codes.values()))
        if epoch not in shape.epochs:
            shape.epochs.append(epoch)
        shape.segment_fields += [name for name in settings.segments if name not in shape.segment_fields]
        shape.experiment_slots = self.experiment_slots = max(shape.experiment_slots, experiments)
        self.epochs = shape.epochs
        self.epoch = shape.epochs.index(epoch)
        self.segment_fields = shape.segment_fields
        self.versions = Dictionary(store.load("versions", DictState()))
        self.segments = Dictionary(store.load("segments", DictState()))

    @property
    def waits(self) -> Ints:
        """By epoch."""
        return np.array([epoch.wait for epoch in self.epochs])

    @property
    def documents(self) -> Documents:
        return {"shape": self._schema, "versions": self.versions.state, "segments": self.segments.state}

    def reload(self, store: StateStore) -> None:
        """Takes in, in place, the words and bins that other processes have stored under the same settings."""
        self.versions.become(store.reload("versions", DictState))
        self.segments.become(store.reload("segments", DictState))
        for mine, stored in zip(self.features, store.reload("shape", StoredSchema).features, strict=True):
            vars(mine).update(vars(stored))


def _fixed_settings(settings: ModelSettings) -> dict[str, str]:
    """Those that the meaning of the stored sums rests on."""
    return {
        "task": settings.task or "none",
        "classes": str(list(settings.classes)),
        "scores": str(settings.scores),
        "bucket": format_duration(settings.timing.bucket),
        "labels.absent": settings.labels.absent,
    }


def _value_codes(stored: list[StoredValue], settings: ModelSettings) -> dict[str, int]:
    """Appends the new values to `stored`. One that is stored under another definition gets no code."""
    wanted = [StoredValue(name, each.combine == "sum", each.zero_if_absent) for name, each in settings.values.items()]
    known = {value.name for value in stored}
    stored += [value for value in wanted if value.name not in known]
    return {value.name: stored.index(value) for value in wanted if value in stored}


def _feature_codes(stored: list[Feature], settings: ModelSettings) -> dict[str, int]:
    """Appends the new features to `stored`. One whose kind has changed starts anew, as another feature."""
    output = OUTPUT, settings.ml_task.output_kind
    known = {(feature.name, feature.kind): code for code, feature in enumerate(stored) if not feature.replaced}
    codes = {}
    for name, kind in (output, *settings.features.items()):
        codes[name] = known.get((name, kind), len(stored))
        if codes[name] == len(stored):
            stored.append(Feature(name, kind))
    return codes


def _conflicts(shape: StoredSchema, fixed: dict[str, str], redefined_values: list[str]) -> Iterator[str]:
    for key, now in fixed.items():
        if shape.fixed[key] != now:
            yield f"`{key}` was {shape.fixed[key]} and is now {now}"
    for name in redefined_values:
        yield f"the value {name} had another `combine` or `absent`"
    if len(shape.values) > MAX_VALUES:
        yield f"it would have had more than {MAX_VALUES} values in all"
    if len(shape.features) > MAX_STORED_FEATURES:
        yield f"it would have had more than {MAX_STORED_FEATURES - 1} features in all"
