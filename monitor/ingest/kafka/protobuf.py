"""Reads one Protobuf message for `registry.Registry`, into the values that the same event would have as JSON or Avro.

Every field of the schema is in the result, under its name in the .proto file. A plain proto3 field that was not sent
has its default, since a 0 is never sent. A field that can be told from its default, such as an `optional` one, is None.

An empty message takes two bytes however many fields it has, so a message that could expand too far is scanned first.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor
from google.protobuf.message_factory import GetMessageClass
from google.protobuf.unknown_fields import UnknownFieldSet

from monitor.ingest.batch import Document
from monitor.ingest.kafka.avro import MAX_DECIMAL_BYTES, MAX_VALUES, TooLarge
from monitor.ingest.kafka.descriptors import message_types
from monitor.ingest.kafka.protobuf_wire import VARINT, check_expansion, read_indexes
from monitor.ingest.presence import ProtobufMessage

BASE_VALUES = 4096
VALUES_PER_BYTE = 32
"""A message may have BASE_VALUES values, plus this many for each byte, up to MAX_VALUES: 7,296 in 100 bytes."""
MAX_DECIMAL_SCALE = 1000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SHORT_LIST = 16
"""Converting up to this many 32-bit floats one by one is faster than a call to Arrow."""

_Convert = Callable[[Any], Any]


def protobuf_reader(schema: bytes, references: Mapping[str, bytes]) -> Callable[[io.BytesIO], Any]:
    """Return a function that reads message indexes and then a message. `message_types` explains the arguments.

    The function raises TooLarge past a limit, and may raise any other exception on bad bytes.
    """
    types = _Types()
    by_indexes = {indexes: types[descriptor] for indexes, descriptor in message_types(schema, references).items()}

    def read(body: io.BytesIO) -> Any:
        indexes, start = read_indexes(data := body.read())
        if indexes not in by_indexes:
            raise ValueError(f"the schema has no message at the indexes {list(indexes)}")
        return by_indexes[indexes].read(data[start:])

    return read


class _Types(dict[Descriptor, "_MessageType"]):
    """The message types of one schema. Each is prepared at its first use, so a type may contain itself."""

    def __missing__(self, descriptor: Descriptor) -> "_MessageType":
        return self.setdefault(descriptor, _MessageType(descriptor, self))


class _MessageType:
    def __init__(self, descriptor: Descriptor, types: _Types) -> None:
        self._descriptor, self._types = descriptor, types

    def read(self, data: bytes) -> Any:
        limit = min(BASE_VALUES + VALUES_PER_BYTE * len(data), MAX_VALUES)
        if len(self._fields) + self._most_values_per_byte * len(data) > limit:
            check_expansion(data, self._descriptor, limit)
        return self.convert(self._class.FromString(data))

    @cached_property
    def convert(self) -> _Convert:
        """The function that turns a parsed message of this type into a value."""
        well_known = _WELL_KNOWN.get(self._descriptor.full_name)
        return (lambda message: well_known(self._as_document(message))) if well_known else self._as_document

    def _as_document(self, message: Any) -> Document:
        fields, document = self._fields, ProtobufMessage(self._defaults, self._plain_defaults)
        for name, empty in self._containers:
            document[name] = empty()
        for field, value in message.ListFields():
            if known := fields.get(field.number):  # an extension is not among them
                name, convert = known
                document[name] = convert(value) if convert else value
        # The library sets aside a field that was sent as another type. Its default would then pass for its value.
        for unknown in UnknownFieldSet(message):  # type: ignore[attr-defined]
            if declared := self._descriptor.fields_by_number.get(unknown.field_number):
                is_new_enum_value = declared.enum_type and unknown.wire_type == VARINT
                if not is_new_enum_value:
                    raise ValueError(f"the field {declared.full_name} was not sent as the type that it is declared as")
        return document

    @cached_property
    def _class(self) -> Any:
        return GetMessageClass(self._descriptor)

    @cached_property
    def _fields(self) -> dict[int, tuple[str, _Convert | None]]:
        """The name and the conversion of each field, by its number."""
        return {field.number: (field.name, self._field_converter(field)) for field in self._descriptor.fields}

    @cached_property
    def _defaults(self) -> Document:
        defaults = dict.fromkeys(field.name for field in self._descriptor.fields)
        for field in self._descriptor.fields:
            if not (field.has_presence or field.is_repeated):
                convert = self._value_converter(field)
                defaults[field.name] = convert(field.default_value) if convert else field.default_value
        return defaults

    @cached_property
    def _plain_defaults(self) -> Document:
        """The defaults that could pass for a value. Empty text could not, since it counts as missing."""
        scalars = {name: value for name, value in self._defaults.items() if value not in (None, "", b"")}
        return scalars | {name: empty() for name, empty in self._containers}

    @cached_property
    def _containers(self) -> list[tuple[str, type]]:
        fields = self._descriptor.fields
        return [(field.name, dict if _is_map(field) else list) for field in fields if field.is_repeated]

    @cached_property
    def _most_values_per_byte(self) -> float:
        """An upper bound: a message within this one takes at least two bytes, and any other value at least one."""
        inner, unvisited = set[Descriptor](), [self._descriptor]
        while unvisited:
            new = {field.message_type for field in unvisited.pop().fields if field.message_type} - inner
            inner |= new
            unvisited += new
        return max([1, *((len(descriptor.fields) + 1) / 2 for descriptor in inner)])

    def _field_converter(self, field: FieldDescriptor) -> _Convert | None:
        if _is_map(field):
            assert field.message_type
            of_value = self._value_converter(field.message_type.fields_by_name["value"]) or _unchanged
            # The library gives a map's keys in another order in each process.
            return lambda entries: {_as_key(key): of_value(entries[key]) for key in sorted(entries)}
        convert = self._value_converter(field)
        if not field.is_repeated:
            return convert
        if field.type == FieldDescriptor.TYPE_FLOAT:
            return _shortest_floats
        return (lambda values: [*map(convert, values)]) if convert else list

    def _value_converter(self, field: FieldDescriptor) -> _Convert | None:
        if field.message_type:
            return self._types[field.message_type].convert
        if field.enum_type:
            return _enum_converter(field.enum_type)
        return _shortest_float if field.type == FieldDescriptor.TYPE_FLOAT else None


def _is_map(field: FieldDescriptor) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _unchanged(value: Any) -> Any:
    return value


def _as_key(key: str | int) -> str:
    return str(key).lower() if isinstance(key, bool) else str(key)


def _enum_converter(enum: EnumDescriptor) -> _Convert:
    """Return a function that gives a value's first name, or its number if it has none.

    By Protobuf's convention, a zero with a name such as LABEL_UNSPECIFIED means that the field was not set.
    """
    names: dict[int, str | None] = {value.number: value.name for value in reversed(enum.values)}
    if (names.get(0) or "").upper().endswith("UNSPECIFIED") or enum.full_name == "google.protobuf.NullValue":
        names[0] = None
    return lambda number: names.get(number, number)


def _shortest_float(value: float) -> float:
    """Return a 32-bit float as its shortest decimal. Otherwise a score of 0.7 would be under a threshold of 0.7.

    >>> _shortest_float(0.699999988079071)
    0.7
    """
    return float(str(np.float32(value)))


def _shortest_floats(values: Sequence[float]) -> list[float]:
    if len(values) <= _SHORT_LIST:
        return [*map(_shortest_float, values)]
    numbers: list[float] = pa.array(values[:], pa.float32()).cast(pa.string()).cast(pa.float64()).to_numpy().tolist()
    return numbers


def _timestamp(fields: Document) -> datetime | Document:
    """Convert a Timestamp. One that is out of range stays an object, which rejects its event only if it is read."""
    try:
        return _EPOCH + timedelta(0, fields["seconds"], fields["nanos"] // 1000)
    except OverflowError:
        return fields


def _date(fields: Document) -> date | Document:
    """Convert a Date. One that lacks its year or its day stays an object."""
    try:
        return date(**fields)
    except ValueError:
        return fields


def _decimal(fields: Document) -> Decimal:
    if len(fields["value"]) > MAX_DECIMAL_BYTES or abs(fields["scale"]) > MAX_DECIMAL_SCALE:
        raise TooLarge(f"it has a decimal of over {MAX_DECIMAL_BYTES:,} bytes, or a scale over {MAX_DECIMAL_SCALE:,}")
    return Decimal(f"{int.from_bytes(fields['value'], signed=True)}e{-fields['scale']}")


def _only_value(fields: Document) -> Any:
    """Return the one field that is set, or None."""
    return next((value for value in fields.values() if value is not None), None)


_WRAPPERS = ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes")
_WELL_KNOWN: dict[str, Callable[[Document], Any]] = {
    **{f"google.protobuf.{name}Value": _only_value for name in _WRAPPERS},
    **{f"google.protobuf.{name}": _only_value for name in ("Struct", "Value", "ListValue")},
    "google.protobuf.Timestamp": _timestamp,
    "google.protobuf.Duration": lambda fields: fields["seconds"] + fields["nanos"] / 1e9,
    "google.type.Date": _date,
    "google.type.Decimal": _only_value,
    "confluent.type.Decimal": _decimal,
}
"""Turns the fields of a well-known type into the one value that they stand for, by the type's full name."""
