"""Reads one Avro message for `registry.Registry`, within a limit on how far the message expands.

A null or an empty record takes no bytes in Avro, so 16 bytes can expand to a billion values. A recursive type can nest
until the process crashes. fastavro limits neither, so a message that could do either is scanned before it is read.
"""

import io
from collections.abc import Callable
from functools import cache
from typing import Any

from monitor.ingest.json import MAX_DEPTH

MAX_VALUES = 1_000_000
VALUES_PER_BYTE = 8
BASE_VALUES = 256
"""A message may have this many values, plus VALUES_PER_BYTE for each byte, up to MAX_VALUES: 1,056 in 100 bytes."""
MAX_DECIMAL_BYTES = 1000
"""Converting a decimal takes time that grows with the square of its length."""
_ALWAYS_SCAN_BYTES = 16 << 10
"""A message of this size or more is always scanned.

A shorter message is read without a scan if its schema is bounded, because it cannot expand far enough to matter.
"""
_FIXED_WIDTHS = {"null": 0, "boolean": 1, "float": 4, "double": 8}
_VARINTS = ("int", "long", "enum")
_RECORDS = ("record", "error")

NamedTypes = dict[str, Any]
"""The schemas of the named types, by their full names."""


class TooLarge(Exception):
    """The message is past a limit. The exception's text says which."""


def avro_reader(schema: Any, named_types: NamedTypes) -> Callable[[io.BytesIO], Any]:
    """Return a function that reads one message of a schema that fastavro has parsed.

    The function raises TooLarge past a limit, and may raise any other exception on bad bytes.
    """
    from fastavro import schemaless_reader

    is_bounded = _is_bounded(schema, named_types)

    def read(body: io.BytesIO) -> Any:
        data = body.getvalue()
        if not is_bounded or len(data) >= _ALWAYS_SCAN_BYTES:
            _Scanner(data, named_types).skip(schema, depth=0)
        return schemaless_reader(body, schema, None)

    return read


def _is_bounded(schema: Any, named_types: NamedTypes) -> bool:
    """Return whether no message of the schema can exceed VALUES_PER_BYTE.

    That holds if every value takes at least one byte, and the nesting is less than VALUES_PER_BYTE levels deep.
    """

    @cache
    def fits_by_name(name: str, depth: int) -> bool:
        return fits(named_types[name], depth) if name in named_types else name != "null"

    def fits(node: Any, depth: int) -> bool:
        if depth >= VALUES_PER_BYTE:
            return False
        if isinstance(node, str):
            return fits_by_name(node, depth)
        if isinstance(node, list):
            return all(branch == "null" or fits(branch, depth) for branch in node)
        if node["type"] in _RECORDS:
            return bool(node["fields"]) and all(fits(field["type"], depth + 1) for field in node["fields"])
        if node["type"] in ("array", "map"):
            return fits(node["items" if node["type"] == "array" else "values"], depth + 1)
        return bool(node["size"] > 0 if node["type"] == "fixed" else node["type"] != "null")

    return fits(schema, depth=0)


class _Scanner:
    """Steps over a message's values and counts them, without building any. Raises TooLarge past a limit."""

    def __init__(self, data: bytes, named_types: NamedTypes) -> None:
        self._data, self._named_types = data, named_types
        self._offset = self._values = 0
        self._limit = min(BASE_VALUES + VALUES_PER_BYTE * len(data), MAX_VALUES)

    def skip(self, node: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise TooLarge(f"it is nested over {MAX_DEPTH} deep")
        while isinstance(node, list):
            node = node[self._read_long()]
        node = self._named_types.get(node, {"type": node}) if isinstance(node, str) else node
        kind = node["type"]
        self._count(1)
        if kind in _RECORDS:
            for field in node["fields"]:
                self.skip(field["type"], depth + 1)
        elif kind in ("array", "map"):
            inner = node["items" if kind == "array" else "values"]
            while size := self._read_block_count():
                if kind == "array" and isinstance(inner, str) and inner in _FIXED_WIDTHS:
                    self._count(size)
                    self._advance(size * _FIXED_WIDTHS[inner])
                    continue
                for _ in range(size):
                    self._advance(self._read_long() if kind == "map" else 0)
                    self.skip(inner, depth + 1)
        elif kind in _VARINTS:
            self._read_long()
        else:
            length = (
                _FIXED_WIDTHS[kind] if kind in _FIXED_WIDTHS else node["size"] if kind == "fixed" else self._read_long()
            )
            if node.get("logicalType") == "decimal" and length > MAX_DECIMAL_BYTES:
                raise TooLarge(f"it has a decimal of over {MAX_DECIMAL_BYTES:,} bytes")
            self._advance(length)

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > self._limit:
            raise TooLarge(f"its {len(self._data):,} bytes of Avro expand to over {self._limit:,} values")

    def _read_block_count(self) -> int:
        """Read the number of entries in the next block of an array or map. A negative number is followed by a size."""
        if (size := self._read_long()) < 0:
            self._read_long()
        return abs(size)

    def _advance(self, length: int) -> None:
        if not 0 <= length <= len(self._data) - self._offset:
            raise EOFError("a length is past the end of the message")
        self._offset += length

    def _read_long(self) -> int:
        """Read a variable-length, zigzag-encoded integer."""
        number = 0
        # A long takes at most 10 bytes, each with 7 bits of the number.
        for shift in range(0, 70, 7):
            byte = self._data[self._offset]
            self._offset += 1
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number >> 1 ^ -(number & 1)
        raise ValueError("a number is longer than 10 bytes")
