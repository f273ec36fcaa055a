"""Keeps, in a prediction's record, the raw values that are needed once its outcome has come.

These are the covariates of experiments, and the features and segments that custom metrics read. The record's bins and
codes would not do: a bin is a range, and a rare segment value is pooled as `__other__`. Each value that was ever
configured has a slot, of 8 bytes for a number and TEXT_BYTES for a text.
"""

from collections.abc import Iterable, Sequence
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


class RawInputs:
    """The slots of some covariates, and of some definitions' inputs. Appending to either list moves no slot."""

    def __init__(self, covariates: Sequence[str], definitions: Iterable[Definition]) -> None:
        self._covariates = covariates
        inputs = dict.fromkeys(column for definition in definitions for column in definition.inputs)
        self._slots = {kind: [column.name for column in inputs if column.type == kind] for kind in _FIELDS}

    @property
    def fields(self) -> list[Any]:
        """The last fields of the record's dtype."""
        of_metrics = [(*_FIELDS[kind], (len(names),)) for kind, names in self._slots.items() if names]
        return [("covariates", "<f8", (len(self._covariates),)), *of_metrics]

    def covariate(self, records: Array, name: str) -> Array:
        """Returns a view of one covariate. It is NaN if unknown. In a record older than its slot, it is padding."""
        return records["covariates"][:, self._covariates.index(name)]

    def metric_input(self, records: Array, column: Column) -> Array:
        """Returns a view of one input. It is valid only in the records that were read under its definition."""
        return records[_FIELDS[column.type][0]][:, self._slots[column.type].index(column.name)]

    def fill(self, records: Array, table: pa.Table, settings: ModelSettings) -> None:
        """Copies the configured covariates and metric inputs from the decoder's table."""
        # A removed experiment goes on counting for a day, though its covariate is no longer read.
        records["covariates"] = np.nan
        for at, name in enumerate(settings.covariate_fields):
            self.covariate(records, name)[:] = table[f"covariate_{at}"].to_numpy()
        for column in {column for metric in settings.ml_task.custom for column in metric.definition.inputs}:
            if column.name in settings.features:
                decoded = table[f"feature_{[*settings.features].index(column.name)}"]
            else:
                decoded = table[f"segment_{[*settings.segments].index(column.name)}"]
            is_text = column.type == "text"
            self.metric_input(records, column)[:] = (
                as_bytes(decoded.combine_chunks()) if is_text else decoded.to_numpy()
            )


def as_bytes(texts: pa.Array) -> Array:
    """Converts texts to the form in which a record keeps them."""
    encoded = texts.dictionary_encode()
    distinct = encoded.dictionary.cast(pa.large_binary()).to_pylist()
    kept = [text if len(text) <= TEXT_BYTES else OTHER.encode() for text in distinct]
    return np.asarray(np.array(kept, _FIELDS["text"][1]).take(encoded.indices.to_numpy()))
