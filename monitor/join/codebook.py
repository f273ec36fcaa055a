"""The numbers that stand for a model's versions, segment values, features, business values and past settings."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from monitor.arrays import Ints
from monitor.config.model import ModelSettings
from monitor.errors import UserError
from monitor.events.batch import MISSING, OTHER
from monitor.join.features import MOST_STORED_FEATURES, OUTPUT, Feature
from monitor.metrics.cells import CODE_MASK
from monitor.store.documents import Documents
from monitor.times import DAY, format_duration

MOST_VERSIONS = 200
MOST_VALUES = 256
_SPARE_CODES = 1000
"""Kept back, so that each field can always get its OTHER and MISSING."""


@dataclass
class Word:
    field: str
    text: str
    day: int  # when it was last seen


@dataclass
class Words:
    """A word's code is its position plus one. A code is never used again, since totals never expire."""

    entries: list[Word] = field(default_factory=list)


class Dictionary:
    def __init__(self, words: Words, retention: int) -> None:
        self._words = words.entries
        self._days_active = retention // DAY + 1
        self.become(words)

    def become(self, words: Words) -> None:
        self._words[:] = words.entries
        self._codes = {(word.field, word.text): code for code, word in enumerate(self._words, 1)}

    def __len__(self) -> int:
        return len(self._words)

    def __getitem__(self, code: int) -> Word:
        return self._words[code - 1]

    def code(self, field: str, text: str) -> int | None:
        return self._codes.get((field, text))

    def encode(self, field: str, column: pa.ChunkedArray, most: int, clock: int) -> Ints:
        """While `most` words of the field are active, a new one becomes OTHER."""
        encoded = column.combine_chunks().dictionary_encode()
        today, room, codes = clock // DAY, None, []
        for text in encoded.dictionary.to_pylist():
            if (field, text) not in self._codes and text not in (OTHER, MISSING):
                room = (most - self._count_active(field, today) if room is None else room) - 1
                if room < 0 or len(self._words) >= CODE_MASK - _SPARE_CODES:
                    text = OTHER
            if (field, text) not in self._codes:
                self._words.append(Word(field, text, today))
                self._codes[field, text] = len(self._words)
            codes.append(self._codes[field, text])
            self[codes[-1]].day = max(self[codes[-1]].day, today)
        return np.take(np.array(codes, np.int64), np.asarray(encoded.indices))

    def _count_active(self, field: str, today: int) -> int:
        oldest = today - self._days_active
        return sum(w.field == field and w.day >= oldest and w.text not in (OTHER, MISSING) for w in self._words)


@dataclass(frozen=True)
class Epoch:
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
class Shape:
    """The lists only grow, and a position in one is a code."""

    fixed: dict[str, str]
    segment_fields: list[str] = field(default_factory=list)
    values: list[StoredValue] = field(default_factory=list)
    epochs: list[Epoch] = field(default_factory=list)
    features: list[Feature] = field(default_factory=list)
    experiment_slots: int = 0  # the most experiments that have run at once


class Codebook:
    """Raises UserError if the stored sums were made under settings that the new ones cannot continue."""

    def __init__(self, model: str, settings: ModelSettings, documents: Documents, experiments: int) -> None:
        fixed = {
            "task": settings.task or "none",
            "classes": str(list(settings.classes)),
            "scores": str(settings.scores),
            "bucket": format_duration(settings.timing.bucket),
            "labels.absent": settings.labels.absent,
        }
        shape = documents.open("shape", Shape(fixed))
        changed = [
            f"`{key}` was {shape.fixed[key]} and is now {now}" for key, now in fixed.items() if shape.fixed[key] != now
        ]
        self.values = shape.values
        self.value_codes: dict[str, int] = {}
        for name, value in settings.values.items():
            wanted = StoredValue(name, value.combine == "sum", value.zero_if_absent)
            if all(stored.name != name for stored in shape.values):
                shape.values.append(wanted)
            if wanted in shape.values:
                self.value_codes[name] = shape.values.index(wanted)
            else:
                changed.append(f"the value {name} had another `combine` or `absent`")
        if len(shape.values) > MOST_VALUES:
            changed.append(f"it would have had more than {MOST_VALUES} values in all")
        # A feature whose kind has changed starts anew, as another one.
        wanted_features = [(OUTPUT, "categorical" if settings.task == "multiclass" else "numeric")]
        wanted_features += settings.features.items()
        known = [None if feature.replaced else (feature.name, feature.kind) for feature in shape.features]
        shape.features += [Feature(*each) for each in wanted_features if each not in known]
        known = [None if feature.replaced else (feature.name, feature.kind) for feature in shape.features]
        self.features = shape.features
        self.feature_codes = {name: known.index((name, kind)) for name, kind in wanted_features}
        if len(shape.features) > MOST_STORED_FEATURES:
            changed.append(f"it would have had more than {MOST_STORED_FEATURES - 1} features in all")
        if changed:
            raise UserError(
                f"The stored metrics of the model {model} cannot be continued: {'; '.join(changed)}. "
                "Change that back, or start afresh with another model name or `state` folder."
            )

        epoch = Epoch(settings.labels.wait, settings.k, tuple(self.value_codes.values()))
        shape.epochs += [] if epoch in shape.epochs else [epoch]
        shape.segment_fields += [name for name in settings.segments if name not in shape.segment_fields]
        shape.experiment_slots = self.experiment_slots = max(shape.experiment_slots, experiments)
        self.epochs = shape.epochs
        self.epoch = shape.epochs.index(epoch)
        self.segment_fields = shape.segment_fields
        self.versions = Dictionary(documents.open("versions", Words()), settings.retention)
        self.segments = Dictionary(documents.open("segments", Words()), settings.retention)

    @property
    def waits(self) -> Ints:
        """By epoch."""
        return np.array([epoch.wait for epoch in self.epochs])

    def refresh(self, documents: Documents) -> None:
        """Takes in, in place, the words and bins that other processes have stored under the same settings."""
        self.versions.become(documents.reread("versions", Words))
        self.segments.become(documents.reread("segments", Words))
        for mine, stored in zip(self.features, documents.reread("shape", Shape).features, strict=True):
            vars(mine).update(vars(stored))
