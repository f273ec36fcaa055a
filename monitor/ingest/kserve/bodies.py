"""Splits the body of a KServe request or response into rows, in the V1 protocol or in V2, the Open Inference Protocol.

Every function raises a ValueError that says what is wrong with a bad body.
"""

import json
import math
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from monitor.ingest import parse
from monitor.ingest.batch import Document, Unreadable
from monitor.ingest.calls import MAX_ROWS
from monitor.ingest.json import read_json

MAX_TENSORS = 1000
MAX_AXES = 8
MAX_VALUES = 4_000_000
"""The maximum number of values in all the tensors of one body."""

_DTYPES = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8", "BF16": "<u2"} | {
    f"{name}{bits}": f"<{code}{bits // 8}" for name, code in (("INT", "i"), ("UINT", "u")) for bits in (8, 16, 32, 64)
}
_LENGTH_BYTES = 4
"""Each entry of a binary BYTES tensor follows its length, which takes this many bytes."""
_METADATA_KEYS = {"live", "ready", "status", "models", "extensions", "platform", "versions", "model_version_status"}
_OTHER_ANSWER_KEYS = {"model_spec", "model_stats", "explanations", "load", "unload"}
"""With `_METADATA_KEYS`, the keys by which a model server's answers other than predictions are known."""


class Body(NamedTuple):
    document: Document
    """The body's JSON."""
    columns: dict[str | None, list[Any]]
    """The inputs or the outputs by name, each with a value for each row. V1's one list of rows has the name None."""


def read_body(body: Document | bytes, is_request: bool) -> Body | None:
    """Read a request or a response. None means a call that predicts nothing, such as a GET of the model's metadata."""
    document, binary = _split(body) if isinstance(body, bytes) else (body, b"")
    rows_key, tensors_key = ("instances", "inputs") if is_request else ("predictions", "outputs")
    key = rows_key if rows_key in document else tensors_key
    if not document or (not is_request and _is_metadata(document)):
        return None
    if key not in document:
        keys = parse.short_repr([*document])
        raise ValueError(f"the body has neither `{rows_key}` (V1) nor `{tensors_key}` (V2); its keys are {keys}")
    given, columns = document[key], dict[str | None, list[Any]]()
    if key == tensors_key and isinstance(given, list) and given and _is_tensor(given[0]):
        columns = _read_tensors(given, binary)
    elif binary.strip():
        raise ValueError("something other than binary tensors follows the body's JSON")
    elif isinstance(given, list):
        columns = {None: given}
    elif isinstance(given, dict) and given and all(isinstance(column, list) for column in given.values()):
        columns = given  # TensorFlow Serving's columnar form of V1
    else:
        raise ValueError(f"`{key}` is {parse.short_repr(given)}, and not a list with an entry for each row")
    _require_at_most(len(columns), MAX_TENSORS, "tensors")
    _require_at_most(rows := max(map(len, columns.values())), MAX_ROWS, "rows")
    _require_at_most(rows * len(columns), MAX_VALUES, "values")
    return Body(document, columns)


def output_rows(response: Body) -> list[Any]:
    """Return a response's rows. A row of named tensors is an object."""
    if None not in response.columns:
        counts = {len(column) for column in response.columns.values()}
        if len(counts) > 1:
            raise ValueError(f"the response's tensors have different numbers of rows: {sorted(counts)}")
        return _transposed(response.columns)
    rows = response.columns[None]
    return _with_float_scores(rows) if {int, float} <= set(map(type, rows)) else rows


def input_rows(request: Body, count: int, width: int) -> list[Any]:
    """Return the request's rows, of which its response has `count`. `width` is the length of `columns`."""
    columns = request.columns
    given = max(map(len, columns.values()))
    if count == 1 < given == width and len(columns) == 1:
        ((name, values),) = columns.items()
        if not {list, dict} & set(map(type, values)):  # one row that was sent without an axis for the rows
            columns, given = {name: [values]}, 1
    if None in columns:
        rows = _frame_rows(columns[None], count) or columns[None]
        if (given := len(rows)) == count:
            return rows
    elif given == count:
        # A tensor of one row beside longer ones, such as a temperature, applies to them all.
        columns = {name: column * count if len(column) == 1 else column for name, column in columns.items()}
        if (given := min(map(len, columns.values()))) == count:
            return _transposed(columns)
    raise ValueError(f"the numbers of rows differ: {given:,} in the request and {count:,} in the response")


def _transposed(columns: Mapping[Any, list[Any]]) -> list[Document]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _frame_rows(instances: list[Any], count: int) -> list[Any] | None:
    """Return the rows of V1 instances that are tables, if there are `count` in all.

    KServe's Python servers make a pandas DataFrame of an instance such as {"amount": [12.5, 80], "age": [3, 41]}.
    """
    rows: list[Any] = []
    for instance in instances:
        if isinstance(instance, list) and instance and all(isinstance(row, dict) for row in instance):
            rows += instance
            continue
        if not isinstance(instance, dict) or set(map(type, instance.values())) not in ({list}, {dict}):
            return None
        first = next(iter(instance.values()))
        if any(len(column) != len(first) for column in instance.values()) or len(rows) + len(first) > count:
            return None
        if isinstance(first, dict):  # each column by the rows' labels
            if any(column.keys() != first.keys() for column in instance.values()):
                return None
            instance = {name: [column[label] for label in first] for name, column in instance.items()}
        rows += _transposed(instance)
    return rows if len(rows) == count else None


def _with_float_scores(values: list[Any]) -> list[Any]:
    """Some servers write the score 1.0 as 1, which would look like a class."""
    return [float(value) if type(value) is int and value in (0, 1) else value for value in values]


def _is_metadata(document: Document) -> bool:
    """A V2 model's metadata has `outputs` too, but they hold no data."""
    if "predictions" in document or document.keys().isdisjoint(_METADATA_KEYS | _OTHER_ANSWER_KEYS):
        return False
    if "outputs" in document:
        return "platform" in document
    # A custom server's prediction may have a `status` beside its result, and must not be skipped in silence.
    return "status" not in document or len(document) == 1


def _is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and "datatype" in value and "shape" in value


def _require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"the body has {count:,} {what}, and the limit is {limit:,}")


def _split(body: bytes) -> tuple[Document, bytes]:
    """Return a body's JSON, and the bytes that follow it.

    The logger drops the header that gives the JSON's length. A JSON object shows its own end, though, and
    `_read_tensors` requires the tensors' sizes to add up to the rest.
    """
    if not body.strip():
        return {}, b""
    document, end = read_json(body), len(body.rstrip())
    if isinstance(document, Unreadable) and body.startswith(b"{"):
        try:
            # Latin-1 has a character for each byte, so an index in the text is an index in the bytes.
            _, end = json.JSONDecoder().raw_decode(body.decode("latin-1"))
        except (ValueError, RecursionError):
            raise ValueError(f"the body is {document.detail.removeprefix('it is ')}") from None
        document = read_json(body[:end])
    if not isinstance(document, dict):
        raise ValueError(f"the body is not a JSON object, and starts with {body[:20]!r}")
    return document, body[end:]


def _read_tensors(tensors: list[Any], binary: bytes) -> dict[str | None, list[Any]]:
    _require_at_most(len(tensors), MAX_TENSORS, "tensors")
    if not all(_is_tensor(tensor) and isinstance(tensor.get("name"), str) for tensor in tensors):
        raise ValueError("a tensor lacks its `name`, `shape` or `datatype`")
    if len({tensor["name"] for tensor in tensors}) < len(tensors):
        raise ValueError("two tensors have the same name")
    shapes, sizes = [*map(_shape, tensors)], [*map(_binary_size, tensors)]
    _require_at_most(max(shape[0] for shape in shapes), MAX_ROWS, "rows")
    _require_at_most(sum(math.prod(axis or 1 for axis in shape) for shape in shapes), MAX_VALUES, "values")
    start = len(binary) - (total := sum(filter(None, sizes)))
    if start < 0 or binary[:start].strip():
        raise ValueError(f"the binary tensors should take {total:,} bytes, but {len(binary):,} follow the JSON")
    columns: dict[str | None, list[Any]] = {}
    for tensor, shape, size in zip(tensors, shapes, sizes, strict=True):
        try:
            values = _from_json(tensor) if size is None else _from_binary(tensor, binary[start : start + size])
            columns[tensor["name"]] = _as_rows(values, shape)
        except ValueError as error:
            raise ValueError(f"the tensor {parse.short_repr(tensor['name'])} {error}") from None
        start += size or 0
    return columns


def _shape(tensor: Document) -> list[int]:
    """Return a tensor's shape, whose first axis is the rows. A scalar is one row."""
    shape = tensor["shape"]
    if not isinstance(shape, list) or len(shape) > MAX_AXES or not all(map(_is_count, shape)):
        name, given = parse.short_repr(tensor["name"]), parse.short_repr(shape)
        raise ValueError(f"the tensor {name} has the shape {given}, and not up to {MAX_AXES} whole numbers from 0")
    return shape or [1]


def _binary_size(tensor: Document) -> int | None:
    parameters = tensor.get("parameters")
    size = parameters.get("binary_data_size") if isinstance(parameters, dict) else None
    if size is not None and not _is_count(size):
        raise ValueError(f"a tensor's binary_data_size is {parse.short_repr(size)}, and not a number of bytes")
    return size


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _from_json(tensor: Document) -> list[Any]:
    """Return the values of a tensor, which may be flat or nested, in row-major order."""
    values = tensor.get("data")
    if not isinstance(values, list):
        raise ValueError("has no list under `data`")
    while (types := set(map(type, values))) == {list}:
        if len(set(map(len, values))) > 1:
            raise ValueError("has lists of different lengths")
        values = [*chain.from_iterable(values)]
    if list in types:
        raise ValueError("has both lists and single values")
    return _with_float_scores(values) if int in types and str(tensor["datatype"]).startswith(("FP", "BF")) else values


def _from_binary(tensor: Document, data: bytes) -> list[Any]:
    datatype = str(tensor["datatype"])
    if datatype == "BYTES":
        return _texts(data)
    if datatype not in _DTYPES:
        raise ValueError(f"has the unknown datatype {parse.short_repr(datatype)}")
    dtype, count = np.dtype(_DTYPES[datatype]), math.prod(tensor["shape"])
    if len(data) != count * dtype.itemsize:
        raise ValueError(f"has {len(data):,} bytes for {count:,} values of {datatype}")
    array = np.frombuffer(data, dtype)
    # A bfloat16 is the upper half of a float32.
    values: list[Any] = ((array.astype("<u4") << 16).view("<f4") if datatype == "BF16" else array).tolist()
    return values


def _texts(data: bytes) -> list[str]:
    texts, end = [], 0
    while end < len(data):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise ValueError("ends in the middle of an entry")
        texts.append(data[start:end].decode(errors="backslashreplace"))
    return texts


def _as_rows(values: list[Any], shape: list[int]) -> list[Any]:
    """Return a flat list for each row, or the value itself if a row has only one."""
    if len(values) != math.prod(shape):
        raise ValueError(f"has {len(values):,} values, but its shape is {shape}")
    width = math.prod(shape[1:])
    return values if width == 1 else [values[row * width : (row + 1) * width] for row in range(shape[0])]
