"""Stores a model's fits: results that took long to compute from its buckets, and that can be computed again.

Unlike any other stored value, a damaged fit is no error. It fails its checksum here, and is then taken to be absent.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
import sqlalchemy as sql
import zstandard
from xxhash import xxh3_64_digest

from monitor.store.database import Database
from monitor.store.schema import fits

T = TypeVar("T")

_CHECKSUM_BYTES = 8
_OF_MODEL = fits.c.shard == sql.bindparam("of_shard"), fits.c.model == sql.bindparam("of_model")
_NAMED = fits.c.name == sql.bindparam("of_name")
_READ = sql.select(fits.c.body).where(*_OF_MODEL, _NAMED)
_DELETE = fits.delete().where(*_OF_MODEL, _NAMED)


class FitHeader(msgspec.Struct, frozen=True):
    """What a fit rests on. The times are event times."""

    key: bytes  # a digest of all that is not in the buckets
    start: int
    end: int
    step: int  # the buckets of the range were read in multiples of this length
    reads_outcomes: bool  # true if the features do not matter, and false if the outcomes do not


class FitStore:
    """The stored fits of one model, by name."""

    def __init__(self, database: Database, model: str) -> None:
        self.model = model
        self._database = database
        self._owner = {"shard": database.shard, "model": model}
        self._of_owner = {"of_shard": database.shard, "of_model": model}

    def read_headers(self) -> dict[str, FitHeader | None]:
        """Returns each fit's header, or None where that cannot be read."""
        rows = self._database.connection.execute(
            sql.select(fits.c.name, fits.c.header).where(*_OF_MODEL), self._of_owner
        )
        return {name: _decode_header(header) for name, header in rows}

    def read_body(self, name: str) -> bytes:
        body = self._database.connection.scalar(_READ, self._of_owner | {"of_name": name})
        return body if isinstance(body, bytes) else b""

    def write(self, removed: Collection[str], added: Mapping[str, tuple[FitHeader, bytes]]) -> None:
        """Deletes some fits, and then adds others. The changes become durable with the database's commit."""
        if removed:
            self._database.connection.execute(_DELETE, [self._of_owner | {"of_name": name} for name in removed])
        if added:
            rows = [
                {**self._owner, "name": name, "header": msgspec.msgpack.encode(header), "body": body}
                for name, (header, body) in added.items()
            ]
            self._database.connection.execute(fits.insert(), rows)


def pack_fit(header: FitHeader, fit: object) -> bytes:
    """Packs dataclasses, containers and arrays as compressed MessagePack. The checksum covers the header too."""
    content = zstandard.compress(msgspec.msgpack.encode(fit, enc_hook=_encode_array), level=1)
    return _checksum(header, content) + content


def unpack_fit(header: FitHeader, body: bytes, kind: type[T]) -> T | None:
    """Returns the fit that was packed with this header, or None if the body is damaged."""
    checksum, content = body[:_CHECKSUM_BYTES], body[_CHECKSUM_BYTES:]
    if checksum != _checksum(header, content):
        return None
    return msgspec.msgpack.decode(zstandard.decompress(content), type=kind, dec_hook=_decode_array)


def _checksum(header: FitHeader, content: bytes) -> bytes:
    return xxh3_64_digest(msgspec.msgpack.encode(header) + content)


def _decode_header(stored: bytes) -> FitHeader | None:
    try:
        return msgspec.msgpack.decode(stored, type=FitHeader)
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError):
        return None


def _encode_array(array: Any) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _decode_array(_kind: type, encoded: Any) -> Any:
    dtype, shape, content = encoded
    return np.frombuffer(content, dtype).reshape(shape)
