"""Writes the report's notes on the alerts about drift and broken features that cannot fire.

A note is a sentence that starts in lower case, because the report puts the model's name before it.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from monitor.baseline.bin_history import POOLED
from monitor.baseline.model import MIN_CASES
from monitor.baseline.wander import usual_wander
from monitor.checks.baseline_distance import TOLERATED_DISTANCE, DriftResult
from monitor.checks.broken import is_like_an_id
from monitor.checks.readings import Watched
from monitor.checks.sampling import Sampler
from monitor.config.limits import Basis
from monitor.core.arrays import Bools
from monitor.core.times import format_duration
from monitor.stats.distances import MAX_DISTANCE
from monitor.stats.projection import RESIDUAL
from monitor.windows.view import ModelView


def blind_spot_notes(
    view: ModelView, basis: Basis, sampler: Sampler, watched: Watched, frozen: Sequence[DriftResult], output_alert: str
) -> Iterator[str]:
    """Yields the notes of one check. `frozen` has the results that judge the named features."""
    history, samples = sampler.history, sampler.samples(view)
    fields, longest = history.distributions.fields, max(sampler.drift_lengths)
    if not samples:
        has_few_cases = history.counts(POOLED, history.end - longest, history.end).any()
        if has_few_cases and history.end >= history.start + longest and (watched.sudden | watched.broken).any():
            alerts = output_alert if basis == "mature" else "drift or FeatureBroken"
            yield (
                f"no version has {MIN_CASES} {'labels' if basis == 'mature' else 'predictions'} in "
                f"{format_duration(longest)}, so no {alerts} can fire. Add a longer window."
            )
        return

    def names(chosen: Bools) -> str:
        # An embedding is still watched for new inputs while its residual is, however much its directions vary.
        named = (fields[field] for field in np.flatnonzero(chosen).tolist() if fields[field].kind != "embedding")
        return ", ".join(feature.name for feature in named if feature.name and feature.component in ("", RESIDUAL))

    lowest_limit = np.full(len(fields), np.nan)
    for sample in reversed(samples):
        # One window that can show a field's shift is enough, and the ups and downs of long windows cost the least.
        if (lowest_limit[watched.sudden] < MAX_DISTANCE).all():
            break
        if (length := sample.end - sample.start) in sampler.drift_lengths:
            limit = TOLERATED_DISTANCE + usual_wander(sample.past, length, sample.start).allowance
            lowest_limit = np.fmin(lowest_limit, np.where(watched.sudden, limit, np.nan))
    for result in frozen:
        size = len(result.limit)
        lowest_limit[:size] = np.fmin(lowest_limit[:size], np.where(watched.named[:size], result.limit, np.nan))
    is_blind = lowest_limit >= MAX_DISTANCE
    if is_blind[0]:
        output = "label" if basis == "mature" else "prediction"
        yield f"the {output} varies so much that no shift can raise {output_alert}."
    if wandering := names(is_blind):
        rest = " FeatureBroken still watches them." if watched.broken[1:].any() else ""
        yield f"these features vary so much that no shift can raise FeatureDrift: {wandering}.{rest}"

    is_like_id = watched.broken.copy()
    for field in np.flatnonzero(watched.broken).tolist():
        is_like_id[field] = fields[field].overflows and is_like_an_id(samples, field)
    if like_ids := names(is_like_id):
        yield f"these features rarely repeat a value, so unseen values cannot raise FeatureBroken: {like_ids}."
