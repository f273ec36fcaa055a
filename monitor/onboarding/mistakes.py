"""What is likely to be wrong, where sample events do not decode or do not join."""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np

from monitor.config.model import ModelSettings
from monitor.config.spelling import lookalike_notes
from monitor.core.times import DAY, about, iso
from monitor.ingest import parse
from monitor.ingest.batch import KINDS, Kind
from monitor.ingest.fields import Columns, FieldMapping
from monitor.onboarding.diagnosis import OUTPUTS, PROFILED, UNDER, Side, fields_of, is_expected, joined, outcome_fields
from monitor.onboarding.profile import opened, profile
from monitor.onboarding.roles import Roles, shared_id

FEW_JOIN = 0.5
FEW_CASES = 500
SHOWN = 3
YEAR_2000 = 10_957 * DAY


def mistakes(model: ModelSettings, served: Side, known: Side, now: int, joins_well: bool) -> Iterator[str]:
    if _are_swapped(model, served, known):
        yield "Predictions and outcomes look swapped: each has the other's fields. Swap the two topics or files."
        return
    for kind, side in zip(KINDS, (served, known), strict=True):
        yield from _not_read(side, kind)
        yield from _absent_fields(model, side, kind, others=known if side is served else served)
        yield from _odd_times(side, kind, now)
        yield from _unknown_labels(model, side)
    yield from _thin_windows(model, served)
    if served.present("id") and known.present("id"):
        yield from () if joins_well else _few_join(served, known, joined(served, known))
        yield from _odd_delays(model, served, known)


def lookalikes(model: ModelSettings, served: Side) -> Iterator[str]:
    for name in model.inputs:
        if model.features.get(name) != "numeric" or name in model.segments:
            yield from lookalike_notes(name, map(parse.category, served.present(name)))


def _are_swapped(model: ModelSettings, served: Side, known: Side) -> bool:
    def has(side: Side, kind: Kind, names: Sequence[str]) -> bool:
        columns = Columns(side.columns.documents, FieldMapping(model, kind))
        return not all(parse.is_missing(value) for name in names for value in columns.raw(name, UNDER))

    outputs = OUTPUTS.get(model.task or "", ())
    if not outputs or has(served, "prediction", outputs):
        return False
    return has(known, "prediction", outputs) if len(known.columns) else has(served, "outcome", outcome_fields(model))


def _not_read(side: Side, kind: Kind) -> Iterator[str]:
    source = side.columns.mapping.source
    if source.format == "plain" and side.rejects and (found := opened(side.offered, kind)[0]) != "plain":
        yield f"The {kind}s come in an envelope: set `{kind}s: {{format: {found}}}`."
    if source.where and side.offered and not len(side.columns):
        fields = {each.path: [*each.counts][:10] for each in profile(opened(side.offered, kind)[1])}
        seen = "; ".join(f"{path} is {', '.join(fields[path])}" for path in source.where if path in fields)
        yield f"`{kind}s.where` keeps no event: {seen or 'compare its paths and values with the events'}."


def _absent_fields(model: ModelSettings, side: Side, kind: Kind, others: Side) -> Iterator[str]:
    if not len(side.columns):
        return
    paths = [each.path for each in profile(side.columns.documents[:PROFILED])]
    reasons = {each.reason for each in side.rejects}
    needed = ["id"] * ("missing_id" in reasons)
    needed += OUTPUTS.get(model.task or "", ())[:1] * ("missing_output" in reasons)
    needed += outcome_fields(model)[:1] * ("missing_label" in reasons)
    if not len(others.columns) and kind == "prediction":
        needed += [name for name in outcome_fields(model) if name in side.columns.mapping.source.fields | model.fields]
    for name in fields_of(model, kind):
        if (name in needed or is_expected(name, model, side, kind)) and not side.present(name):
            place = side.columns.describe(name)
            near = difflib.get_close_matches(place, paths, 1) or [path for path in paths if path.endswith(f".{place}")]
            hint = f"Did you mean {near[0]}?" if near else f"They have {', '.join(paths[:20])}."
            yield f"No {kind} has {place}{f', the path of `{name}`' * (place != name)}. {hint}"


def _odd_times(side: Side, kind: Kind, now: int) -> Iterator[str]:
    if times := list(side.times.values()):
        middle, raw = int(np.median(times)), side.present("ts")[0]
        if middle < YEAR_2000 or middle > now + 365 * DAY:
            unit = side.columns.mapping.time.format
            how = f"`time.format` reads it as {unit}" if unit else "An epoch's unit is told by its size"
            likely = (
                "seconds are taken for milliseconds" if middle < YEAR_2000 else "milliseconds are taken for seconds"
            )
            yield (
                f"The {kind}s' times are around {iso(middle)}, such as {parse.short_repr(raw)}. {how}; "
                f"it may be that {likely}, here or by the producer. If it is no epoch, set `time.format`."
            )
    elif side.present("ts") and (bad := [each for each in side.rejects if each.reason == "bad_ts"]):
        unit = ". Are they seconds, or milliseconds?" * ("years" in bad[0].detail)
        yield f"No {kind}'s time can be read: {bad[0].detail}{unit or '.'}"


def _thin_windows(model: ModelSettings, served: Side) -> Iterator[str]:
    times, (name, length) = list(served.times.values()), [*model.timing.windows.items()][-1]
    if times and (span := np.ptp(times)) > length and (held := len(times) * length / span) < FEW_CASES:
        yield (
            f"At the sample's rate the longest window, {name}, holds {held:,.0f} predictions, so only a large drop "
            "would show. Unless the sample is thinned, set longer `windows`."
        )


def _unknown_labels(model: ModelSettings, side: Side) -> Iterator[str]:
    if model.classes and any(each.reason == "bad_label" for each in side.rejects):
        words = Counter(
            each.detail.partition(": ")[2].partition(" is not")[0]
            for each in side.rejects
            if each.reason == "bad_label"
        )
        listed = ", ".join(f"{word} ({count:,})" for word, count in words.most_common(10))
        yield (
            f"Labels come in unknown words: {listed}. The `classes` are {', '.join(model.classes[:10])}. List yours "
            "there, or map them, as in `outcomes: {label: {chargeback: 1, paid: 0}}`."
        )


def _few_join(served: Side, known: Side, joined: int) -> Iterator[str]:
    made, about_ = ([str(key) for key in dict.fromkeys(side.present("id"))] for side in (served, known))
    if joined >= FEW_JOIN * len(known.present("id")):
        return
    examples = (", ".join(map(parse.short_repr, ids[:SHOWN])) for ids in (made, about_))
    sides = "Predictions have ids such as {}, and outcomes such as {}.".format(*examples)
    remedy = _id_difference(made, about_, joined) or _other_id(served, known)
    yield f"Few outcomes meet a prediction. {sides} {remedy}"


def _other_id(served: Side, known: Side) -> str:
    sides = [Roles(profile(side.columns.documents)) for side in (served, known)]
    shared_id(*sides)
    paths = [roles.found["id"].path for roles in sides if "id" in roles.found]
    if paths and paths != [side.columns.describe("id") for side in (served, known)]:
        return "The predictions' {} and the outcomes' {} have values in common: name them as `id`.".format(*paths)
    return "Name the field that both have as `id`, or take samples of the same period."


def _prefix(ids: list[str]) -> str:
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(min(ids), max(ids), strict=False))
    return "".join(first for first, _ in shared).rstrip("0123456789")


def _id_difference(made: list[str], known: list[str], joined: int) -> str | None:
    def meet(ours: Sequence[str], theirs: Sequence[str]) -> bool:
        return len({*ours} & {*theirs}) > max(2 * joined, FEW_JOIN * min(len(made), len(known)))

    own, other = _prefix(made), _prefix(known)
    if meet([key.removeprefix(own) for key in made], [key.removeprefix(other) for key in known]):
        return (
            f"The ids differ by a prefix: {own!r} on predictions, and {other!r} on outcomes. Send the same id on both."
        )
    changes = {
        "by a decimal point, as pandas writes a column with gaps": lambda key: key.removesuffix(".0"),
        "in how a date or a time is written": lambda key: ", ".join(map(parse.category, key.split(", "))),
        "by leading zeros": lambda key: key.lstrip("0"),
        "in case, spaces or hyphens": lambda key: key.strip().casefold().replace("-", ""),
    }
    for how, change in changes.items():
        if meet([*map(change, made)], [*map(change, known)]):
            return f"The ids differ {how}, and are compared as text."
    return None


def _odd_delays(model: ModelSettings, served: Side, known: Side) -> Iterator[str]:
    made = served.times
    delays = np.array([time - made[key] for key, time in known.times.items() if key in made])
    if len(delays) and (late := np.mean(delays > model.labels.wait)) > 0.01:
        slowest = about(delays.max())
        yield f"{late:.0%} of outcomes come after `labels.wait`, and would be left out. The slowest takes {slowest}."
    if len(delays) and np.median(delays) < 0:
        yield (
            f"Outcomes come {about(-int(np.median(delays)))} before their predictions. "
            "Look at `time.zone`, and at whether one side has seconds for milliseconds."
        )
