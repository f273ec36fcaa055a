"""From the contrasts of one look, and the evidence of the earlier ones, to verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from monitor.arrays import Floats
from monitor.experiments.contrast import Contrast, Lack
from monitor.experiments.results import Standing
from monitor.experiments.sequence import Precision, holm, p_value
from monitor.experiments.state import Evidence, Verdict


@dataclass(frozen=True)
class Test:
    """`min_effect` is given for the metric that decides."""

    contrast: Contrast
    min_effect: float | None = None

    @property
    def precision(self) -> Precision:
        """Undefined until the guards hold."""
        c = self.contrast
        return Precision(np.where(c.lack == Lack.NOTHING, c.variance, np.nan), c.n, self.min_effect)

    @property
    def p(self) -> Floats:
        """Of this look alone."""
        return p_value(self.precision.log_evidence(self.contrast.difference))

    def after(self, earlier: Evidence, alpha: float, until: int) -> Evidence:
        """What was once shown stands, unless this look shows the opposite. For one sample."""
        p, d, margin = float(self.p[0]), float(self.contrast.difference[0]), float(self.precision.margin(alpha)[0])
        sign = int(np.sign(d)) if p < max(earlier.p, alpha) else earlier.sign
        effect = self.min_effect or 0
        equivalent = abs(d) + margin < effect or (earlier.equivalent and not abs(d) - margin > effect)
        found = Evidence(min(p, earlier.p), sign, equivalent, earlier.until)
        return earlier if found == earlier else replace(found, until=until)


@dataclass(frozen=True)
class Judged:
    test: Test
    evidence: Evidence
    p: float  # corrected
    standing: Standing
    gain: float  # the difference, signed so that more is better


def judge(
    tests: Sequence[Test], earlier: Sequence[Evidence], higher: Sequence[bool], alpha: float, until: int
) -> list[Judged]:
    """The tests are one family: where nothing differs, any of them ever decides with a probability of at most alpha."""
    evidence = [test.after(each, alpha / len(tests), until) for test, each in zip(tests, earlier, strict=True)]
    found = []
    for test, each, p, up in zip(tests, evidence, holm(np.array([e.p for e in evidence])), higher, strict=True):
        standing: Standing = "collecting" if test.contrast.lack[0] else "undecided"
        if p <= alpha:
            standing = "better" if (each.sign > 0) == up else "worse"
        found.append(Judged(test, each, float(p), standing, float(test.contrast.difference[0]) * (1 if up else -1)))
    return found


def decide(arms: Mapping[str, Sequence[Judged]], control: str, winner: str | None) -> tuple[Verdict, str | None] | None:
    """An arm's first metric decides, and the rest guard. The `winner` so far stays while it qualifies."""
    first = {arm: judged[0] for arm, judged in arms.items()}
    safe = [arm for arm, judged in arms.items() if all(each.standing != "worse" for each in judged[1:])]
    same = {arm for arm, each in first.items() if each.evidence.equivalent}
    worse = {arm for arm, each in first.items() if each.standing == "worse"} - same
    if better := [arm for arm in safe if first[arm].standing == "better" and arm not in same]:
        return "winner", winner if winner in better else max(better, key=lambda arm: first[arm].gain)
    if first and worse == first.keys():
        return "winner", control
    if same | worse == first.keys() and same.intersection(safe):
        return "equivalent", None
    return None
