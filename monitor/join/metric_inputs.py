"""Keeps, in a prediction's record, the features and segments that custom metrics read once its label has come.

The record's bins and codes would not do: a bin is a range, and a rare segment value is pooled as `__other__`. Each
input that a definition has ever read has a slot, of 8 bytes for a number and TEXT_BYTES for a text.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from monitor.config.model import ModelSettings
from monitor.config.spelling import OTHER
from monitor.core.arrays import Array
from monitor.tasks.definitions import Column, Definition

TEXT_BYTES = 48
"""A longer text, in UTF-8, is kept as `__other__`, and its row counts as failed."""
_FIELDS = {"number": ("metric_numbers", "<f8"), "text": ("metric_texts", f"S{TEXT_BYTES}")}


class MetricInputs:
    """The slots of some definitions' inputs. Appending a definition moves no slot."""

    def __init__(self, definitions: Iterable[Definition]) -> None:
        inputs = dict.fromkeys(column for definition in definitions for column in definition.inputs)
        self._slots = {kind: [column.name for column in inputs if column.type == kind] for kind in _FIELDS}

    @property
    def fields(self) -> list[Any]:
        """The record's fields. There are none if no metric reads an input."""
        return [(*_FIELDS[kind], (len(names),)) for kind, names in self._slots.items() if names]

    def of(self, records: Array, column: Column) -> Array:
        """Returns a view of one input. It means something only in the records that were read under its definition."""
        return records[_FIELDS[column.type][0]][:, self._slots[column.type].index(column.name)]

    def fill(self, records: Array, table: pa.Table, settings: ModelSettings) -> None:
        """Copies the inputs of the configured metrics from the decoder's table."""
        for column in {column for metric in settings.ml_task.custom for column in metric.definition.inputs}:
            if column.name in settings.features:
                decoded = table[f"feature_{[*settings.features].index(column.name)}"]
            else:
                decoded = table[f"segment_{[*settings.segments].index(column.name)}"]
            is_text = column.type == "text"
            self.of(records, column)[:] = as_bytes(decoded.combine_chunks()) if is_text else decoded.to_numpy()


def as_bytes(texts: pa.Array) -> Array:
    """Converts texts to the form in which a record keeps them."""
    encoded = texts.dictionary_encode()
    distinct = encoded.dictionary.cast(pa.large_binary()).to_pylist()
    kept = [text if len(text) <= TEXT_BYTES else OTHER.encode() for text in distinct]
    return np.asarray(np.array(kept, _FIELDS["text"][1]).take(encoded.indices.to_numpy()))
