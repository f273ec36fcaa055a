"""Parses the conditions of `where`, and marks the rows that meet them. A condition is never SQL.

A condition is a field, an operator and a value: `country=BR`, `device!=web`, `amount>=100` or `amount=__missing__`. For
a number, the value of `=` and `!=` may be a range as a slice's groups have it: `10 to 25`, `under 10` or `25 or more`.
A range includes its start and excludes its end. `!=` matches whatever `=` does not, so it matches a missing value too.
"""

import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monitor.config.spelling import MISSING, MISSING_WORDS, canonical_text
from monitor.core.arrays import Bools, Floats
from monitor.core.errors import UserError
from monitor.ingest.parse import MAX_ID_LENGTH, short_repr
from monitor.rows.fields import UNRECORDED, Field, IdField, NumberField, TextField, finite_number
from monitor.rows.reader import Rows

MAX_FIELDS_LISTED = 40

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_OPERATOR = re.compile(r"\s*(>=|<=|!=|=|>|<)")
_NumberTest = Callable[[Floats], Bools]


@dataclass(frozen=True)
class Condition:
    text: str
    field: Field
    test: Callable[[Rows], Bools]
    is_negated: bool = False
    wants_unrecorded: bool = False

    def matches(self, rows: Rows) -> Bools:
        """Marks the rows that meet the condition. An unrecorded value matches only `__unrecorded__`."""
        unrecorded = self.field.unrecorded(rows)
        if self.wants_unrecorded:
            return (np.zeros(len(rows), bool) if unrecorded is None else unrecorded) ^ self.is_negated
        chosen = self.test(rows) ^ self.is_negated
        return chosen if unrecorded is None else chosen & ~unrecorded


def parse_condition(text: str, fields: Mapping[str, Field]) -> Condition:
    """Raises UserError if the text names no field, or if its value does not suit the field."""
    if len(text) > MAX_ID_LENGTH:
        raise UserError(f"where: {short_repr(text)} is longer than {MAX_ID_LENGTH:,} characters.")
    # A field's own name may have an operator in it, so the longest name that fits is taken.
    stripped = text.lstrip()
    names = [name for name in fields if stripped.startswith(name) and _OPERATOR.match(stripped, len(name))]
    if not names:
        if found := _OPERATOR.search(stripped):
            raise unknown_field("where", stripped[: found.start()], fields)
        raise UserError(f"where: {short_repr(text)} is not a condition. Write it like country=BR or amount>=100.")
    name = max(names, key=len)
    field = fields[name]
    found = _OPERATOR.match(stripped, len(name))
    assert found
    sign, value = found[1], stripped[found.end() :]
    if not value.strip():
        raise UserError(f"where: {short_repr(text)} has no value. For the rows that lack one, write {MISSING}.")
    if value.strip() == UNRECORDED and sign not in _COMPARISONS:
        return Condition(text, field, lambda rows: np.zeros(len(rows), bool), sign == "!=", wants_unrecorded=True)
    try:
        return Condition(text, field, _test(field, sign, value), is_negated=sign == "!=")
    except ValueError as error:
        raise UserError(f"where: in {short_repr(text)}, {error}.") from None


def version_condition(name: str) -> Condition:
    """Returns the condition of the parameter `version`, which no feature of that name can shadow."""
    field = TextField("version", lambda rows: rows.version, keeps_spelling=True)
    return Condition(f"version={name[:MAX_ID_LENGTH]}", field, _test(field, "=", name[:MAX_ID_LENGTH]))


def unknown_field(parameter: str, name: str, fields: Mapping[str, Field]) -> UserError:
    names = [*dict.fromkeys(field.name for field in fields.values())]
    listed = ", ".join(names if len(names) <= MAX_FIELDS_LISTED else [*names[:MAX_FIELDS_LISTED], "..."])
    return UserError(f"{parameter}: the rows have no field {short_repr(name)}; they have {listed}.")


def range_text(low: str | None, high: str | None) -> str:
    """Names a range so that a condition can read it. At most one end may be open."""
    if low is None:
        return f"under {high}"
    return f"{low} or more" if high is None else f"{low} to {high}"


def _test(field: Field, sign: str, value: str) -> Callable[[Rows], Bools]:
    if isinstance(field, NumberField):
        test, read = _number_test(sign, value.strip(), field.parse), field.read
        return lambda rows: test(read(rows))
    if isinstance(field, IdField):
        if sign in _COMPARISONS:
            raise ValueError(f"{field.name} can only be tested with = and !=")
        return lambda rows: field.equals(rows, value)
    assert isinstance(field, TextField)
    if sign in _COMPARISONS:
        return partial(_has_text, field, partial(_as_numbers, _number_test(sign, value.strip(), finite_number)))
    if field.is_numeric and canonical_text(value) != MISSING:
        with suppress(ValueError):
            return partial(_has_text, field, partial(_as_numbers, _number_test(sign, value.strip(), finite_number)))
    return partial(_has_text, field, partial(_equal_texts, field.spell(value), field.keeps_spelling))


def _number_test(sign: str, value: str, parse: Callable[[str], float]) -> _NumberTest:
    if sign in _COMPARISONS:
        limit = parse(value)
        return lambda numbers: _COMPARISONS[sign](numbers, limit) & np.isfinite(numbers)
    if value == MISSING or value in MISSING_WORDS:
        return lambda numbers: ~np.isfinite(numbers)
    if value.startswith("under "):
        return _number_test("<", value.removeprefix("under "), parse)
    if value.endswith(" or more"):
        return _number_test(">=", value.removesuffix(" or more"), parse)
    if " to " in value:
        low, high = map(parse, value.split(" to ", 1))
        if low >= high:
            raise ValueError("the range should start below its end")
        return lambda numbers: (numbers >= low) & (numbers < high)
    wanted = parse(value)
    return lambda numbers: numbers == wanted


def _has_text(field: TextField, test: Callable[[pa.Array], Bools], rows: Rows) -> Bools:
    """Tests each distinct text once."""
    column = field.read(rows)
    chosen: Bools = test(column.dictionary)[column.indices.to_numpy()]
    return chosen


def _equal_texts(wanted: str, respell: bool, texts: pa.Array) -> Bools:
    if respell:
        return np.array([canonical_text(text) == wanted for text in texts.to_pylist()], bool)
    return np.asarray(pc.equal(texts, wanted), bool)


def _as_numbers(test: _NumberTest, texts: pa.Array) -> Bools:
    """Tests categories such as 1, 2 and 3 by their numbers. Any other category fails."""
    numbers = np.full(len(texts), np.nan)
    for at, text in enumerate(texts.to_pylist()):
        with suppress(ValueError):
            numbers[at] = float(text)
    return test(numbers)
