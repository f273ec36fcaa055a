"""Giving each prediction its features' bins, and fitting those of the numeric ones first.

Bins that were fitted to a busy model's first seconds would miss the rest of the day. So the first stretch of time is
only sampled. The sample is the ids with the lowest hashes, which does not depend on order or batch size.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from monitor.aggregates.deltas import CellDeltas, DeltaBuilder
from monitor.aggregates.statistics import Stat
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Bools, Floats, run_starts, stack
from monitor.core.times import MAX_TIME
from monitor.join.codebook import Codebook
from monitor.join.features import OUTPUT
from monitor.join.records import FieldTraffic
from monitor.store.journal import Journal

LARGEST_SAMPLE = 10_000
SMALLEST_SAMPLE = 100


def sample_dtype(codebook: Codebook) -> np.dtype:
    size = len(codebook.features)
    identity = [("hi", "<u8"), ("scorer", "<u4"), ("version", "<u2"), ("ts", "<i8"), ("expires", "<i8")]
    # Each row has the start of the stretch, since the first row itself may leave the sample.
    return np.dtype([*identity, ("began", "<i8"), ("values", "<f8", (size,)), ("sampled", "?", (size,))])


class Binning:
    def __init__(self, settings: ModelSettings, codebook: Codebook, journal: Journal, sampled_for: int) -> None:
        self._settings = settings
        self._bucket = settings.timing.bucket
        self._features = codebook.features
        self._codes = codebook.feature_codes
        self._journal = journal
        self._sampled_for = sampled_for
        self._dtype = sample_dtype(codebook)
        self.read_sample()

    def read_sample(self) -> None:
        self._sample = _lowest(stack([np.empty(0, self._dtype), *self._journal.read()]))

    def fit_to(self, tables: Iterable[pa.Table]) -> None:
        """Fits whatever is not fitted yet to a reference file, where that has values for it."""
        columns = [dict(self._columns(table)) for table in tables]
        for code in self._unfitted if columns else ():
            values = np.concatenate([found[code] for found in columns])
            if np.isfinite(values).any():
                self._features[code].fit(values)

    def assign(self, table: pa.Table, records: Array, traffic: FieldTraffic, live: bool = False) -> list[CellDeltas]:
        """Fills in the records' bins. If they are `live` and complete the sample, returns the sample's cells."""
        columns = dict(self._columns(table))
        unfitted = self._unfitted
        sampled = self._warm_up(records, columns) if unfitted and live else np.ones(len(records), bool)
        sampled_cells = [] if sampled.all() else self._fit(unfitted)
        for code, column in columns.items():
            feature = self._features[code]
            if feature.kind == "categorical":
                records["bins"][:, code] = feature.bins_of_categories(column, traffic[f"feature {code}"])
            elif feature.is_ready:
                records["bins"][:, code] = feature.bins_of_numbers(column)
            if code in unfitted:
                records["bins"][sampled, code] = 0
        return sampled_cells

    def sampled_missing_rate(self, code: int, version: int) -> float | None:
        """For a feature that is not fitted yet."""
        mine = self._sample[self._sample["sampled"][:, code] & (self._sample["version"] == version)]
        return float(np.isnan(mine["values"][:, code]).mean()) if len(mine) else None

    def save(self, clock: int) -> None:
        self._journal.save(clock)

    @property
    def _unfitted(self) -> list[int]:
        watched = [
            code for name, code in self._codes.items() if name != OUTPUT or self._settings.ml_task.has_output_drift
        ]
        return [code for code in watched if not self._features[code].is_ready]

    def _columns(self, table: pa.Table) -> Iterator[tuple[int, Floats | pa.Array]]:
        task = self._settings.ml_task
        if task.has_output_drift:
            output = table["output"].combine_chunks().flatten().to_numpy(zero_copy_only=False).reshape(len(table), -1)
            values = task.drift_values(table["served"].to_numpy(), output)
            yield self._codes[OUTPUT], values if task.output_kind == "numeric" else pa.array(task.classes).take(values)
        for at, (name, kind) in enumerate(self._settings.features.items()):
            column = table[f"feature_{at}"]
            yield self._codes[name], column.to_numpy() if kind == "numeric" else column.combine_chunks()

    def _warm_up(self, records: Array, columns: dict[int, Floats]) -> Bools:
        """Returns which records belong to the sampled stretch."""
        times, unfitted = records["ts"], self._unfitted
        began = min(times.min(), self._sample["began"].min(initial=MAX_TIME))
        early: Bools = times < began + self._sampled_for
        early[np.argsort(times, kind="stable")[: max(SMALLEST_SAMPLE - len(self._sample), 0)]] = True
        full = len(self._sample) == LARGEST_SAMPLE
        chosen = early & (records["hi"] < self._sample["hi"][-1]) if full else early
        added = np.zeros(np.count_nonzero(chosen), self._dtype)
        for name in ("hi", "scorer", "version", "ts"):
            added[name] = records[name][chosen]
        for code in unfitted:
            added["values"][:, code], added["sampled"][:, code] = columns[code][chosen], True
        added["began"], added["expires"] = began, MAX_TIME
        if len(added):
            added = _lowest(added)
            self._journal.append(added)
            self._sample = _lowest(stack([self._sample, added]))
        return early

    def _fit(self, unfitted: list[int]) -> list[CellDeltas]:
        sample = self._sample
        bins = np.zeros(sample["values"].shape, np.uint8)
        for code in unfitted:
            # A feature that was configured a moment ago is in none of the rows, and gets a stretch of its own.
            if (given := sample["sampled"][:, code]).sum() >= min(SMALLEST_SAMPLE, len(sample)):
                self._features[code].fit(sample["values"][given, code])
                bins[given, code] = self._features[code].bins_of_numbers(sample["values"][given, code])
        starts, no_segments = sample["ts"] // self._bucket * self._bucket, np.empty((len(sample), 0), np.int64)
        builder = DeltaBuilder(starts, sample["version"].astype(np.int64), no_segments, bins)
        # Each row stands for several, or a window that reaches past the sample would lean to its later hours.
        weight = np.full(len(sample), 2.0**64 / sample["hi"][-1] if len(sample) == LARGEST_SAMPLE else 1)
        builder.add_by_feature(Stat.FEATURE, excess_weight=weight - 1, excess_weight_squared=weight**2 - 1)
        self._sample = sample[:0]
        self._journal.clear()
        return builder.parts


def _lowest(sample: Array) -> Array:
    """In order of hash, without repeats."""
    sample = sample.take(np.lexsort((sample["scorer"], sample["hi"])))
    return sample.compress(run_starts(sample["hi"], sample["scorer"]))[:LARGEST_SAMPLE]
