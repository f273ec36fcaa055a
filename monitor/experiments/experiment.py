"""One running experiment: it takes the join's changes, looks at them on the schedule, and keeps its verdict."""

from functools import partial

from monitor.config.experiment import ExperimentSettings
from monitor.experiments import figures, wording
from monitor.experiments.allocation import Allocation
from monitor.experiments.cautions import cautions
from monitor.experiments.counting import Counting, Host
from monitor.experiments.days import Days
from monitor.experiments.horizon import Horizon
from monitor.experiments.ledger import Ledger
from monitor.experiments.look import Design, Look
from monitor.experiments.results import Result
from monitor.experiments.revisions import Revisions
from monitor.experiments.state import Decision, ExperimentState, Verdict
from monitor.experiments.verdict import decide
from monitor.join.standing import Entries
from monitor.metrics.changes import combine
from monitor.store.parts import Parts
from monitor.times import DAWN, FOREVER, MINUTE, SECOND, about, floor, iso
from monitor.windows.buckets import Buckets
from monitor.windows.maturity import Maturity
from monitor.windows.view import View

NEARLY = 0.99
"""Of `min_duration`. The first and last predictions seldom fall on its very ends."""


class Experiment:
    """It follows the join."""

    def __init__(self, settings: ExperimentSettings, state: ExperimentState, host: Host) -> None:
        model = host.settings
        self.settings, self.state = settings, state
        self._model, self._bucket = model, model.timing.bucket
        self._design = Design(settings, [host.metrics[name] for name in settings.metrics])
        self.counting = Counting(settings, state, host, self._design.measures)
        self._ledger = Ledger(Buckets(Parts(host.database, host.owner(state)), state.kept, self._bucket))
        self._days = Days(self._ledger)
        codes = host.codebook.value_codes
        self._horizon = Horizon(
            state.maturity, partial(Maturity, settings=model, value_codes=codes, of=settings.metrics)
        )
        self._revisions = Revisions(min(model.timing.check_every, MINUTE))
        self._look: Look | None = None
        self._result: Result | None = None
        cut_back = settings.end not in (None, state.end) and (state.horizon or DAWN) > self._end
        if cut_back or settings.min_duration > state.min_duration:
            state.evidence = {}
        state.end, state.min_duration = settings.end, settings.min_duration

    def add_predictions(self, known: Entries, new: Entries, facts: Entries) -> None:
        arm, records = self.counting.add_predictions(known, new, facts)
        self._horizon.note_predictions(arm, records["arrival"])

    def change_outcomes(self, predictions: Entries, before: Entries, after: Entries) -> None:
        self.counting.change_outcomes(predictions, before, after)

    def note_outcomes(self, last_arrival: int) -> None:
        self._horizon.note_outcomes(last_arrival)

    def count(self, clock: int) -> None:
        """Moves what `counting` has gathered into the cells."""
        if len(changes := combine(self.counting.rows)):
            self._ledger.add(changes)
            # Before the first horizon, any past time may turn out to be mature.
            horizon = floor(clock, self._bucket) if self.state.horizon is None else self.state.horizon
            self._revisions.note(changes, horizon, clock)
        self.counting.rows.clear()

    def save(self) -> None:
        self._ledger.buckets.save()
        self.counting.units.save()

    def check(self, view: View, needed: int) -> None:
        """Maturity lags by less than `needed`."""
        state, clock, now = self.state, view.clock, view.now
        reached = self._horizon.update(self._ledger.of_arm, self._allocation(), clock)
        if view.is_final and view.mature_until == now:
            lag = self._horizon.lag_at_end(self._ledger.buckets.read(DAWN, FOREVER))
            reached = floor(clock - lag, self._bucket) if lag else now
        if reached is not None:
            state.horizon = max(min(reached, now), DAWN if state.horizon is None else state.horizon)
        look = self._take_look()
        if view.is_final or self._revisions.are_settled(look.samples.cells, clock):
            if self._revisions.take_rewritten(look.samples.cells):
                state.evidence, state.halves = {}, {}
                look = self._take_look()
            self._record(look, clock)
        self._look, self._result = look, None
        self._ledger.buckets.expire(min(clock, now), needed, FOREVER)

    @property
    def verdict(self) -> Verdict:
        if self.state.mismatch:
            return "invalid"
        if self.state.decision:
            return self.state.decision.verdict
        first = (judged[0] for judged in self._latest.judged.values())
        return "running" if any(each.standing != "collecting" for each in first) else "collecting"

    @property
    def summary(self) -> str:
        look, state, settings = self._latest, self.state, self.settings
        if state.mismatch and look.split and look.split.is_off(True):
            return wording.mismatch(look.split, look.arms)
        if state.decision:
            return wording.decision(look, state.decision.verdict, state.decision.winner)
        silent = [
            arm for arm, count in zip(look.arms, look.allocation.predictions.sum(axis=0), strict=True) if not count
        ]
        if settings.control in silent or len(silent) == len(look.arms) - 1:
            others = f" {state.outside:,} predictions are of other arms." * bool(state.outside)
            seen = f" The arms seen are {', '.join(look.arms[1:])}." * (len(silent) < len(look.arms) and bool(silent))
            whose = ", ".join(silent) or f"an arm other than {settings.control}"
            return f"Waiting for predictions of {whose}.{others}{seen * (settings.control in silent)}"
        if learning := ", ".join(look.arms[arm] for arm in self._horizon.learning(look.allocation)):
            return f"Waiting until the label delay of {learning} is learned. Setting `labels.mature_after` skips that."
        if look.edges and self._is_too_soon(look):
            left = about(settings.min_duration - look.span(self._bucket))
            return f"No verdict before `min_duration`: the arms need {left} more of mature time side by side."
        ended = " It has ended, so the classical tests are valid if that end was planned." * self._has_ended
        return wording.undecided(look) + ended

    def result(self, timed: bool) -> Result:
        """As of the last check."""
        if self._result is None or self._look is None:
            self._result = self._describe(self._latest, timed)
        return self._result

    @property
    def _latest(self) -> Look:
        return self._look or self._take_look()

    @property
    def _end(self) -> int:
        return FOREVER if self.settings.end is None else self._ledger.edge(self.settings.end, up=True)

    @property
    def _has_ended(self) -> bool:
        return self.state.horizon is not None and self.state.horizon >= self._end

    def _allocation(self) -> Allocation:
        return self._ledger.allocation(len(self.state.arms)).before(self._end)

    def _is_too_soon(self, look: Look) -> bool:
        return look.span(self._bucket) < NEARLY * self.settings.min_duration

    def _take_look(self) -> Look:
        end, horizon = self._end, self.state.horizon
        allocation = self._allocation()
        strata = [0][: len(allocation.starts)] if self.settings.paired else allocation.strata()
        starts = allocation.starts[strata].tolist()
        until = DAWN if horizon is None else min(self._ledger.edge(horizon), end)
        self._ledger.buckets.pin_edges([*starts, until, end])
        edges = [start for start in starts if start < until]
        edges += [until] * bool(edges)
        return Look(
            self._design, self.state, allocation, strata, edges, self._ledger.pieces("strata", edges, groups=True)
        )

    def _record(self, look: Look, clock: int) -> None:
        """Nothing from before `min_duration` is remembered, or a novelty that wore off would still win at its end."""
        state, names = self.state, self.settings.metrics
        state.mismatch = bool(look.split and look.split.is_off(state.mismatch))
        state.halves = {name: each.evidence for name, each in zip(names, look.halves, strict=True)}
        if state.mismatch or self._is_too_soon(look):
            state.decision = None
            return
        for arm, judged in look.judged.items():
            state.evidence[arm] = {name: each.evidence for name, each in zip(names, judged, strict=True)}
        earlier = state.decision
        verdict, winner = decide(look.judged, self.settings.control, earlier.winner if earlier else None)
        if verdict not in ("winner", "equivalent"):
            state.decision = None
        elif not earlier or (earlier.verdict, earlier.winner) != (verdict, winner):
            state.decision = Decision(verdict, winner, clock)

    def _describe(self, look: Look, timed: bool) -> Result:
        settings, state, decision = self.settings, self.state, self.state.decision
        days, traffic = self._days.of(look) if timed else {}, figures.traffic(look)
        start = settings.start if settings.start is not None else next(iter(look.allocation.starts.tolist()), None)
        left = figures.time_left(look, look.span(self._bucket)) if timed and self.verdict == "running" else None
        has_consensus = settings.paired and self._model.task not in (None, "ranking")

        def time(instant: int | None) -> str | None:
            return iso(instant) if timed and instant is not None else None

        return {
            "model": settings.model,
            "control": settings.control,
            "metrics": list(settings.metrics),
            "paired": settings.paired,
            "alpha": settings.alpha,
            "min_effect": settings.min_effect,
            "verdict": self.verdict,
            "winner": decision.winner if decision else None,
            "decided": time(decision.time if decision else None),
            "summary": self.summary,
            "start": time(start),
            "end": time(settings.end),
            "ended": self._has_ended,
            "mature_until": time(state.horizon),
            "seconds_left": None if left is None else left / SECOND,
            "sample_ratio": figures.sample_ratio(look, state.mismatch),
            "traffic": traffic,
            "outside": state.outside,
            "units_in_two_arms": state.in_two_arms,
            "strata": len(look.edges[1:]),
            "arms": {
                arm: {name: figures.comparison(each, look) for name, each in zip(settings.metrics, judged, strict=True)}
                for arm, judged in look.judged.items()
            },
            "aa": figures.halves(look),
            "by_day": {arm: figures.by_day(daily) for arm, daily in days.items()},
            "agreement": figures.agreement(look, self._ledger) if settings.paired else None,
            "consensus": figures.consensus(look) if has_consensus else None,
            "warnings": [
                {"kind": kind, "text": text}
                for kind, text in cautions(look, state, self._model, days if timed else None, traffic)
            ],
        }
