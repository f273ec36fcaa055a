"""Chooses the windows in which drift and broken features are judged, and reads their bin counts.

Most windows end at an edge of the `BinHistory`, so their counts cost one subtraction, and they are judged only when
their end moves. Only the short windows of busy traffic are also *live*: they end now, and are judged at every check.
"""

from functools import partial

import numpy as np

from monitor.baseline.bin_history import BinHistory
from monitor.baseline.model import MIN_CASES
from monitor.baseline.past import Past
from monitor.checks.readings import Sample
from monitor.config.limits import Basis
from monitor.config.sections import Timing
from monitor.core.arrays import Floats
from monitor.core.times import ceil, floor
from monitor.windows.view import ModelView

LIVE_UNDER_UNITS = 6
"""A window of this many units or more is not live, since waiting for the next edge costs it little."""
CASES_PER_MOVE = 100
"""In thin traffic, a window's end moves only about as often as this many cases come, but at least once a day."""
UNITS_PER_MOVE = 1, 2, 3, 4, 6, 12
MIDDLE_DAYS, THIN_DAYS = 3, 5
"""Windows of this many days find a stuck feature sooner than a week does. Of drift, they watch only the classes.

No shorter window shows that a weekday is stuck. The longer one is used only under 100 cases a day.
"""


class Sampler:
    """Reads the samples of one check: in the configured windows, a day, a few days and a week.

    The end of the shortest window moves up to `evals_per_window` times in its length, and the others half as often.
    """

    def __init__(self, history: BinHistory, timing: Timing, basis: Basis, evals_per_window: int) -> None:
        self.history = history
        self.pasts: dict[int, Past] = {}  # by version, as of the latest `samples`
        unit, lengths = history.unit, timing.judged_windows.values()
        self.drift_lengths = {*lengths, *(ceil(length, unit) for length in lengths), history.day}
        """The lengths of the samples in which any field may raise a drift alert."""
        self._basis = basis
        self._live = [length for length in lengths if length < LIVE_UNDER_UNITS * unit and unit > timing.bucket]
        middle = MIDDLE_DAYS * history.day, THIN_DAYS * history.day
        whole = sorted({*middle, *(ceil(length, unit) for length in self.drift_lengths)})
        self._strides = {}
        for length in whole:
            evals = evals_per_window if length == whole[0] else max(evals_per_window // 2, 1)
            self._strides[length] = history.day if length > history.day else max(floor(length // evals, unit), unit)

    def samples(self, view: ModelView) -> list[Sample]:
        """Returns each version's sample in each window that has enough cases, the shortest window first.

        A sample is the same object for as long as its window, its counts and the alerts stay the same.
        """
        history, now = self.history, view.end(self._basis)
        is_last = view.is_final and now == view.now
        latest = ceil(now, history.unit) if is_last else floor(min(now, view.clock), history.unit)
        is_young = latest < history.start + history.day
        if is_last or is_young:
            history.update(latest)
            ends = dict.fromkeys(self._strides, latest)
        else:
            # A burst in thin traffic is read at once, which then makes the windows move more often.
            is_burst = history.unread_cases >= 2 * CASES_PER_MOVE and self._basis == "provisional"
            history.update(latest if is_burst else max(self._ends(latest).values()))
            ends = self._ends(min(latest, history.end))
        live = {
            length: history.distributions.count(view.window(length, self._basis).stats.stored)
            for length in self._live_lengths(view, is_young)
        }
        for counted in live.values():
            history.add_columns(counted)

        versions = {*history.served}.union(*(np.unique(counted.versions).tolist() for counted in live.values()))
        self.pasts = {version: self.pasts.get(version) or Past(history, version) for version in sorted(versions)}
        samples = []
        for version, past in self.pasts.items():
            past.refresh()
            for length, counted in live.items():
                samples.append(_sample(past, now - length, now, history.dense(counted, version)))
            for length, end in ends.items():
                samples.append(past.remember(("sample", length), end, partial(self._at_edge, past, length, end)))
        return sorted(filter(None, samples), key=lambda sample: sample.end - sample.start)

    def _at_edge(self, past: Past, length: int, end: int) -> Sample | None:
        history = self.history
        first, _ = history.served.get(past.version, (end, end))
        # Before a version's first case, its history holds the cases of the other versions.
        counts = history.counts(past.version, min(max(end - length, first), end), end)
        return _sample(past, end - length, end, counts, is_live=False)

    def _ends(self, latest: int) -> dict[int, int]:
        """Returns where each window ends, by its length. A window that would seldom have enough cases is left out."""
        history, daily_cases = self.history, self.history.daily_cases
        moves = (units * history.unit for units in UNITS_PER_MOVE)
        move = next((move for move in moves if daily_cases * move >= CASES_PER_MOVE * history.day), history.day)
        skipped = {THIN_DAYS * history.day} - self.drift_lengths if daily_cases >= CASES_PER_MOVE else ()
        return {
            length: floor(latest, min(max(stride, move), length, history.day))
            for length, stride in self._strides.items()
            if length not in skipped and (length >= history.day or self._is_busy(length))
        }

    def _live_lengths(self, view: ModelView, is_young: bool) -> list[int]:
        if is_young and self.history.baseline.is_reference:
            return sorted({view.timing.shortest, *self._live})
        return [length for length in self._live if self._is_busy(length)]

    def _is_busy(self, length: int) -> bool:
        return self.history.daily_cases * length >= 2 * MIN_CASES * self.history.day


def _sample(past: Past, start: int, end: int, counts: Floats, is_live: bool = True) -> Sample | None:
    cases = past.history.layout.total(counts)
    return Sample(past, start, end, counts, cases, is_live) if cases.max() >= MIN_CASES else None
