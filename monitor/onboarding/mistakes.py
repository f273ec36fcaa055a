"""Finds the likely mistake when sample events do not decode or do not join, for `check`.

The `find_` functions yield sentences that name a cause and its remedy, or nothing if all is well.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from monitor.config.model import ModelSettings
from monitor.config.spelling import lookalike_notes
from monitor.core.times import DAY, iso
from monitor.ingest import cut_lists, parse, timestamps
from monitor.ingest.batch import KINDS, Document, Kind
from monitor.ingest.columns import Columns
from monitor.ingest.envelopes import DEFAULTS
from monitor.ingest.fields import FieldMapping
from monitor.ingest.objects import Dicts
from monitor.ingest.tables import plain_field_warnings
from monitor.onboarding.diagnosis import (
    NESTED_OBJECTS,
    UNIT_JOIN_FIELDS,
    DecodedSample,
    is_expected,
    outcome_fields,
    readable_fields,
    suggest_path,
)
from monitor.onboarding.join_mistakes import find_join_mistakes
from monitor.onboarding.label_mistakes import find_label_mistakes
from monitor.onboarding.source_mistakes import find_unread_events, find_wrong_layout, lacks_inputs
from monitor.report.notes import DATA_WARNINGS

MIN_WINDOW_PREDICTIONS = 500
"""With fewer predictions in the longest window, only a large drop would show."""
YEAR_2000 = 10_957 * DAY


def find_mistakes(
    model: ModelSettings, predictions: DecodedSample, outcomes: DecodedSample, now: int, joins_well: bool
) -> Iterator[str]:
    """Yields the likely mistakes in one model's samples.

    `now` is the wall-clock time. `joins_well` says that the whole files join, even if their samples do not.
    """
    if _are_swapped(model, predictions, outcomes):
        yield "Predictions and outcomes look swapped: each has the other's fields. Swap the two topics or files."
        return
    for kind, sample in zip(KINDS, (predictions, outcomes), strict=True):
        if advice := find_wrong_layout(sample, kind):
            yield advice
            continue
        yield from find_unread_events(model, sample, kind)
        yield from _absent_fields(model, sample, kind, others=outcomes if sample is predictions else predictions)
        yield from _cut_lists(sample, kind)
        yield from _implausible_times(sample, kind, now)
        yield from _unknown_labels(model, sample)
    yield from _plain_fields(model, predictions)
    yield from _thin_windows(model, predictions)
    yield from find_join_mistakes(model, predictions, outcomes, joins_well)
    yield from find_label_mistakes(model, predictions, outcomes)


def find_lookalikes(model: ModelSettings, predictions: DecodedSample) -> Iterator[str]:
    """Yields a note for each categorical input with values that differ only by case or width."""
    for name in model.inputs:
        if model.features.get(name) != "numeric" or name in model.segments:
            yield from lookalike_notes(name, map(parse.category, predictions.present(name)))


def _plain_fields(model: ModelSettings, predictions: DecodedSample) -> Iterator[str]:
    """Yields a note for each way in which plain Protobuf fields are not taken as they are."""
    for kind, is_flagged in plain_field_warnings(predictions.columns, model.weight).items():
        if count := int(is_flagged.sum()):
            yield f"{count:,} predictions {DATA_WARNINGS[kind]}."


def _are_swapped(model: ModelSettings, predictions: DecodedSample, outcomes: DecodedSample) -> bool:
    """Whether the predictions have no output, and look like outcomes or the outcomes look like predictions."""

    def has(sample: DecodedSample, kind: Kind, names: Sequence[str]) -> bool:
        # The other kind of event may have an envelope, and so expect its defaults.
        events: list[Document] = [{DEFAULTS: {}} | event for event in sample.columns.documents]
        columns = Columns(Dicts(events), FieldMapping(model, kind))
        return not all(parse.is_missing(value) for name in names for value in columns.raw(name, NESTED_OBJECTS))

    outputs = model.ml_task.answer_fields
    if not model.task or has(predictions, "prediction", outputs):
        return False
    return (
        has(outcomes, "prediction", outputs)
        if len(outcomes.columns)
        else has(predictions, "outcome", outcome_fields(model))
    )


def _cut_lists(sample: DecodedSample, kind: Kind) -> Iterator[str]:
    """Finds the paths that read one entry of a list that may be a batch."""
    for cut, count in Counter(cut for cut, *_ in cut_lists.judge(sample.columns)).items():
        yield (
            f"In {count:,} of {len(sample.columns):,} {kind}s, {cut.path} reads one entry of a list that looks like a "
            f"batch: {cut_lists.remedy(cut, sample.columns)}."
        )


def _absent_fields(model: ModelSettings, sample: DecodedSample, kind: Kind, others: DecodedSample) -> Iterator[str]:
    """Finds the fields that are needed or configured and that no event has, and suggests a similar path."""
    if not len(sample.columns):
        return
    reasons = {reject.reason for reject in sample.rejects}
    fields_by_reason = {
        "missing_id": ["id"],
        "missing_output": model.ml_task.answer_fields[:1] if model.task else (),
        "missing_label": outcome_fields(model)[:1],
    }
    needed = [name for reason, names in fields_by_reason.items() if reason in reasons for name in names]
    if not len(others.columns) and kind == "prediction":
        needed += [
            name for name in outcome_fields(model) if name in sample.columns.mapping.source.fields | model.fields
        ]
    explained = model.features if lacks_inputs(model, sample) else ()
    for name in readable_fields(model, kind):
        if (
            name not in explained
            and (name in needed or is_expected(name, model, sample, kind))
            and not sample.present(name)
        ):
            wanted_path = sample.columns.describe(name)
            subject = wanted_path if wanted_path == name else f"{wanted_path}, the path of `{name}`"
            if model.labels.join_on == "unit" and name in UNIT_JOIN_FIELDS:
                subject += ", which `join_on: unit` needs"
            yield f"No {kind} has {subject}. {suggest_path(wanted_path, sample)}"
            if (kind, name, model.task) == ("outcome", "label", "binary"):
                yield (
                    "If each outcome is a positive, such as a cancellation, set `outcomes: {label: 1}` and "
                    "`labels: {absent: negative}`."
                )


def _implausible_times(sample: DecodedSample, kind: Kind, now: int) -> Iterator[str]:
    """Finds timestamps that cannot be read, or that lie before 2000 or over a year ahead."""
    if times := [time for time in sample.times if time is not None]:
        median, raw = int(np.median(times)), sample.present("ts")[0]
        if median < YEAR_2000 or median > now + 365 * DAY:
            unit = sample.columns.mapping.time.format
            how = (
                f"`time.format` reads it as {unit}" if unit else "The unit of an epoch number is inferred from its size"
            )
            likely = (
                "seconds are taken for milliseconds" if median < YEAR_2000 else "milliseconds are taken for seconds"
            )
            yield (
                f"The {kind}s' times are around {iso(median)}, such as {parse.short_repr(raw)}. {how}. "
                f"Perhaps {likely}, here or by the producer. If it is not an epoch number, set `time.format`."
            )
    elif sample.present("ts") and (bad := [reject for reject in sample.rejects if reject.reason == "bad_ts"]):
        hint = " Are they seconds, or milliseconds?" if _is_first_time_out_of_range(sample) else ""
        yield f"No {kind}'s time can be read: {bad[0].detail}.{hint}"


def _is_first_time_out_of_range(sample: DecodedSample) -> bool:
    value = next((bad.value for bad in sample.bad_values if bad.reason == "bad_ts"), None)
    try:
        timestamps.timestamp_parser(sample.columns.mapping.time)(value)
    except ValueError as error:
        return isinstance(error, timestamps.OutOfRange)
    return False


def _thin_windows(model: ModelSettings, predictions: DecodedSample) -> Iterator[str]:
    times = [time for time in predictions.times if time is not None]
    name, length = [*model.timing.windows.items()][-1]
    if times and (span := np.ptp(times)) > length and (expected := len(times) * length / span) < MIN_WINDOW_PREDICTIONS:
        yield (
            f"At the sample's rate the longest window, {name}, holds {expected:,.0f} predictions, so only a large drop "
            "would show. If the sample has all of your traffic, set longer `windows`."
        )


def _unknown_labels(model: ModelSettings, sample: DecodedSample) -> Iterator[str]:
    words = Counter(parse.short_repr(bad.value) for bad in sample.bad_values if bad.reason == "bad_label")
    if model.classes and words:
        listed = ", ".join(f"{word} ({count:,})" for word, count in words.most_common(10))
        yield (
            f"Some labels are not among the `classes` ({', '.join(model.classes[:10])}): {listed}. List them under "
            "`classes`, or map them, as in `outcomes: {label: {chargeback: 1, paid: 0}}`."
        )
