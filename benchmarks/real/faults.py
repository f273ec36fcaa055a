"""Plans the faults that are injected into a real stream, and injects them. Each lasts for a week.

A *severe fault* spoils the model's outputs. A *broken feature* spoils one input and leaves the outputs as they were,
because the models that scored the streams are not at hand.

Faults are drawn at random times, and then packed into few replays. A *plan* is the faults of one replay, in order of
time. Faults share a plan only if they are too far apart to help or hinder each other, or are meant to be alike.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.real.scoring import Period
from benchmarks.real.streams import SAMPLE, Stream
from monitor.core.times import DAY, WEEK

ALIKE = 3
"""How many alike severe faults follow each other. Rules that learn from the first two may miss the third."""
MIN_SPACING, MAX_SPACING = 3 * WEEK, 6 * WEEK
"""The time from the start of one of the alike faults to the start of the next."""
MEMORY = 90 * DAY
"""The checks remember this much. Other faults in one column of one replay are at least this far apart."""
BREAKS = ("half missing", "stuck", "-999", "all categories new")
MAX_DRAWS = 1000


@dataclass(frozen=True)
class Fault:
    kind: str  # "errors tripled", "half shuffled" or one of BREAKS
    column: str
    week: Period
    seed: int  # picks the rows, for a fault that hits half of them


def inject(stream: Stream, fault: Fault) -> Stream:
    """Returns the stream with the fault in it. Only the fault's column changes, and only in the fault's week."""
    random = np.random.default_rng(fault.seed)
    rows, cells = stream.rows_in(fault.week), stream.columns[fault.column]
    half = random.permutation(rows)[: len(rows) // 2]
    match fault.kind:
        case "errors tripled":
            labels = stream.columns["label"][rows].astype(float)
            tripled = labels + 3 * (cells[rows].astype(float) - labels)
            return stream.with_cells(fault.column, rows, [f"{value:.3f}" for value in tripled])
        case "half shuffled":
            return stream.with_cells(fault.column, half, cells[random.permutation(half)])
        case "half missing":
            return stream.with_cells(fault.column, half, "")
        case "stuck":
            return stream.with_cells(fault.column, rows, Counter(cells[rows]).most_common(1)[0][0])
        case "-999":
            return stream.with_cells(fault.column, rows, "-999")
        case "all categories new":
            return stream.with_cells(fault.column, rows, [f"new_{cell}" for cell in cells[rows]])
    raise ValueError(f"There is no fault named {fault.kind!r}.")


def plan_severe_faults(stream: Stream, count: int, random: np.random.Generator) -> list[list[Fault]]:
    """Returns plans with at least `count` faults in all, in runs of `ALIKE`.

    A classifier's scores are shuffled, and a regressor's errors are tripled.
    """
    kind, column = ("half shuffled", "score") if "score" in stream.columns else ("errors tripled", "prediction")
    return _pack(
        [Fault(kind, column, week, int(random.integers(2**32))) for week in _draw_weeks(stream, ALIKE, random)]
        for _ in range(0, count, ALIKE)
    )


def plan_broken_features(
    stream: Stream, features: Mapping[str, str], count: int, random: np.random.Generator
) -> list[list[Fault]]:
    """Returns plans with `count` faults in all, which take `BREAKS` in turn. One that suits no feature is left out."""
    faults = []
    for at in range(count):
        kind, [week] = BREAKS[at % len(BREAKS)], _draw_weeks(stream, 1, random)
        if suitable := [name for name, type_ in features.items() if _suits(kind, stream, name, type_, week)]:
            faults.append([Fault(kind, suitable[random.integers(len(suitable))], week, int(random.integers(2**32)))])
    return _pack(faults)


def _pack(runs: Iterable[Sequence[Fault]]) -> list[list[Fault]]:
    """Puts each run of faults, whole, into the first plan that has room for it."""
    plans: list[list[Fault]] = []
    for run in sorted(runs, key=lambda run: run[0].week):
        for plan in plans:
            if all(_is_clear_of(run[0], earlier) for earlier in plan):
                plan.extend(run)
                break
        else:
            plans.append(list(run))
    return plans


def _is_clear_of(fault: Fault, earlier: Fault) -> bool:
    return fault.week.start - earlier.week.end >= (MEMORY if fault.column == earlier.column else WEEK)


def _suits(kind: str, stream: Stream, feature: str, feature_type: str, week: Period) -> bool:
    if kind == "stuck":
        # Sticking must change most rows. A holiday flag that is 0 all week anyway is not broken by staying 0.
        counts = Counter(stream.columns[feature][stream.rows_in(week)])
        return max(counts.values()) < counts.total() / 2
    if kind == "-999":
        return feature_type == "numeric"
    if kind == "all categories new":
        return feature_type == "categorical"
    return True


def _draw_weeks(stream: Stream, count: int, random: np.random.Generator) -> list[Period]:
    """Returns `count` random weeks after `init`'s sample, in order of time. Each has traffic on all its seven days."""
    earliest, latest = stream.span.start + SAMPLE, stream.span.end - WEEK
    for _ in range(MAX_DRAWS):
        offsets = np.cumsum([0, *random.integers(MIN_SPACING, MAX_SPACING, count - 1)])
        if earliest + offsets[-1] >= latest:
            continue
        starts = (random.integers(earliest, latest - offsets[-1]) + offsets).tolist()
        days = (Period(day, day + DAY) for start in starts for day in range(start, start + WEEK, DAY))
        if all(len(stream.rows_in(day)) for day in days):
            return [Period(start, start + WEEK) for start in starts]
    raise ValueError(f"The stream is too short for {count} faults. Give it more --days.")
