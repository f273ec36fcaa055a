"""A column for the names that users choose, since PostgreSQL's text cannot hold NUL."""

from sqlalchemy import Dialect, Text, TypeDecorator


class Name(TypeDecorator[str]):
    """U+0001 is the escape, so any ordinary name is stored as it is."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\1", "\1b").replace("\0", "\1a")

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value.replace("\1a", "\0").replace("\1b", "\1") if isinstance(value, str) else value
