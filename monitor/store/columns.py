"""Defines two column types: blobs that carry a checksum, and names that may contain any character."""

from sqlalchemy import Dialect, LargeBinary, Text, TypeDecorator
from xxhash import xxh3_64_digest

_CHECKSUM_BYTES = 8


class Name(TypeDecorator[str]):
    """A name that a user chose. PostgreSQL's text cannot hold NUL, so that is escaped.

    The escape character is U+0001, so any ordinary name is stored as it is.
    """

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\1", "\1b").replace("\0", "\1a")

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value.replace("\1a", "\0").replace("\1b", "\1") if isinstance(value, str) else value


class CorruptState(Exception):
    """The stored state differs from what was written."""


class Checksummed(TypeDecorator[bytes]):
    """A blob followed by its 8-byte checksum. Reading it raises `CorruptState` if its bytes have changed.

    The database itself would return a damaged blob without any error.
    """

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: bytes | None, dialect: Dialect) -> bytes | None:
        return None if value is None else value + xxh3_64_digest(value)

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> bytes:
        if not isinstance(value, bytes) or xxh3_64_digest(body := value[:-_CHECKSUM_BYTES]) != value[-_CHECKSUM_BYTES:]:
            raise CorruptState("a stored value does not match its checksum")
        return body
