"""A hold-out set, counted into the same cells as live traffic."""

from collections import Counter
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass

import numpy as np

from monitor.aggregates import keys as key
from monitor.aggregates.cells import Cells, collect, merge
from monitor.aggregates.deltas import combine
from monitor.aggregates.statistics import Stat
from monitor.config.model import ModelSettings, for_version
from monitor.config.spelling import MISSING
from monitor.ingest.batch import HoldOut, Reject, fold_names
from monitor.join.binning import Binning
from monitor.join.codebook import Codebook
from monitor.join.contribution import Contribution
from monitor.join.dictionary import Dictionary, DictState, TrafficCounts
from monitor.join.features import MISSING_BIN
from monitor.join.outcomes import KeyedRecords
from monitor.join.records import OUTCOME_FIELD, FieldTraffic, count_traffic, encode_facts, encode_predictions
from monitor.stats.intervals import Estimate
from monitor.tasks.metric import Metric


@dataclass(frozen=True)
class Reference:
    source: str
    predictions: int
    labelled: int
    whole: dict[str, Estimate]  # by metric, with one entry
    folds: dict[str, Estimate]  # with an entry for each, if there are several
    rejects: list[Reject]  # of the whole file
    irregular: Counter[str]
    cells: Cells  # under version code 0, and the file's own segment codes
    segments: list[tuple[str, str]]  # the field and value of each of those codes, from 1


def _without_absent_fields(cells: Cells, words: list[tuple[str, str]]) -> Cells:
    """A file that lacks a feature or a segment says nothing of it, and not that it is always missing."""
    given = {name for name, text in words if text != MISSING}
    of_feature = cells.holds(Stat.FEATURE) | cells.holds(Stat.FEATURE_LOSS)
    feature, which = cells.read(Stat.FEATURE, "feature"), cells.read(Stat.FEATURE, "bin")
    known = ~of_feature | np.isin(feature, feature[of_feature & (which != MISSING_BIN)])
    return cells.where(known & np.array([True, *(name in given for name, _ in words)])[cells.segments])


def reference_of(references: Mapping[str, Reference], version: str) -> Reference | None:
    return for_version(references, version)


def reference_cells(references: Mapping[str, Reference], codebook: Codebook) -> Cells:
    """Under the live versions and segment values that they stand for."""
    parts = []
    for version, word in codebook.versions.items():
        if found := reference_of(references, word.text):
            live = np.array([0, *(codebook.segments.code(*each) or -1 for each in found.segments)])
            cells = found.cells.where(live[found.cells.segments] >= 0)
            moved = key.with_version(key.with_segment(cells.keys, live[cells.segments]), version)
            parts.append(collect(moved, cells.sums))
    return merge(parts)


def count_reference(
    hold_out: HoldOut, settings: ModelSettings, metrics: Mapping[str, Metric], codebook: Codebook, binning: Binning
) -> Reference:
    """A row's fold takes the place of its version, with code 0 for none."""
    contribution, parts = Contribution(settings, codebook), []
    codes: dict[str | None, int] = {None: 0}
    # The codebook has few places, which the file's versions and segment values must not take from live ones.
    own = copy(codebook)
    own.versions, own.segments = Dictionary(DictState()), Dictionary(DictState())
    traffic = FieldTraffic(TrafficCounts)
    count_traffic(hold_out.events, settings, traffic)
    for events in hold_out.events:
        assert events.predictions
        records = encode_predictions(events.predictions, settings, own, traffic, 0)
        binning.assign(events.predictions, records, traffic)
        records["version"] = [codes.setdefault(fold, len(codes)) for fold in fold_names(events, settings)]
        facts = KeyedRecords(np.empty(0, np.int64), np.empty(0, OUTCOME_FIELD))
        if events.outcome_fields:
            facts = KeyedRecords(events.outcome_fields["position"].to_numpy(), encode_facts(events.outcome_fields))
        predictions = KeyedRecords(events.predictions["position"].to_numpy(), records)
        parts.append(combine(contribution.count_rows(predictions, facts)).cells())

    cells = merge(parts).with_imputed()
    overall = cells.overall()
    whole, folds = settings.ml_task.group(overall.pooled()), settings.ml_task.group(overall.where(overall.versions > 0))
    irregular = sum((events.data_warnings for events in hold_out.events), Counter[str]())
    # Live traffic says whether a version lacks its threshold.
    del irregular["versions_without_threshold"]
    words = [(word.field, word.text) for _, word in own.segments.items()]
    return Reference(
        source=hold_out.path.name,
        predictions=int(whole.predictions[0]),
        labelled=int(whole.labelled[0]),
        whole=whole.estimates(metrics),
        folds=folds.estimates(metrics) if len(folds) > 1 else {},
        rejects=hold_out.rejects,
        irregular=irregular,
        cells=_without_absent_fields(cells.pooled(), words),
        segments=words,
    )
