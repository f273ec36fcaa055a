"""Parses messages into msgspec Structs, which is about twice as fast as parsing them into dicts.

The models' settings say which keys are read, and which hold nested objects. A sample of the batch says which keys its
messages have. Together they give a *layout*, from which the Struct types are made. A Struct refuses any other key, so a
key that is not in the layout is known to be absent without a look at each message.

A Struct takes any value for a key that is read, and leaves its meaning to the parsers in parse.py. A message that does
not fit the layout is *odd*. It is parsed into a dict, alone, and its values are put into the columns at its row.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cached_property, lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from monitor.core.arrays import Ints
from monitor.ingest.batch import Document, Unreadable
from monitor.ingest.json import read_documents
from monitor.ingest.objects import ABSENT, Dicts, Objects, Parsed, as_dicts
from monitor.ingest.presence import ProtobufMessage

Wanted = dict[str, "Wanted | None"]
"""The keys that are read. Each has the keys that are read within its object, or None if its whole value is read."""

MIN_TYPED = 256
"""A smaller batch is parsed into dicts, since sampling its layout would cost more than Structs save."""
MAX_KEYS = 128
"""msgspec finds a key that is out of order by trying every field, so a wider object is parsed into a dict."""
_SAMPLED = np.arange(32) * 0.618034 % 1
"""Where the sample is taken, as shares of the batch. Golden-ratio steps cannot align with a repeating pattern."""
_TOO_MANY_DIGITS = b"0" * 640
"""The lowest limit that Python can have on the digits of an integer."""
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


class _Key(NamedTuple):
    name: str
    is_required: bool
    content: "_Layout | Literal['value', 'skipped']"


_Layout = tuple[_Key, ...]


def wanted_keys(routes: Iterable[Sequence[str]]) -> Wanted:
    """Merge routes of keys, each of which leads to a value that is read.

    >>> wanted_keys([("txn", "id"), ("txn", "ts"), ("score",), ("score", "raw")])
    {'txn': {'id': None, 'ts': None}, 'score': None}
    """
    rests: dict[str, list[Sequence[str]]] = {}
    for route in routes:
        rests.setdefault(route[0], []).append(route[1:])
    return {key: wanted_keys(own) if all(own) else None for key, own in rests.items()}


def read_dicts(payloads: Sequence[Any]) -> tuple[Parsed, dict[int, Unreadable]]:
    """Parse payloads into dicts. The second result has the unreadable payloads by index. A tombstone is in neither."""
    documents, unreadable = read_documents(payloads)
    return Parsed(np.fromiter(documents, np.int64, len(documents)), Dicts(list(documents.values()))), unreadable


def read_structs(payloads: Sequence[Any], wanted: Wanted) -> tuple[Parsed, dict[int, Unreadable]]:
    """Parse payloads with the same results as `read_dicts`, for the wanted keys. Uses Structs where they are faster."""
    layout = _sample_layout(payloads, wanted) if len(payloads) >= MIN_TYPED else None
    if layout is None:
        return read_dicts(payloads)
    structs, misfits = _decode(payloads, layout)
    # Only `Dicts` can tell which fields of a Protobuf message were sent.
    if len(misfits) == len(payloads) or any(type(payloads[index]) is ProtobufMessage for index in misfits):
        return read_dicts(payloads)
    odd, unreadable = read_dicts([payloads[index] for index in misfits])
    objects = Structs(structs, layout, np.array(misfits, np.int64)[odd.indexes], odd.objects)
    parsed = Parsed(np.arange(len(payloads)), objects)
    if len(odd.indexes) < len(misfits):
        parsed = parsed.take(np.delete(parsed.indexes, np.delete(misfits, odd.indexes)))
    return parsed, {misfits[at]: problem for at, problem in unreadable.items()}


class Structs:
    """Objects that are held as Structs of one layout. `odd` has those at `odd_rows`, whose Structs mean nothing."""

    def __init__(self, structs: list[Any], layout: _Layout, odd_rows: Ints, odd: Objects) -> None:
        self._structs = structs
        self._layout = layout
        self._fields = _fields(layout)
        self._odd_rows = odd_rows
        self._odd = odd

    def __len__(self) -> int:
        return len(self._structs)

    @cached_property
    def keys(self) -> Set[str]:
        return self._fields.keys() | self._odd.keys

    def values(self, key: str, absent: object = ABSENT) -> list[Any]:
        if key in self._fields:
            values = list(map(attrgetter(self._attribute(key)), self._structs))
            if not self._fields[key][1].is_required and absent is not ABSENT:
                values = [absent if value is ABSENT else value for value in values]
        else:
            values = [absent] * len(self)
        for row, value in zip(self._odd_rows.tolist(), self._odd.values(key, absent), strict=True):
            values[row] = value
        return values

    def values_of_all(self, key: str) -> list[Any] | None:
        is_required = key in self._fields and self._fields[key][1].is_required
        return self.values(key) if is_required and self._odd.values_of_all(key) is not None else None

    def interleaved(self, keys: Sequence[str]) -> Iterator[Any]:
        if len(self._odd) or not all(self._fields[key][1].is_required for key in keys):
            raise KeyError(keys)
        return chain.from_iterable(map(attrgetter(*map(self._attribute, keys)), self._structs))

    def nested(self, key: str) -> Objects:
        if key in self._fields:
            attribute, (_, _, content) = self._fields[key]
            if isinstance(content, tuple):
                structs = list(map(attrgetter(attribute), self._structs))
                return Structs(structs, content, self._odd_rows, self._odd.nested(key))
        return as_dicts(self.values(key))

    def take(self, rows: Ints) -> "Structs":
        odd_rows, odd = self._odd_rows, self._odd
        if len(odd):
            among_odd = odd_rows.searchsorted(rows)
            odd_rows = np.flatnonzero(odd_rows.take(among_odd, mode="clip") == rows)
            odd = odd.take(among_odd[odd_rows])
        return Structs(list(map(self._structs.__getitem__, rows.tolist())), self._layout, odd_rows, odd)

    def _attribute(self, key: str) -> str:
        attribute, field = self._fields[key]
        assert field.content == "value", f"`FieldMapping.routes` must list the key {key!r}"
        return attribute


def _sample_layout(payloads: Sequence[Any], wanted: Wanted) -> _Layout | None:
    sample = [payloads[index] for index in np.sort(_SAMPLED * len(payloads)).astype(int).tolist()]
    if sum(isinstance(payload, bytes) for payload in sample) < len(sample) / 2:
        return None
    return _layout(list(read_documents(sample)[0].values()), wanted)


def _layout(sample: list[Document], wanted: Wanted) -> _Layout | None:
    """Return the layout of a sample's objects, or None if they have too little in common for a Struct.

    A key that only one object has, or only one lacks, is ignored, so that one odd message cannot change the layout.
    """
    counts = Counter(chain.from_iterable(sample))
    names = [name for name, count in counts.items() if count > 1 and _is_plain_key(name)]
    usual = set(names)
    is_sparse = len(names) * len(sample) > 4 * counts.total()
    if not 0 < len(names) <= MAX_KEYS or is_sparse or sum(map(usual.issuperset, sample)) < len(sample) * 3 / 4:
        return None
    return tuple(_key(name, sample, counts[name] >= len(sample) - 1, wanted) for name in names)


def _key(name: str, sample: list[Document], is_required: bool, wanted: Wanted) -> _Key:
    if name not in wanted:
        is_bulky = any(isinstance(document.get(name), list | dict) for document in sample)
        return _Key(name, False, "skipped" if is_bulky else "value")
    if (within := wanted[name]) is not None:
        objects = [document[name] for document in sample if isinstance(document.get(name), dict)]
        if len(objects) >= len(sample) - 1 and (layout := _layout(objects, within)):
            return _Key(name, True, layout)
    return _Key(name, is_required, "value")


def _is_plain_key(name: object) -> bool:
    """Return whether msgspec accepts a key for a Struct's field: text that JSON need not escape."""
    return isinstance(name, str) and name.isprintable() and '"' not in name and "\\" not in name


@lru_cache(maxsize=512)
def _fields(layout: _Layout) -> dict[str, tuple[str, _Key]]:
    """Return each key of a layout with the name of its attribute. A key need not be a Python name."""
    return {key.name: (f"field_{at}", key) for at, key in enumerate(layout)}


def _struct_type(layout: _Layout) -> type[msgspec.Struct]:
    fields: list[Any] = []
    for attribute, (name, is_required, content) in _fields(layout).values():
        kind = _struct_type(content) if isinstance(content, tuple) else {"value": Any, "skipped": msgspec.Raw}[content]
        field = msgspec.field(name=name) if is_required else msgspec.field(name=name, default=ABSENT)
        fields.append((attribute, kind, field))
    return msgspec.defstruct("Message", fields, kw_only=True, forbid_unknown_fields=True, gc=False)


@lru_cache(maxsize=256)
def _decoder(layout: _Layout) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(_struct_type(layout))


def _decode(payloads: Sequence[Any], layout: _Layout) -> tuple[list[Any], list[int]]:
    """Return a Struct for each payload, and the indexes of the misfits, whose Structs are only placeholders."""
    structs: list[Any] = []
    misfits, remaining, decode = [], iter(payloads), _decoder(layout).decode
    while len(structs) < len(payloads):
        # `extend` keeps what it read before an error, so the fast path resumes after each misfit.
        try:
            structs.extend(map(decode, remaining))
        except (ValueError, TypeError, RecursionError):
            misfits.append(len(structs))
            structs.append(None)
    if _skips(layout):
        misfits = [at for at, struct in enumerate(structs) if struct is None or _may_hide_fault(payloads[at])]
    borrowed = next((struct for struct in structs if struct is not None), None)
    for index in misfits:
        structs[index] = borrowed
    return structs, misfits


def _skips(layout: _Layout) -> bool:
    return any(_skips(content) if isinstance(content, tuple) else content == "skipped" for _, _, content in layout)


def _may_hide_fault(payload: bytes) -> bool:
    """Return whether a payload may have a fault that msgspec overlooks in a value that it skips.

    Those are bytes that are not UTF-8, and an integer that is too long for Python.
    """
    if not payload.isascii():
        try:
            payload.decode()
        except UnicodeDecodeError:
            return True
    return len(payload) > len(_TOO_MANY_DIGITS) and _TOO_MANY_DIGITS in payload.translate(_DIGITS_AS_ZEROS)
