"""Tells whether the value of a Protobuf field was sent, or is only the field's default.

Protobuf sends nothing for a *plain* field at its default, such as an `int32` at 0 or an empty list. A 0 there may
therefore mean "not set". `FieldMapping.counts_as_missing` decides what that means for each field of an event.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from monitor.core.arrays import Bools, Ints


class Presence(IntEnum):
    NO_FIELD = 0
    """The object has no such key, or is no Protobuf message."""
    CERTAIN = 1
    """The field is null or empty text unless it was set, as an `optional` field and a `string` are."""
    SENT = 2
    """A plain field has another value than its default."""
    DEFAULT = 3
    """A plain field has a default other than 0, false or empty: an enum's first name."""
    ZERO = 4
    """A plain field is 0, false or empty."""


UNSENT = (Presence.DEFAULT, Presence.ZERO)
PLAIN = (Presence.SENT, *UNSENT)


class ProtobufMessage(dict[str, Any]):
    """A Protobuf message's fields by name. `defaults` has the default of each plain field."""

    __slots__ = ("defaults",)

    def __init__(self, fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self.defaults = defaults

    def __or__(self, other: Any) -> Any:
        """Keep the defaults when an event gains its reserved keys."""
        joined = ProtobufMessage(self, self.defaults)
        joined.update(other)
        return joined


def presences(objects: Sequence[Any], key: str) -> Ints:
    """Return the `Presence` of a key in each object."""
    found = np.zeros(len(objects), np.int64)
    for row, each in enumerate(objects):
        if type(each) is ProtobufMessage and key in each:
            if key not in each.defaults:
                found[row] = Presence.CERTAIN
            elif (value := each[key]) != each.defaults[key]:
                found[row] = Presence.SENT
            else:
                found[row] = Presence.DEFAULT if value else Presence.ZERO
    return found


def blanked(values: list[Any], is_unset: Bools) -> list[Any]:
    """Return the values with None in place of those that are not set."""
    if not is_unset.any():
        return values
    return [None if unset else value for value, unset in zip(values, is_unset.tolist(), strict=True)]
