"""Reads what the protobuf library does not: Confluent's message indexes, and how far a message would expand."""

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from monitor.ingest.kafka.avro import TooLarge
from monitor.ingest.kafka.descriptors import Indexes

MAX_DEPTH = 100
"""The protobuf library refuses a message that is nested deeper."""
VARINT, _FIXED64, _DELIMITED, _START_GROUP, _END_GROUP, _FIXED32 = range(6)  # the wire types
_FIXED_WIDTHS = {
    **dict.fromkeys([FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_FIXED32, FieldDescriptor.TYPE_SFIXED32], 4),
    **dict.fromkeys([FieldDescriptor.TYPE_DOUBLE, FieldDescriptor.TYPE_FIXED64, FieldDescriptor.TYPE_SFIXED64], 8),
}
_CONTINUING_BYTES = bytes(range(0x80, 0x100))
"""Every byte of a varint but its last is one of these."""


def read_indexes(data: bytes) -> tuple[Indexes, int]:
    """Read a count and that many indexes, all zigzag varints. Return them and the offset after them."""
    if data[:1] == b"\0":
        return (0,), 1
    count, offset = _read_varint(data, 0)
    if count & 1 or count >> 1 > MAX_DEPTH:
        raise ValueError("it does not start with message indexes")
    indexes = []
    for _ in range(count >> 1):
        number, offset = _read_varint(data, offset)
        indexes.append(number >> 1 ^ -(number & 1))
    return tuple(indexes), offset


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the number at an offset, and the offset after it."""
    number = 0
    for length, byte in enumerate(data[offset : offset + 10]):
        number |= (byte & 0x7F) << 7 * length
        if byte < 0x80:
            return number, offset + length + 1
    raise ValueError("a number is cut off, or longer than 10 bytes")


def check_expansion(data: bytes, root: Descriptor, limit: int) -> None:
    """Count a message's fields, set or not, and its lists' entries, without building any. Raises TooLarge."""
    values, offset = len(root.fields), 0
    open_messages: list[tuple[int, Descriptor | None]] = [(len(data), root)]  # the end and the type of each
    while offset < len(data) and values <= limit:
        while offset >= open_messages[-1][0]:
            open_messages.pop()
        end, descriptor = open_messages[-1]
        tag, offset = _read_varint(data, offset)
        wire_type, field = tag & 7, descriptor.fields_by_number.get(tag >> 3) if descriptor else None
        inner, entries = field.message_type if field else None, 1
        if wire_type == _DELIMITED:
            length, offset = _read_varint(data, offset)
            end = offset + length
        if wire_type == _START_GROUP or (wire_type == _DELIMITED and inner):
            open_messages.append((end, inner))
            values += len(inner.fields) if inner else 0
            if len(open_messages) > MAX_DEPTH + 1:
                raise TooLarge(f"it is nested over {MAX_DEPTH} deep")
        elif wire_type == _DELIMITED:
            entries, offset = _count_packed(field, data[offset:end]) if field else 0, end
        elif wire_type == VARINT:
            offset = _read_varint(data, offset)[1]
        elif wire_type in (_FIXED32, _FIXED64):
            offset += 4 if wire_type == _FIXED32 else 8
        elif wire_type == _END_GROUP and len(open_messages) > 1:
            open_messages.pop()
        else:
            raise ValueError(f"a field has the wire type {wire_type}")
        values += entries if field and field.is_repeated else 0
    if values > limit:
        raise TooLarge(f"its {len(data):,} bytes of Protobuf expand to over {limit:,} values")


def _count_packed(field: FieldDescriptor, content: bytes) -> int:
    """Return how many values of a field one run of bytes holds."""
    if field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
        return 1
    if field.type in _FIXED_WIDTHS:
        return len(content) // _FIXED_WIDTHS[field.type]
    return len(content.translate(None, _CONTINUING_BYTES))
