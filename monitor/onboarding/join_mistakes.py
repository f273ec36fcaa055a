"""Finds why sample outcomes do not meet their predictions, by id or by unit, for `check`."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import takewhile

import numpy as np

from monitor.config.model import ModelSettings
from monitor.core.times import DAY, SECOND, about
from monitor.ingest import parse
from monitor.onboarding.diagnosis import DecodedSample, count_joined
from monitor.onboarding.draft import to_yaml
from monitor.onboarding.profile import NEARLY_ALL, profile
from monitor.onboarding.roles import Roles, assign_shared_id, guess_prediction_roles
from monitor.onboarding.units import choose_join

MIN_JOIN_SHARE = 0.5
"""A join is poor if a smaller share of the outcomes meets a prediction."""
MAX_EXAMPLE_IDS = 3


def find_join_mistakes(
    model: ModelSettings, predictions: DecodedSample, outcomes: DecodedSample, joins_well: bool
) -> Iterator[str]:
    """Yields the likely mistakes. `joins_well` says that the whole files join, even if their samples do not."""
    if not (len(predictions.columns) and len(outcomes.columns)):
        return
    key, joined = model.labels.join_on, count_joined(predictions, outcomes)
    is_poor = not joins_well and joined < MIN_JOIN_SHARE * max(len(outcomes.present(key)), 1)
    if key == "id" and (misnumbered := [*_misnumbered_outcomes(predictions, outcomes)]):
        yield from misnumbered
    elif key == "id" and (is_poor or _ids_recur(predictions)) and (advice := _suggest_unit(predictions, outcomes)):
        yield advice
    elif predictions.present(key) and outcomes.present(key):
        if is_poor:
            yield _poor_join(key, predictions, outcomes, joined)
        yield from _implausible_delays(model, predictions, outcomes)
        if key == "unit":
            yield from _outcomes_before_their_day(predictions, outcomes)


def _ids_recur(predictions: DecodedSample) -> bool:
    """Whether the same ids come at several times, as a customer's does."""
    return len(set(predictions.keys)) < NEARLY_ALL * len({*zip(predictions.keys, predictions.times, strict=True)})


def _suggest_unit(predictions: DecodedSample, outcomes: DecodedSample) -> str | None:
    """Returns the settings of a join by unit, if `init` would draft one for these samples."""
    known = Roles(profile(outcomes.rows))
    predicted = guess_prediction_roles(Roles(profile(predictions.rows)), known)
    choose_join(predicted, known)
    if known.joins_on != "unit":
        return None
    own, other = (roles.assigned["unit"].path for roles in (predicted, known))
    fields = f"`fields: {to_yaml({'unit': own})}`"
    if own != other:
        fields = f"`unit` to {own} under `predictions.fields` and to {other} under `outcomes.fields`"
    advice = (
        f"The outcomes name no single prediction, but their {other} matches predictions. To join by that field "
        f"and by time, set `labels: {{join_on: unit}}` with a `wait`, and {fields}."
    )
    if predictions.columns.describe("id") == own:
        advice += (
            f" Give each prediction an id of its own, such as `id: {to_yaml([own, predicted.assigned['ts'].path])}`."
        )
    return advice


def _misnumbered_outcomes(predictions: DecodedSample, outcomes: DecodedSample) -> Iterator[str]:
    """Finds outcomes that name a whole call, or number a call's only row. Other calls join, which hides the loss."""
    rows = zip(predictions.keys, predictions.columns.row_numbers, strict=True)
    calls = {key.removesuffix(":0") for key, number in rows if key and number == 0} - {*predictions.keys}
    if named := [key for key in outcomes.keys if key in calls]:
        call, row = parse.short_repr(named[0]), parse.short_repr(f"{named[0]}:0")
        yield (
            f"{len(named):,} of {len(outcomes.keys):,} outcomes name a call with several rows, such as {call}, and so "
            f"match none of its rows. Give each outcome the id of its row, such as {row} for the first."
        )
    numbered = {f"{key}:0" for key in predictions.keys if key} - {*predictions.keys}
    if named := [key for key in outcomes.keys if key in numbered]:
        row, call = parse.short_repr(named[0]), parse.short_repr(str(named[0]).removesuffix(":0"))
        yield (
            f"{len(named):,} of {len(outcomes.keys):,} outcomes add `:0` to the id of a call with one row, such as "
            f"{row}, and so do not match it. Give such an outcome the call's own id, such as {call}."
        )


def _poor_join(key: str, predictions: DecodedSample, outcomes: DecodedSample, joined: int) -> str:
    own, other = ([str(text) for text in dict.fromkeys(sample.present(key))] for sample in (predictions, outcomes))
    examples = [", ".join(map(parse.short_repr, texts[:MAX_EXAMPLE_IDS])) for texts in (own, other)]
    sides = f"Predictions have {key}s such as {examples[0]}, and outcomes such as {examples[1]}."
    remedy = _key_difference(key, own, other, joined) or _suggest_key(key, predictions, outcomes)
    return f"Few outcomes match a prediction. {sides} {remedy}"


def _suggest_key(key: str, predictions: DecodedSample, outcomes: DecodedSample) -> str:
    """Looks for a prediction field and an outcome field that would join better, and returns the remedy."""
    sides = [Roles(profile(sample.rows)) for sample in (predictions, outcomes)]
    assign_shared_id(*sides)
    paths = [roles.assigned["id"].path for roles in sides if "id" in roles.assigned]
    if paths and paths != [sample.columns.describe(key) for sample in (predictions, outcomes)]:
        return f"The predictions' {paths[0]} and the outcomes' {paths[1]} have values in common: name them as `{key}`."
    return f"Name the field that both have as `{key}`, or take samples of the same period."


def _common_prefix(ids: list[str]) -> str:
    """Returns the prefix that all ids share, without trailing digits: "tx-" for "tx-101" and "tx-102"."""
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(min(ids), max(ids), strict=False))
    return "".join(first for first, _ in shared).rstrip("0123456789")


def _key_difference(name: str, prediction_ids: list[str], outcome_ids: list[str], joined: int) -> str | None:
    """Explains how the ids or units of the two sides differ, if some simple change would make most of them match."""

    def match_well(on_predictions: Sequence[str], on_outcomes: Sequence[str]) -> bool:
        # The change must more than double the matches, and match most ids of the smaller sample.
        return len({*on_predictions} & {*on_outcomes}) > max(
            2 * joined, MIN_JOIN_SHARE * min(len(prediction_ids), len(outcome_ids))
        )

    own, other = _common_prefix(prediction_ids), _common_prefix(outcome_ids)
    if match_well([key.removeprefix(own) for key in prediction_ids], [key.removeprefix(other) for key in outcome_ids]):
        return (
            f"The {name}s differ by a prefix: {own!r} on predictions, and {other!r} on outcomes. "
            f"Send the same {name} on both."
        )
    changes = {
        "by a decimal point, as pandas writes a column with gaps": lambda key: key.removesuffix(".0"),
        "in how a date or a time is written": lambda key: ", ".join(map(parse.category, key.split(", "))),
        "in base: BentoML logs request_id in decimal, and answers with it in hexadecimal": _as_decimal,
        "by leading zeros": lambda key: key.lstrip("0"),
        "in case, spaces or hyphens": lambda key: key.strip().casefold().replace("-", ""),
    }
    for how, change in changes.items():
        if match_well([*map(change, prediction_ids)], [*map(change, outcome_ids)]):
            return f"The {name}s differ {how}, and are compared as text."
    return None


def _as_decimal(key: str) -> str:
    return str(int(key, 16)) if re.fullmatch(r"[0-9a-f]{16}", key) else key


def _times_by_key(sample: DecodedSample) -> dict[str, list[int]]:
    """Returns the timestamps of each id's or unit's events, in order."""
    times: dict[str, list[int]] = defaultdict(list)
    for time, key in sorted(sample.timed_keys):
        times[key].append(time)
    return times


def _delays(model: ModelSettings, predictions: DecodedSample, outcomes: DecodedSample) -> Iterator[int]:
    """Yields the time from each outcome's last prediction before it, or else from its first one, to the outcome."""
    predicted = _times_by_key(predictions)
    last = max((times[-1] for times in predicted.values()), default=0)
    for time, key in outcomes.timed_keys:
        # After the sample's last prediction, a unit may have had later ones.
        if (times := predicted.get(key)) and (model.labels.join_on == "id" or time <= last):
            yield time - times[max(bisect_right(times, time) - 1, 0)]


def _implausible_delays(model: ModelSettings, predictions: DecodedSample, outcomes: DecodedSample) -> Iterator[str]:
    """Finds outcomes that come after `labels.wait`, or before their predictions."""
    delays = np.array(list(_delays(model, predictions, outcomes)))
    if len(delays) and (late := np.mean(delays > model.labels.wait)) > 0.01:
        slowest = about(delays.max())
        yield f"{late:.0%} of outcomes come after `labels.wait`, and would be left out. The slowest takes {slowest}."
    if len(delays) and np.median(delays) < 0:
        yield (
            f"Outcomes come {about(-int(np.median(delays)))} before their predictions. "
            "Check `time.zone`, and whether one side sends seconds and the other milliseconds."
        )


def _outcomes_before_their_day(predictions: DecodedSample, outcomes: DecodedSample) -> Iterator[str]:
    """Finds outcomes with only a date, which mean midnight and so miss their unit's prediction of that day."""
    dated, zone = outcomes.timed_keys, outcomes.columns.mapping.time.tzinfo
    if any(datetime.fromtimestamp(time / SECOND, zone).time() != datetime.min.time() for time, _ in dated):
        return
    predicted = _times_by_key(predictions)
    if missed := sum(any(time < each < time + DAY for each in predicted.get(key, ())) for time, key in dated):
        yield (
            f"The outcomes have a date but no time of day, so {missed:,} of {len(dated):,} come before their "
            "unit's prediction of the same day, and do not label it. If they should, give the outcomes their times, "
            "or give the predictions plain dates too."
        )
