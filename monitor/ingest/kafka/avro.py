"""Reading one Avro message within a limit on what it expands to.

A null or an empty record takes no bytes, so 16 bytes can stand for a billion values. A type that contains itself can
nest until the process crashes. fastavro limits neither, so a message that could do either is measured first.
"""

import io
from collections.abc import Callable
from functools import cache
from typing import Any

from monitor.ingest.json import MAX_DEPTH

MAX_VALUES = 1_000_000
VALUES_PER_BYTE = 8
VALUES_FOR_FREE = 256
LONGEST_DECIMAL = 1000
"""Bytes. Converting a decimal takes the square of its length."""
_MEASURED_FROM = 16 << 10
"""A shorter message of an ordinary schema cannot be past a limit that matters, so it is read at once."""
_WIDTHS = {"null": 0, "boolean": 1, "float": 4, "double": 8}
_VARINTS = ("int", "long", "enum")
_RECORDS = ("record", "error")

Named = dict[str, Any]
"""The schemas of the named types, by their full names."""


class TooLarge(Exception):
    """The message is past a limit. The text says which."""


def avro_reader(schema: Any, named: Named) -> Callable[[io.BytesIO], Any]:
    """Takes a schema that fastavro has parsed. The reader raises TooLarge, or whatever bad bytes lead fastavro into."""
    from fastavro import schemaless_reader

    is_ordinary = _is_ordinary(schema, named)

    def read(body: io.BytesIO) -> Any:
        data = body.getvalue()
        if not is_ordinary or len(data) >= _MEASURED_FROM:
            _Measure(data, named).skip(schema, 0)
        return schemaless_reader(body, schema, None)

    return read


def _is_ordinary(schema: Any, named: Named) -> bool:
    """Whether every value takes at least a byte, and nesting is too shallow to pass VALUES_PER_BYTE."""

    @cache
    def fits_by_name(name: str, depth: int) -> bool:
        return fits(named[name], depth) if name in named else name != "null"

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

    return fits(schema, 0)


class _Measure:
    """Steps over a message's values and counts them, without making any."""

    def __init__(self, data: bytes, named: Named) -> None:
        self._data, self._named = data, named
        self._at = self._values = 0
        self._limit = min(VALUES_FOR_FREE + VALUES_PER_BYTE * len(data), MAX_VALUES)

    def skip(self, node: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise TooLarge(f"it is nested over {MAX_DEPTH} deep")
        while isinstance(node, list):
            node = node[self._long()]
        node = self._named.get(node, {"type": node}) if isinstance(node, str) else node
        kind = node["type"]
        self._count(1)
        if kind in _RECORDS:
            for field in node["fields"]:
                self.skip(field["type"], depth + 1)
        elif kind in ("array", "map"):
            inner = node["items" if kind == "array" else "values"]
            while size := self._block():
                if kind == "array" and isinstance(inner, str) and inner in _WIDTHS:
                    self._count(size)
                    self._advance(size * _WIDTHS[inner])
                    continue
                for _ in range(size):
                    self._advance(self._long() if kind == "map" else 0)
                    self.skip(inner, depth + 1)
        elif kind in _VARINTS:
            self._long()
        else:
            length = _WIDTHS[kind] if kind in _WIDTHS else node["size"] if kind == "fixed" else self._long()
            if node.get("logicalType") == "decimal" and length > LONGEST_DECIMAL:
                raise TooLarge(f"it has a decimal of over {LONGEST_DECIMAL:,} bytes")
            self._advance(length)

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > self._limit:
            raise TooLarge(f"its {len(self._data):,} bytes of Avro expand to over {self._limit:,} values")

    def _block(self) -> int:
        """The number of entries in the next block. After a negative number comes the block's size in bytes."""
        if (size := self._long()) < 0:
            self._long()
        return abs(size)

    def _advance(self, length: int) -> None:
        if not 0 <= length <= len(self._data) - self._at:
            raise EOFError("a length is past the end of the message")
        self._at += length

    def _long(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._data[self._at]
            self._at += 1
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number >> 1 ^ -(number & 1)
        raise ValueError("a number is longer than 10 bytes")
