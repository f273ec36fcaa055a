"""Gives each prediction the bins of an `embedding` feature, and first fits the embedding's directions to a sample.

An embedding has several codes in a row in the codebook, all under its name. The first counts whether each vector is
usable. Each further one is a numeric feature that counts one *component* of the usable vectors (stats/projection.py).

As with a numeric feature (binning.py), the vectors of a sampling period get no components, and are counted afterwards
through the sample. Only the sample's held-out half is counted.

Versions whose vectors are alike share a projection, and a version with another encoder gets its own. A version that
starts after the fit is measured by the projection that suits its vector best, so a new encoder shows as a change.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from monitor.config.spelling import canonical_text
from monitor.core.arrays import Array, Bools, Floats, Ints
from monitor.core.times import MAX_TIME
from monitor.ingest.vectors import Vectors
from monitor.join.features import (
    MISSING_BIN,
    OTHER_BIN,
    OUTGROWN_AT,
    USABLE_BIN,
    WRONG_LENGTH_BIN,
    ZEROS_BIN,
    Feature,
)
from monitor.join.records import hash_version, mix
from monitor.join.sample_minimum import earliest_until_filled
from monitor.join.vector_sample import HEAD, MAX_PIECES, MAX_VECTORS, PIECE_LENGTH, VectorSample
from monitor.stats.projection import COMPONENTS, RESIDUAL, SCORE_EDGES, Projection

MIN_VECTORS = 200
"""The fewest usable vectors that a projection is fitted to. The sampling period lasts until it has them."""
MAX_ENCODERS = 4
MAX_COMPARED_VERSIONS = 50
NUMBERS_PER_BATCH = 1 << 18
"""How many numbers are projected at once, so that they stay in the processor's cache."""
DATA_WARNINGS = {
    OTHER_BIN: "unreadable_embeddings",
    WRONG_LENGTH_BIN: "embeddings_of_wrong_length",
    ZEROS_BIN: "zero_embeddings",
}


@dataclass(frozen=True)
class SampledBins:
    """The held-out vectors of a sample that has been fitted, to be counted in place of the sampling period's."""

    heads: Array
    bins: Array  # with a column for each component
    represents: Floats


@dataclass(frozen=True)
class _Group:
    """Some usable vectors of one length, and the versions that sent them."""

    versions: tuple[int, ...]
    vectors: Array
    held_out: Bools


class Embedding:
    """Bins one embedding. `features` are those of its codes, and `sampling_period` is in event time (`ts`)."""

    def __init__(self, features: Sequence[Feature], sample: VectorSample, sampling_period: int) -> None:
        self._feature, *self._components = features
        self._sample = sample
        self._sampling_period = sampling_period

    def fit_to(self, tables: Sequence[tuple[pa.Table, Vectors]]) -> None:
        """Fits a projection to each version of the reference files that no earlier projection suits."""
        keys = [_version_keys(table) for table, _ in tables]
        lengths = [vectors.lengths * (_conditions(vectors) == USABLE_BIN) for _, vectors in tables]
        # The rows are taken in the order of their hashes, since a file may be sorted by topic.
        hashes = [_row_hashes(table) for table, _ in tables]
        groups = []
        for key, length in _commonest_lengths(np.concatenate(keys), np.concatenate(lengths)).items():
            own = [(of_table == key) & (each == length) for of_table, each in zip(keys, lengths, strict=True)]
            room = min(MAX_VECTORS, MAX_PIECES * PIECE_LENGTH // length)
            candidates = np.concatenate([each[chosen] for each, chosen in zip(hashes, own, strict=True)])
            highest = np.sort(candidates)[:room][-1]
            matrices, held_out = [], []
            for (_, vectors), hashed, chosen in zip(tables, hashes, own, strict=True):
                if len(rows := np.flatnonzero(chosen & (hashed <= highest))):
                    matrices.append(vectors.matrix(rows))
                    held_out.append(_is_held_out(hashed[rows]))
            groups.append(_Group((key,), np.concatenate(matrices), np.concatenate(held_out)))
        self._fit(groups)

    def bins_of_reference(self, table: pa.Table, vectors: Vectors) -> Array:
        """Returns a reference file's bins, with a column for each code. Only the held-out half gets components."""
        bins = self._bins(vectors, _version_keys(table), _conditions(vectors))
        bins[~_is_held_out(_row_hashes(table)), 1:] = 0
        return bins

    def bins_of_live(
        self, table: pa.Table, vectors: Vectors, records: Array, ids: Array
    ) -> tuple[Array, SampledBins | None]:
        """Returns the bins of live records, and those of the sample if these records end the sampling period.

        `ids` are the hashes of the records' ids.
        """
        keys, conditions = _version_keys(table), _conditions(vectors)
        if self._feature.projections:
            return self._bins(vectors, keys, conditions), None
        usable = np.flatnonzero(conditions == USABLE_BIN)
        in_period = self._in_period(records["ts"][usable], ids[usable], records["version_hash"][usable])
        sampled, is_over = usable[in_period], not in_period.all()
        if len(sampled):
            heads = np.zeros(len(sampled), HEAD)
            for name in ("version_hash", "version", "ts"):
                heads[name] = records[name][sampled]
            heads["id_hi"], heads["version_key"], heads["length"] = (
                ids[sampled],
                keys[sampled],
                vectors.lengths[sampled],
            )
            heads["excess_weight"] = records["excess_weight"][sampled].sum(axis=1)
            heads["began"], heads["expires"] = self._began(heads["ts"]), MAX_TIME
            self._sample.offer(heads, vectors, sampled)
        if is_over and (counted := self._fit_to_sample()):
            bins = self._bins(vectors, keys, conditions)
            bins[sampled, 1:] = 0  # These rows are counted through the sample instead.
            return bins, counted
        # Until the fit, the right length is the one that most of the version's sampled vectors have.
        for key, length in _commonest_lengths(self._sample.heads["version_key"], self._sample.heads["length"]).items():
            conditions[(conditions == USABLE_BIN) & (keys == key) & (vectors.lengths != length)] = WRONG_LENGTH_BIN
        return self._bins(vectors, keys, conditions), None

    def _began(self, times: Ints) -> int:
        return int(min(times.min(initial=MAX_TIME), self._sample.heads["began"].min(initial=MAX_TIME)))

    def _in_period(self, times: Ints, ids: Array, versions: Array) -> Bools:
        """Marks the times in the sampling period, which goes on until enough vectors have one length."""
        in_period: Bools = times - self._sampling_period < self._began(times)
        lacking = MIN_VECTORS - np.bincount(self._sample.heads["length"], minlength=1).max()
        in_period[earliest_until_filled(times, ids, versions, self._sample.heads, int(lacking))] = True
        return in_period

    def _fit_to_sample(self) -> SampledBins | None:
        """Fits the projections and empties the sample. Returns None if too few of its vectors have one length."""
        heads, vectors = self._sample.heads, self._sample.vectors
        held_out, groups = _is_held_out(heads["id_hi"]), []
        for key, length in _commonest_lengths(heads["version_key"], heads["length"]).items():
            rows = np.flatnonzero((heads["version_key"] == key) & (heads["length"] == length))
            groups.append(_Group((key,), vectors.matrix(rows), held_out[rows]))
        self._fit(groups)
        if not self._feature.projections:
            # The vectors are spread thinly over many versions.
            rows = np.flatnonzero(heads["length"] == np.bincount(heads["length"]).argmax())
            self._fit([_Group((), vectors.matrix(rows), held_out[rows])])
        if not self._feature.projections:
            return None
        bins = self._bins(vectors, heads["version_key"], np.where(held_out, USABLE_BIN, 0).astype(np.uint8))
        counted = SampledBins(heads[held_out], bins[held_out, 1:], 2 * self._sample.represents()[held_out])
        self._sample.clear()
        return counted

    def _fit(self, groups: Sequence[_Group]) -> None:
        """Gives each group a projection that suits it: an earlier one, or else a new one if it is large enough."""
        projections = [*self._feature.projections]
        known, members = len(projections), [list[_Group]() for _ in projections]
        for group in groups:
            suited = [at for at, each in enumerate(projections) if _suits(each, group.vectors)]
            if suited:
                members[max(suited, key=lambda at: {*group.versions} <= {*projections[at].versions})].append(group)
            elif len(group.vectors) >= MIN_VECTORS and len(projections) < known + MAX_ENCODERS:
                projections.append(Projection.fit(group.vectors, group.held_out))
                members.append([group])
        placed = {version for of_one in members for group in of_one for version in group.versions}
        self._feature.projections, norms = [], []
        for at, (projection, of_one) in enumerate(zip(projections, members, strict=True)):
            versions = {*projection.versions} - placed | {version for group in of_one for version in group.versions}
            if at >= known:
                vectors = np.concatenate([group.vectors for group in of_one])
                if len(of_one) > 1:
                    projection = Projection.fit(vectors, np.concatenate([group.held_out for group in of_one]))
                norms.append(projection.components(vectors)[0])
            if versions or not projection.versions:
                self._feature.projections.append(replace(projection, versions=tuple(sorted(versions))))
        if norms and not known:
            norm, *scores = self._components
            norm.fit(np.concatenate(norms))
            for score in scores:
                score.set_edges(SCORE_EDGES)

    def _bins(self, vectors: Vectors, keys: Ints, conditions: Array) -> Array:
        """Returns a column of bins for each code. A usable vector that no projection takes has the wrong length."""
        bins = np.zeros((len(keys), 1 + len(COMPONENTS)), np.uint8)
        bins[:, 0] = conditions
        if not (projections := self._feature.projections):
            return bins
        components, residual = np.full((len(COMPONENTS), len(keys)), np.inf), COMPONENTS.index(RESIDUAL)
        is_new_version = ~np.isin(keys, [version for each in projections for version in each.versions])
        for projection in projections:
            may_take = (conditions == USABLE_BIN) & (is_new_version | np.isin(keys, projection.versions))
            for rows in _batches(np.flatnonzero(may_take & (vectors.lengths == projection.length)), projection.length):
                own = projection.components(vectors.matrix(rows))
                components[:, rows] = np.where(own[residual] < components[residual, rows], own, components[:, rows])
        is_taken = np.isfinite(components[residual])
        bins[(conditions == USABLE_BIN) & ~is_taken, 0] = WRONG_LENGTH_BIN
        for at, (feature, values) in enumerate(zip(self._components, components, strict=True), 1):
            bins[is_taken, at] = feature.bins_of_numbers(values[is_taken])
        return bins


def count_unusable(conditions: Array) -> Counter[str]:
    """Returns the data warnings of some predictions. `conditions` has a column for each embedding's first code."""
    return +Counter({kind: int((conditions == at).any(axis=1).sum()) for at, kind in DATA_WARNINGS.items()})


def _conditions(vectors: Vectors) -> Array:
    """Returns each vector's bin under the embedding's first code, as far as that needs no projection."""
    largest = vectors.largest()
    faults = [vectors.is_missing, ~np.isfinite(largest), vectors.lengths == 0, largest == 0]
    return np.select(faults, [MISSING_BIN, OTHER_BIN, WRONG_LENGTH_BIN, ZEROS_BIN], USABLE_BIN).astype(np.uint8)


def _version_keys(table: pa.Table) -> Ints:
    """Hashes each row's version. All spellings of a version, such as 2 and 2.0, have one hash."""
    encoded = table["version"].combine_chunks().dictionary_encode()
    hashes = np.array([hash_version(canonical_text(text)) for text in encoded.dictionary.to_pylist()], np.int64)
    keys: Ints = hashes[encoded.indices.to_numpy()]
    return keys


def _commonest_lengths(keys: Ints, lengths: Ints) -> dict[int, int]:
    """Returns each version's commonest length other than 0, the version with the most such vectors first."""
    pairs, counts = np.unique((keys.astype(np.int64) << 16 | lengths)[lengths > 0], return_counts=True)
    commonest: dict[int, int] = {}
    for pair in pairs[np.argsort(-counts, kind="stable")][:MAX_COMPARED_VERSIONS].tolist():
        commonest.setdefault(pair >> 16, pair & 0xFFFF)
    return commonest


def _row_hashes(table: pa.Table) -> Array:
    """Hashes the rows of a reference file by their positions, since they may have no ids."""
    return mix(table["position"].to_numpy().astype(np.uint64))


def _is_held_out(hashes: Array) -> Bools:
    is_odd: Bools = hashes % 2 == 1
    return is_odd


def _suits(projection: Projection, vectors: Array) -> bool:
    """Says whether the vectors have the projection's length, and fit within the bins of all its scores."""
    if vectors.shape[1] != projection.length:
        return False
    scores = projection.components(vectors)[1:]
    return bool(np.mean([scores < SCORE_EDGES[0], scores >= SCORE_EDGES[-1]], axis=2).max() <= OUTGROWN_AT)


def _batches(rows: Ints, length: int) -> Iterator[Ints]:
    size = NUMBERS_PER_BATCH // length
    for start in range(0, len(rows), size):
        yield rows[start : start + size]
