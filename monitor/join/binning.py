"""Gives each prediction the bins of its features, and first fits the bins of the numeric features to a sample.

Bins that were fitted to a busy model's first seconds would miss the rest of the day. So the predictions of a *sampling
period* get no bins for the unfitted features, and are only sampled. When the first prediction after that period comes,
the bins are fitted. The sample is then counted, with weights, to represent all the predictions of the period.

The sample is the ids with the lowest hashes, so it does not depend on the order or the size of the batches.
Embeddings have samples of their own, and embeddings.py gives them their bins.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa

from monitor.aggregates.deltas import CellDeltas, DeltaBuilder
from monitor.aggregates.statistics import Stat
from monitor.core.arrays import Array, Bools, Floats, run_starts, stack
from monitor.core.times import MAX_TIME
from monitor.ingest.tables import hash_ids
from monitor.ingest.vectors import Vectors
from monitor.join.codebook import Codebook
from monitor.join.embeddings import Embedding, count_unusable
from monitor.join.features import OUTPUT
from monitor.join.outcomes import bucket_starts
from monitor.join.records import FieldTraffic
from monitor.join.sample_minimum import earliest_until_filled
from monitor.join.scope import Scope
from monitor.join.vector_sample import PIECE, VectorSample
from monitor.store.journal import Journal

MAX_SAMPLE_SIZE = 10_000
MIN_SAMPLE_SIZE = 100
"""The sampling period lasts until the sample has at least this many predictions."""


def sample_dtype(codebook: Codebook) -> np.dtype:
    features = len(codebook.features)
    return np.dtype(
        [
            ("id_hi", "<u8"),
            ("version_hash", "<u4"),
            ("version", "<u2"),
            ("ts", "<i8"),
            ("expires", "<i8"),
            ("began", "<i8"),  # the sampling period's start; in every row, since the earliest row may be evicted
            ("values", "<f8", (features,)),
            ("sampled", "?", (features,)),  # which features were being sampled when the row was added
            ("excess_weight", "<f8"),  # as in the prediction's record
        ]
    )


class Binning:
    """Bins one model's features. `open_journal` opens a sample's journal. `sampling_period` is in event time."""

    def __init__(
        self, codebook: Codebook, open_journal: Callable[[str, np.dtype], Journal], sampling_period: int
    ) -> None:
        self._settings = codebook.settings
        self._features = codebook.features
        self._codes = codebook.feature_codes
        self._sampling_period = sampling_period
        self._dtype = sample_dtype(codebook)
        self._journal = open_journal("sample", self._dtype)
        self.read_sample()
        stored = (code for code, feature in enumerate(self._features) if feature.kind == "embedding")
        self._vectors = {code: VectorSample(open_journal(f"vectors {code}", PIECE)) for code in stored}
        self._embedding_codes = codebook.embedding_codes
        self._embeddings = {
            name: Embedding(self._features[codes.start : codes.stop], self._vectors[codes.start], sampling_period)
            for name, codes in codebook.embedding_codes.items()
        }

    def read_sample(self) -> None:
        """Loads the sample from the journal, to which a cluster's other workers add too."""
        self._sample = _lowest_hashes(stack([np.empty(0, self._dtype), *self._journal.read()]))

    def fit_to(self, tables: Iterable[pa.Table]) -> None:
        """Fits each unfitted feature to the predictions of the reference files, if those have values for it."""
        tables = list(tables)
        columns = [dict(self._columns(table)) for table in tables]
        if not columns:
            return
        for name, embedding in self._embeddings.items():
            embedding.fit_to([(table, self._vectors_in(table, name)) for table in tables])
        for code in self._unfitted:
            values = np.concatenate([by_code[code] for by_code in columns])
            if np.isfinite(values).any():
                self._features[code].fit(values)

    def assign(self, table: pa.Table, records: Array, traffic: FieldTraffic) -> None:
        """Fills in the bins of a reference file's records, for the features that have bins. Nothing is sampled."""
        self._assign(dict(self._columns(table)), records, traffic)
        for name, codes in self._embedding_codes.items():
            records["bins"][:, codes] = self._embeddings[name].bins_of_reference(table, self._vectors_in(table, name))

    def assign_live(self, table: pa.Table, records: Array, traffic: FieldTraffic) -> list[CellDeltas]:
        """Fills in the bins of live records, and samples the unfitted features.

        If these records end the sampling period, returns the sample's counts by bin. Otherwise returns an empty list.
        """
        return [*self._assign_scalars(table, records, traffic), *self._assign_embeddings(table, records)]

    def data_warnings(self, records: Array) -> Counter[str]:
        """Counts the records that have an embedding that cannot be used, once they have their bins."""
        first_codes = [codes.start for codes in self._embedding_codes.values()]
        return count_unusable(records["bins"][:, first_codes]) if first_codes else Counter()

    def _assign_embeddings(self, table: pa.Table, records: Array) -> Iterator[CellDeltas]:
        for name, codes in self._embedding_codes.items():
            # In a join by unit, `id_hi` has the unit's hash mixed in.
            ids = (
                records["id_hi"] ^ records["unit"][:, 0]
                if self._settings.labels.join_on == "unit"
                else records["id_hi"]
            )
            bins, sampled = self._embeddings[name].bins_of_live(table, self._vectors_in(table, name), records, ids)
            records["bins"][:, codes] = bins
            if sampled:
                yield from self._count(sampled.heads, np.pad(sampled.bins, ((0, 0), (codes[1], 0))), sampled.represents)

    def _vectors_in(self, table: pa.Table, name: str) -> Vectors:
        return Vectors.of(table[f"feature_{[*self._settings.features].index(name)}"].combine_chunks())

    def _assign_scalars(self, table: pa.Table, records: Array, traffic: FieldTraffic) -> list[CellDeltas]:
        columns, unfitted = dict(self._columns(table)), self._unfitted
        if not unfitted:
            self._assign(columns, records, traffic)
            return []
        in_period = self._add_to_sample(records, columns, unfitted)
        sampled_cells = [] if in_period.all() else self._fit(unfitted)
        self._assign(columns, records, traffic)
        for code in unfitted:
            records["bins"][in_period, code] = 0  # These rows are counted through the sample instead.
        return sampled_cells

    def sampled_missing_rate(self, code: int, version: int) -> float | None:
        """Returns the share of a version's sampled predictions that lack an unfitted feature; None if unsampled."""
        rows = self._sample[self._sample["sampled"][:, code] & (self._sample["version"] == version)]
        return float(np.isnan(rows["values"][:, code]).mean()) if len(rows) else None

    def forget(self, scope: Scope) -> None:
        """Takes a scope's predictions out of the saved sample. The sampling period begins with those that are left."""
        for vectors in self._vectors.values():
            vectors.remove(scope.holds)
        self._journal.remove(scope.holds)
        self.read_sample()
        if len(self._sample) and scope.start <= self._sample["began"].min() < scope.end:
            self._sample["began"] = self._sample["ts"].min()
            self._journal.clear()
            self._journal.append(self._sample)

    def forget_vectors(self, ids: Collection[str]) -> None:
        """Takes some ids' vectors out of the saved samples."""
        for vectors in self._vectors.values():
            vectors.remove(lambda pieces: np.isin(pieces["id_hi"], hash_ids([*ids])[0]))

    def save(self, clock: int) -> None:
        """Writes the samples. Vectors are deleted if their embedding is fitted, replaced or no longer configured."""
        self._journal.save(clock)
        for code, vectors in self._vectors.items():
            if self._features[code].projections or code not in self._codes.values():
                vectors.clear()
            else:
                vectors.save(clock)

    @property
    def _unfitted(self) -> list[int]:
        """The codes of the watched features that have no bins yet."""
        has_output = self._settings.ml_task.has_output_drift
        watched = [code for name, code in self._codes.items() if name != OUTPUT or has_output]
        return [code for code in watched if not self._features[code].is_ready]

    def _columns(self, table: pa.Table) -> Iterator[tuple[int, Floats | pa.Array]]:
        """Yields each feature's code and its values: numbers if it is numeric, and texts if it is categorical."""
        task = self._settings.ml_task
        if task.has_output_drift:
            output = table["output"].combine_chunks().flatten().to_numpy(zero_copy_only=False).reshape(len(table), -1)
            values = task.drift_values(table["served"].to_numpy(), output)
            yield self._codes[OUTPUT], values if task.output_kind == "numeric" else pa.array(task.classes).take(values)
        for at, (name, kind) in enumerate(self._settings.features.items()):
            if kind != "embedding":
                column = table[f"feature_{at}"]
                yield self._codes[name], column.to_numpy() if kind == "numeric" else column.combine_chunks()

    def _assign(self, columns: dict[int, Floats | pa.Array], records: Array, traffic: FieldTraffic) -> None:
        for code, column in columns.items():
            feature = self._features[code]
            if feature.kind == "categorical":
                records["bins"][:, code] = feature.bins_of_categories(column, traffic[f"feature {code}"])
            elif feature.is_ready:
                records["bins"][:, code] = feature.bins_of_numbers(column)

    def _add_to_sample(self, records: Array, columns: dict[int, Floats], unfitted: list[int]) -> Bools:
        """Samples the records that belong to the sampling period, and returns which records those are."""
        times = records["ts"]
        began = min(times.min(), self._sample["began"].min(initial=MAX_TIME))
        in_period: Bools = times < began + self._sampling_period
        lacking = MIN_SAMPLE_SIZE - len(self._sample)
        in_period[earliest_until_filled(times, records["id_hi"], records["version_hash"], self._sample, lacking)] = True
        is_full = len(self._sample) == MAX_SAMPLE_SIZE
        chosen = in_period & (records["id_hi"] < self._sample["id_hi"][-1]) if is_full else in_period
        added = np.zeros(np.count_nonzero(chosen), self._dtype)
        for name in ("id_hi", "version_hash", "version", "ts"):
            added[name] = records[name][chosen]
        for code in unfitted:
            added["values"][:, code], added["sampled"][:, code] = columns[code][chosen], True
        added["excess_weight"] = records["excess_weight"][chosen].sum(axis=1)
        added["began"], added["expires"] = began, MAX_TIME
        if len(added):
            added = _lowest_hashes(added)
            self._journal.append(added)
            self._sample = _lowest_hashes(stack([self._sample, added]))
        return in_period

    def _fit(self, unfitted: list[int]) -> list[CellDeltas]:
        """Fits the features to the sample, empties the sample, and returns its counts by bin."""
        sample = self._sample
        bins = np.zeros(sample["values"].shape, np.uint8)
        for code in unfitted:
            # A feature that was configured a moment ago is in too few rows, and gets a sampling period of its own.
            if (rows := sample["sampled"][:, code]).sum() >= min(MIN_SAMPLE_SIZE, len(sample)):
                self._features[code].fit(sample["values"][rows, code])
                bins[rows, code] = self._features[code].bins_of_numbers(sample["values"][rows, code])
        # If the hashes of a full sample reach a tenth of their range, each row represents ten predictions. Without that
        # weight, a window that reaches past the sampling period would be biased towards its later hours.
        represents = 2.0**64 / sample["id_hi"][-1] if len(sample) == MAX_SAMPLE_SIZE else 1
        self._sample = sample[:0]
        self._journal.clear()
        return self._count(sample, bins, represents)

    def _count(self, sample: Array, bins: Array, represents: Floats | float) -> list[CellDeltas]:
        """Counts a sample's rows by bin, each with the weight of the predictions that it represents."""
        starts, no_segments = bucket_starts(sample, self._settings), np.empty((len(sample), 0), np.int64)
        builder = DeltaBuilder(starts, sample["version"].astype(np.int64), no_segments, bins)
        weight = (sample["excess_weight"] + 1) * represents
        builder.add_by_feature(Stat.FEATURE, excess_weight=weight - 1, excess_weight_squared=weight**2 - 1)
        return builder.parts


def _lowest_hashes(sample: Array) -> Array:
    """Returns the rows with the lowest hashes, at most MAX_SAMPLE_SIZE, in order of hash and without duplicates."""
    sample = sample.take(np.lexsort((sample["version_hash"], sample["id_hi"])))
    return sample.compress(run_starts(sample["id_hi"], sample["version_hash"]))[:MAX_SAMPLE_SIZE]
