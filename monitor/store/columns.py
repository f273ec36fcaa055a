"""A checksum on every stored blob, since the database itself would hand back a damaged one without a word.

A column for the names that users choose, since PostgreSQL's text cannot hold NUL.
"""

from sqlalchemy import Dialect, LargeBinary, Text, TypeDecorator
from xxhash import xxh3_64_digest

_SEAL_BYTES = 8


class Name(TypeDecorator[str]):
    """U+0001 is the escape, so any ordinary name is stored as it is."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\1", "\1b").replace("\0", "\1a")

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value.replace("\1a", "\0").replace("\1b", "\1") if isinstance(value, str) else value


class CorruptState(Exception):
    """What was read is not what was written."""


class Checksummed(TypeDecorator[bytes]):
    """Reading a column of this type raises Damaged if its bytes have changed."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: bytes | None, dialect: Dialect) -> bytes | None:
        return None if value is None else value + xxh3_64_digest(value)

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> bytes:
        if not isinstance(value, bytes) or xxh3_64_digest(body := value[:-_SEAL_BYTES]) != value[-_SEAL_BYTES:]:
            raise CorruptState("a stored value does not match its checksum")
        return body
