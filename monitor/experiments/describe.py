"""An experiment's part of the report, from its latest look."""

from collections.abc import Mapping

from monitor.experiments import figures
from monitor.experiments.cautions import cautions
from monitor.experiments.days import Daily
from monitor.experiments.ledger import Ledger
from monitor.experiments.look import Look
from monitor.experiments.results import Comparison, Result
from monitor.experiments.state import ExperimentState, Verdict
from monitor.experiments.verdict import Judged
from monitor.times import SECOND, iso


def describe(
    look: Look, state: ExperimentState, summary: str, ledger: Ledger, days: Mapping[str, Daily] | None
) -> Result:
    """`days` is None where the predictions have no times."""
    settings, decision, traffic = look.design.settings, state.decision, figures.traffic(look)
    undecided: Verdict = "running" if look.is_testable else "collecting"
    verdict: Verdict = "invalid" if state.mismatch else decision.verdict if decision else undecided
    start = settings.start if settings.start is not None else next(iter(look.allocation.starts.tolist()), None)
    left = figures.time_left(look) if days is not None and verdict == "running" else None
    has_consensus = settings.paired and look.design.model.task not in (None, "ranking")

    def time(instant: int | None) -> str | None:
        return None if days is None or instant is None else iso(instant)

    def comparison(judged: Judged) -> Comparison:
        found = figures.comparison(judged, look)
        if state.mismatch:
            found["verdict"], found["equivalent"] = "invalid", False
        return found

    return {
        "model": settings.model,
        "control": settings.control,
        "metrics": list(settings.metrics),
        "paired": settings.paired,
        "alpha": settings.alpha,
        "min_effect": settings.min_effect,
        "verdict": verdict,
        "winner": decision.winner if decision else None,
        "decided": time(decision.time if decision else None),
        "summary": summary,
        "start": time(start),
        "end": time(settings.end),
        "ended": look.has_ended,
        "mature_until": time(state.horizon),
        "seconds_left": None if left is None else left / SECOND,
        "sample_ratio": figures.sample_ratio(look, state.mismatch),
        "traffic": traffic,
        "outside": state.outside,
        "units_in_two_arms": state.in_two_arms,
        "strata": len(look.edges[1:]),
        "arms": {
            arm: {name: comparison(each) for name, each in zip(settings.metrics, judged, strict=True)}
            for arm, judged in look.judged.items()
        },
        "aa": figures.halves(look),
        "by_day": {arm: figures.by_day(daily) for arm, daily in (days or {}).items()},
        "agreement": figures.agreement(look, ledger) if settings.paired else None,
        "consensus": figures.consensus(look) if has_consensus else None,
        "warnings": [{"kind": kind, "text": text} for kind, text in cautions(look, state, days, traffic)],
    }
