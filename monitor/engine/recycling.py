"""Merges the versions and segment values that have lost their place into `__other__`, and frees their codes."""

from collections.abc import Collection, Iterable

import numpy as np

from monitor.aggregates.cells import merge
from monitor.checks.findings import AlertKey, key_codes
from monitor.core.times import DAY
from monitor.ingest.batch import OTHER
from monitor.join.dictionary import Dictionary, Status
from monitor.windows.maturity import mature_reach
from monitor.windows.view import ModelView


def recycle_codes(view: ModelView, firing: Iterable[AlertKey]) -> list[int]:
    """Returns the codes of the versions whose totals were merged. A value with a firing alert is left alone."""
    versions, segments, buckets = view.codebook.versions, view.codebook.segments, view.buckets
    alerting = [key_codes(view, key) for key in firing]
    segments.make_room((view.confirmed - view.settings.retention) // DAY - 1)
    of_versions = _merge(versions, view, {version for version, _ in alerting})
    of_segments = _merge(segments, view, {segment for _, segment in alerting})
    if of_versions or of_segments:
        total = view.total()
        for version, count in zip(total.versions.tolist(), total.predictions.tolist(), strict=True):
            if version in of_versions:
                versions[of_versions[version]].merged += round(count)
        buckets.recode_total(of_versions, of_segments)

    expired = [_expired(each, buckets.kept_since) for each in (versions, segments)]
    if any(expired):
        buckets.fold()
        pinned = merge(buckets.read(pin.start, pin.end, segments=True, pinned=True) for pin in buckets.pins.values())
        for dictionary, codes, used in zip(
            (versions, segments), expired, (pinned.versions, pinned.segments), strict=True
        ):
            for code in np.setdiff1d(np.array(codes, np.int64), used).tolist():
                dictionary.release(code)
    return list(of_versions)


def _merge(dictionary: Dictionary, view: ModelView, kept: Collection[int]) -> dict[int, int]:
    """Marks the displaced values that nothing recent refers to. Returns the code of `__other__` for each."""
    today = view.confirmed // DAY
    settled = min(view.confirmed - mature_reach(view.settings), view.end("mature")) // DAY
    due = [
        (code, word)
        for code, word in dictionary.items()
        if word.status is Status.DISPLACED and word.needed_until <= today and word.day < settled and code not in kept
    ]
    for _, word in due:
        word.status = Status.MERGED
    return {code: dictionary.add(word.field, OTHER) for code, word in due}


def _expired(dictionary: Dictionary, kept_since: int) -> list[int]:
    return [code for code, word in dictionary.items() if word.status is Status.MERGED and word.day < kept_since // DAY]
