"""Aggregates a `reference` file, which is a hold-out set, into the same kind of cells as live traffic.

The cells are the model's baseline from the start, with no learning period. The report also compares their metrics with
the live ones. A reference is aggregated whenever its model is loaded, and is not stored.
"""

from collections import Counter
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass

import numpy as np

from monitor.aggregates import keys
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
from monitor.join.records import OUTCOME_FIELD, FieldTraffic, count_traffic, encode_outcome_fields, encode_predictions
from monitor.stats.intervals import Estimate
from monitor.tasks.metric import Metric


@dataclass(frozen=True)
class Reference:
    """The aggregates and metrics of one hold-out set."""

    source: str  # the file's name
    predictions: int
    labelled: int
    whole: dict[str, Estimate]  # each metric over the whole file, as arrays of length 1
    folds: dict[str, Estimate]  # each metric by cross-validation fold; empty unless there are several folds
    rejects: list[Reject]  # the rejects of the whole file, which may serve several versions
    data_warnings: Counter[str]
    cells: Cells  # under version code 0, and under the file's own segment codes
    segments: list[tuple[str, str]]  # the field and value of each of those codes, from code 1


def count_reference(
    hold_out: HoldOut, settings: ModelSettings, metrics: Mapping[str, Metric], codebook: Codebook, binning: Binning
) -> Reference:
    """Aggregates a hold-out set, in the feature bins of the live model."""
    contribution, parts = Contribution(settings, codebook), []
    # The cross-validation fold is stored as the version, which gives metrics per fold. Code 0 means no fold.
    fold_codes: dict[str | None, int] = {None: 0}
    # Codes are limited. The file gets its own, so that it cannot use up those of the live versions and segments.
    file_codebook = copy(codebook)
    file_codebook.versions, file_codebook.segments = Dictionary(DictState()), Dictionary(DictState())
    traffic = FieldTraffic(TrafficCounts)
    count_traffic(hold_out.events, settings, traffic)
    data_warnings = sum((events.data_warnings for events in hold_out.events), Counter[str]())
    for events in hold_out.events:
        assert events.predictions
        records = encode_predictions(events.predictions, settings, file_codebook, traffic, clock=0)
        binning.assign(events.predictions, records, traffic)
        data_warnings += binning.data_warnings(records)
        records["version"] = [fold_codes.setdefault(fold, len(fold_codes)) for fold in fold_names(events, settings)]
        # Each row carries its own outcome, so the row's position in the file serves as the join key.
        outcomes = KeyedRecords(np.empty(0, np.int64), np.empty(0, OUTCOME_FIELD))
        if events.outcome_fields:
            outcomes = KeyedRecords(
                events.outcome_fields["position"].to_numpy(), encode_outcome_fields(events.outcome_fields)
            )
        predictions = KeyedRecords(events.predictions["position"].to_numpy(), records)
        parts.append(combine(contribution.count_rows(predictions, outcomes)).cells())

    cells = merge(parts).with_imputed()
    overall = cells.overall()
    metrics = {name: metric for name, metric in metrics.items() if not metric.compares_groups}
    whole, folds = (
        settings.ml_task.stats_by_group(overall.pooled()),
        settings.ml_task.stats_by_group(overall.where(overall.versions > 0)),
    )
    # The warning about a missing decision threshold applies only to live versions.
    del data_warnings["versions_without_threshold"]
    segments = [(entry.field, entry.text) for _, entry in file_codebook.segments.items()]
    return Reference(
        source=hold_out.path.name,
        predictions=int(whole.predictions[0]),
        labelled=int(whole.labelled[0]),
        whole=whole.estimates(metrics),
        folds=folds.estimates(metrics) if len(folds) > 1 else {},
        rejects=hold_out.rejects,
        data_warnings=data_warnings,
        cells=_without_absent_fields(cells.pooled(), segments),
        segments=segments,
    )


def reference_cells(references: Mapping[str, Reference], codebook: Codebook) -> Cells:
    """Returns the references' cells under the codes of the live versions and segment values of the same names."""
    parts = []
    for version, entry in codebook.versions.items():
        if reference := for_version(references, entry.text):
            # -1 marks a segment value that has not been seen live. Its cells are dropped.
            live_codes = np.array([0, *(codebook.segments.code(*segment) or -1 for segment in reference.segments)])
            cells = reference.cells.where(live_codes[reference.cells.segments] >= 0)
            live_keys = keys.with_version(keys.with_segment(cells.keys, live_codes[cells.segments]), version)
            parts.append(collect(live_keys, cells.sums))
    return merge(parts)


def _without_absent_fields(cells: Cells, segments: list[tuple[str, str]]) -> Cells:
    """Drops the features and segments that the file has no column for.

    Otherwise such a column would count as 100% missing, and the live traffic would seem to have drifted.
    """
    present_segments = {field for field, value in segments if value != MISSING}
    of_feature = cells.holds(Stat.FEATURE) | cells.holds(Stat.FEATURE_LOSS)
    feature, feature_bin = cells.read(Stat.FEATURE, "feature"), cells.read(Stat.FEATURE, "bin")
    has_feature = ~of_feature | np.isin(feature, feature[of_feature & (feature_bin != MISSING_BIN)])
    has_segment = np.array([True, *(field in present_segments for field, _ in segments)])[cells.segments]
    return cells.where(has_feature & has_segment)
