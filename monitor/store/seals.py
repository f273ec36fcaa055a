"""A checksum on every stored blob, since the database itself would hand back a damaged one without a word."""

from sqlalchemy import Dialect, LargeBinary, TypeDecorator
from xxhash import xxh3_64_digest

_SEAL_BYTES = 8


class Damaged(Exception):
    """What was read is not what was written."""


class Sealed(TypeDecorator[bytes]):
    """Reading a column of this type raises Damaged if its bytes have changed."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: bytes | None, dialect: Dialect) -> bytes | None:
        return None if value is None else value + xxh3_64_digest(value)

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> bytes:
        if not isinstance(value, bytes) or xxh3_64_digest(body := value[:-_SEAL_BYTES]) != value[-_SEAL_BYTES:]:
            raise Damaged("a stored value does not match its checksum")
        return body
