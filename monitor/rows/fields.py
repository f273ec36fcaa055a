"""Lists the fields of a model's rows that a query can filter or group by, and reads each from `Rows`.

Every built-in field, such as `score`, can also be written with a dollar sign: `$score`. If the user has a feature,
segment or business value named `score`, the plain name means the user's field, and only `$score` is the built-in one.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monitor.config.model import ModelSettings
from monitor.config.spelling import CROSS, MISSING, canonical_segment_value, canonical_text, crossed_parts
from monitor.core.arrays import Bools, Floats
from monitor.core.times import iso
from monitor.ingest import parse
from monitor.ingest.batch import text_hash
from monitor.ingest.timestamps import parse_timestamp
from monitor.rows.reader import Rows

UNRECORDED = "__unrecorded__"
"""The value of a field in the rows that were stored before the field was configured."""


@dataclass(frozen=True)
class Field:
    name: str
    _: KW_ONLY
    stored: str | None = None  # the feature, segment or business value that the field is read from
    needs_details: bool = False

    def unrecorded(self, rows: Rows) -> Bools | None:
        return rows.unrecorded.get(self.stored or "")


@dataclass(frozen=True)
class NumberField(Field):
    read: Callable[[Rows], Floats]  # a number that is not finite counts as missing
    is_time: bool = False

    def parse(self, text: str) -> float:
        """Reads a number or a time from a filter. Raises ValueError."""
        if not self.is_time:
            return finite_number(text)
        if (time := parse_timestamp(text)) is None:
            raise ValueError(f"{parse.short_repr(text)} is not a time")
        return time

    def format(self, number: float) -> str:
        """Writes a number so that `parse` gives it back exactly."""
        return iso(int(number)) if self.is_time else repr(float(number) + 0.0).removesuffix(".0")


@dataclass(frozen=True)
class TextField(Field):
    read: Callable[[Rows], pa.DictionaryArray]
    spell: Callable[[str], str] = canonical_text  # turns a filter's value into the stored one, or raises ValueError
    keeps_spelling: bool = False  # the stored values are not in their canonical spelling
    is_numeric: bool = False  # the segment is a numeric feature too, so a filter may give a range


@dataclass(frozen=True)
class IdField(Field):
    """A field with too many values to group by. It can only be looked up."""

    equals: Callable[[Rows, str], Bools]


def finite_number(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise ValueError(f"{parse.short_repr(text)} is not a number")


def hash_text(hashed: int) -> str:
    """Writes the hash of a unit or of a ranked item, whose own text is not stored."""
    return f"h{hashed:016x}"


def fields_of(settings: ModelSettings) -> dict[str, Field]:
    """Returns the fields under every name that a query may use. A field's own `name` is the one to show."""
    names, built_in = built_in_names(settings), dict[str, Field]()
    for field in _built_in(settings):
        built_in[names[field.name]] = built_in[f"${field.name}"] = replace(field, name=names[field.name])
    return built_in | _configured(settings)


def built_in_names(settings: ModelSettings) -> dict[str, str]:
    """Maps each built-in field to the shortest name that selects it: `ts`, or `$ts` if a feature is named `ts`."""
    configured, names = _configured(settings), {}
    for field in _built_in(settings):
        name = field.name
        while name in configured:
            name = f"${name}"
        names[field.name] = name
    return names


def class_names(classes: Sequence[str], indexes: Floats) -> pa.DictionaryArray:
    """Names the classes. An index of NaN is missing."""
    codes = np.where(np.isnan(indexes), len(classes), indexes).astype(np.int32)
    return pa.DictionaryArray.from_arrays(codes, pa.array([*classes, MISSING], pa.string()))


def losses(settings: ModelSettings, rows: Rows) -> Floats:
    """Returns how wrong each prediction was, or NaN if it has no label."""
    task = settings.ml_task
    cases = task.cases(rows.served, rows.output, rows.label, rows.grades, settings.k[-1:])
    return np.where(np.isnan(rows.label), np.nan, task.row_loss(cases))


def _configured(settings: ModelSettings) -> dict[str, Field]:
    """Returns the business values, features and segments by name. Of two with the same name, the later one wins."""
    fields: list[Field] = [NumberField(name, partial(_value, name), stored=name) for name in settings.values]
    for name in (name for name in settings.segments if CROSS in name):
        fields += [TextField(part, partial(_part, name, at), stored=name) for at, part in enumerate(name.split(CROSS))]
    for name, kind in settings.scalar_features.items():
        fields.append((NumberField if kind == "numeric" else TextField)(name, partial(_feature, name), stored=name))
    for name in settings.segments:
        spell, is_numeric = partial(canonical_segment_value, name), settings.features.get(name) == "numeric"
        fields.append(TextField(name, partial(_segment, name), spell, is_numeric=is_numeric, stored=name))
    return {field.name: field for field in fields if field.name}


def _built_in(settings: ModelSettings) -> list[Field]:
    task, classes = settings.ml_task, settings.classes
    fields: list[Field] = [
        IdField("id", _has_id, needs_details=True),
        IdField("unit", _has_unit),
        NumberField("ts", lambda rows: rows.ts.astype(np.float64), is_time=True),
        TextField("version", lambda rows: rows.version, keeps_spelling=True),
        TextField("arm", lambda rows: rows.arm, keeps_spelling=True, needs_details=True),
    ]
    if classes:
        spell = partial(_class_name, classes, parse.class_reader(classes, task.has_positive_class))
        fields.append(TextField("prediction", lambda rows: class_names(classes, rows.served.astype(float)), spell))
        fields.append(TextField("label", lambda rows: class_names(classes, rows.label), spell))
    if task.has_numeric_labels:
        fields.append(NumberField("prediction", lambda rows: rows.output[:, 0]))
        fields += [NumberField(name, partial(_named_output, read)) for name, read in task.named_outputs.items()]
        fields.append(NumberField("label", lambda rows: rows.label))
    elif task.output_kind == "categorical":
        fields.append(NumberField("confidence", lambda rows: rows.output[np.arange(len(rows)), rows.served]))
    elif not task.has_graded_items:
        fields.append(NumberField("score", lambda rows: rows.output[:, 0]))
    if task.has_labels:
        fields.append(NumberField("loss", partial(losses, settings)))
    return fields


def _class_name(classes: Sequence[str], read_class: Callable[[str], int | None], text: str) -> str:
    index = None if text == MISSING else read_class(text)
    return MISSING if index is None else classes[index]


def _has_id(rows: Rows, text: str) -> Bools:
    return np.asarray(pc.equal(rows.id, text).fill_null(text == MISSING))


def _has_unit(rows: Rows, text: str) -> Bools:
    """Matches a unit by its own text, or by the hash that an export shows."""
    hashes = [0] if text == MISSING else [text_hash(text)]
    if len(text) == len(hash_text(0)) and text[0] == "h" and set(text[1:]) <= set("0123456789abcdef"):
        hashes.append(int(text[1:], 16))
    return np.isin(rows.unit, np.array(hashes, np.uint64))


def _named_output(read: Callable[[Floats], Floats], rows: Rows) -> Floats:
    return read(rows.output)


def _value(name: str, rows: Rows) -> Floats:
    return rows.values[name]


def _feature(name: str, rows: Rows) -> Floats | pa.DictionaryArray:
    return rows.features[name]


def _segment(name: str, rows: Rows) -> pa.DictionaryArray:
    return rows.segments[name]


def _part(name: str, at: int, rows: Rows) -> pa.DictionaryArray:
    """Reads one of the fields of a crossed segment."""
    crossed = rows.segments[name]
    split = map(crossed_parts, crossed.dictionary.to_pylist())
    texts = pa.array([parts[min(at, len(parts) - 1)] for parts in split], pa.string())
    return texts.dictionary_encode().take(crossed.indices)
