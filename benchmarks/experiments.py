"""False winners in A/A tests that are looked at 1,000 times, and how soon a real effect is found."""

import argparse
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator
from scipy.special import expit, ndtri

from benchmarks.looks import STEP, Trial, p_values, plain_p_values
from monitor.core.arrays import Array, Floats, Ints
from monitor.core.times import HOUR, MINUTE
from monitor.experiments import plan
from monitor.stats.linearization import Cases

LOOKS = 1000
ALPHA = 0.05
BEYOND_FIXED = 3
"""A trial with an effect runs for this many times the sample of a fixed test."""
SHADOW_IDS, SHADOW_LOOKS = 30_000, 60


def _rows(random: Generator, per_look: int = 50, shares: tuple[float, ...] = (0.5, 0.5)) -> tuple[Ints, Ints]:
    step = np.arange(LOOKS).repeat(per_look)
    return step, random.choice(len(shares), len(step), p=shares)


def _of_values(step: Ints, arm: Ints, *values: Array) -> Trial:
    cases = Cases(0 * step, np.zeros((len(step), 1)), 0.0 * step, values={at: 1.0 * y for at, y in enumerate(values)})
    return Trial(LOOKS, ("first", "second")[: len(values)], step, arm, cases)


def of_scores(metric: str, step: Ints, arm: Ints, signal: Floats, label: Array) -> Trial:
    """Scores have two decimals, which keeps the 1,000 histograms of a trial small."""
    score = expit(signal).round(2)
    return Trial(LOOKS, (metric,), step, arm, Cases(1 * (score >= 0.5), score[:, None], 1.0 * label))


def proportion(random: Generator, rate: float, effect: float = 0, **traffic: object) -> Trial:
    step, arm = _rows(random, **traffic)  # type: ignore[arg-type]
    return _of_values(step, arm, random.random(len(step)) < rate + effect * arm)


def normal(random: Generator, effect: float, per_look: int, looks: int = LOOKS) -> Trial:
    step, arm = (column[: looks * per_look] for column in _rows(random, per_look))
    return replace(_of_values(step, arm, random.normal(effect * arm)), looks=looks)


def revenue(random: Generator, shares: tuple[float, ...]) -> Trial:
    step, arm = _rows(random, 100, shares)
    return _of_values(step, arm, (random.random(len(step)) < 0.05) * random.lognormal(3, 2, len(step)))


def auc(random: Generator, effect: float = 0, per_look: int = 50) -> Trial:
    step, arm = _rows(random, per_look)
    label = random.random(len(step)) < 0.1
    return of_scores("auc", step, arm, random.normal(np.sqrt(2) * ndtri(0.8 + effect * arm) * label - 1), label)


def repeating_units(random: Generator) -> Trial:
    """5,000 users of very unequal activity, each with a rate of their own."""
    step, users = np.arange(LOOKS).repeat(50), 5000
    activity = random.lognormal(0, 1, users)
    user = random.choice(users, len(step), p=activity / activity.sum())
    y = random.random(len(step)) < random.beta(1, 3, users)[user]
    hashes = random.integers(1, 2**63, users, np.uint64)
    return replace(_of_values(step, random.integers(2, size=users)[user], y), unit=hashes[user])


def ramp(random: Generator, smooth: bool) -> Trial:
    """The challenger goes from 5% to half of the traffic, while the rate goes from 10% to 30%."""
    step = np.arange(LOOKS).repeat(50)
    share = 0.05 + 0.45 * step / LOOKS if smooth else np.array([0.05, 0.2, 0.5])[3 * step // LOOKS]
    return _of_values(step, 1 * (random.random(len(step)) < share), random.random(len(step)) < 0.1 + 0.2 * step / LOOKS)


def slow_labels(random: Generator) -> Trial:
    """A label takes 10 minutes on average, but 3 hours for the positives of the challenger, which has a fifth."""
    step, arm = _rows(random, 50, (0.8, 0.2))
    label = random.random(len(step)) < 0.3
    delay = random.exponential(np.where(label & (arm == 1), 3 * HOUR, 10 * MINUTE)).astype(np.int64)
    trial = of_scores("accuracy", step, arm, random.normal(label - 1.5), label)
    return replace(trial, delay=delay + random.integers(STEP, size=len(step)))


def many(random: Generator) -> Trial:
    step, arm = _rows(random, 110, (1 / 11,) * 11)
    return _of_values(step, arm, *(random.random((2, len(step))) < [[0.3], [0.1]]))


SAME: dict[str, Callable[[Generator], Trial]] = {
    "A proportion of 30%": partial(proportion, rate=0.3),
    "A 0.1% event": partial(proportion, rate=0.001, per_look=300),
    "A 95/5 split, at 5%": partial(proportion, rate=0.05, per_look=100, shares=(0.95, 0.05)),
    "Heavy-tailed revenue": partial(revenue, shares=(0.5, 0.5)),
    "The same, split 90/10": partial(revenue, shares=(0.9, 0.1)),
    "AUC": auc,
    "Units that repeat": repeating_units,
    "A ramp in three steps, during a trend": partial(ramp, smooth=False),
    "A smooth ramp, during a trend": partial(ramp, smooth=True),
    "Labels slower in one arm": slow_labels,
    "20 comparisons: 10 challengers, 2 metrics": many,
}
DIFFERENT: dict[str, tuple[Callable[..., Trial], plan.Outcome, float]] = {
    "A proportion, 30% to 37%": (partial(proportion, rate=0.3), plan.of_rate(0.3, 0.07), 0.07),
    "A proportion, 30% to 32%": (partial(proportion, rate=0.3), plan.of_rate(0.3, 0.02), 0.02),
    "A proportion, 5% to 5.5%": (partial(proportion, rate=0.05), plan.of_rate(0.05, 0.005), 0.005),
    "A mean, by 0.1 SD": (normal, plan.Outcome(1, 1), 0.1),
    "AUC, 0.80 to 0.83": (auc, plan.of_auc(0.8, 0.03, 0.1), 0.03),
}


def shadow(random: Generator, metric: str, better: float) -> Trial:
    """Two versions score each id. They share most of their noise, and the challenger's signal is stronger."""
    entry, arm = np.divmod(np.arange(2 * SHADOW_IDS), 2)
    label, shared = (random.random(SHADOW_IDS) < 0.3)[entry], random.normal(size=SHADOW_IDS)[entry]
    signal = (1.5 + better * arm) * (label - 0.5) + 0.95 * shared + 0.3 * random.normal(size=len(arm))
    step = entry * SHADOW_LOOKS // SHADOW_IDS
    return replace(of_scores(metric, step, arm, signal, label), entry=entry, looks=SHADOW_LOOKS)


def _false_winners(name: str, seed: int) -> tuple[bool, bool, bool]:
    """By the product, by a z-test at any look, and by a z-test at the last. A guardrail's false verdict counts too."""
    trial = SAME[name](np.random.default_rng(seed))
    p, fixed = p_values(trial)
    plain = (plain_p_values(trial) if trial.design.measures[0].form.is_mean else fixed) <= ALPHA
    return bool((p <= ALPHA).any()), bool(plain.any()), bool(plain[:, -1].any())


def _decided_at(trial: Trial) -> float:
    """In ids."""
    decided = np.flatnonzero(p_values(trial)[0][0] <= ALPHA)
    ids = len(trial.step) if trial.entry is None else trial.entry[-1] + 1
    return float((decided[0] + 1) * ids / trial.looks) if len(decided) else np.inf


def _fixed_size(name: str) -> int:
    _, outcome, effect = DIFFERENT[name]
    return plan.sizes(outcome, effect, [0.5, 0.5], ALPHA, 0.8, tuned=False).fixed


def _with_effect(name: str, seed: int) -> float:
    make, _, effect = DIFFERENT[name]
    per_look = -(-BEYOND_FIXED * _fixed_size(name) // LOOKS)
    return _decided_at(make(np.random.default_rng(seed), effect=effect, per_look=per_look))


def _with_pairs(metric: str, seed: int) -> tuple[float, float, bool]:
    """Paired; unpaired on the very same predictions; and whether equal versions got a winner."""
    random = np.random.default_rng(seed)
    trial = shadow(random, metric, 0.1)
    apart = _decided_at(replace(trial, entry=None)) / 2
    return _decided_at(trial), apart, _decided_at(shadow(random, metric, 0)) < np.inf


def _table(
    pool: Executor, heads: str, names: list[str], run: Callable[..., object], seeds: range, show: Callable[..., str]
) -> None:
    print(f"\n| {heads} |\n{'|---' * (heads.count('|') + 1)}|", flush=True)
    for name in names:
        found = np.array(list(pool.map(partial(run, name), seeds, chunksize=10)))
        print(f"| {name} | {show(name, found)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="A/A tests a row; the other tables get a fifth")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the rows whose name has this")
    options = parser.parse_args()
    seeds = range(options.seed * 10**6, options.seed * 10**6 + options.runs)

    def chosen(names: Iterable[str]) -> list[str]:
        return [name for name in names if options.only in name]

    def shares(_: str, found: Array) -> str:
        return " | ".join(f"{share:.1%}" for share in found.mean(axis=0))

    def against_fixed(name: str, found: Array) -> str:
        return f"{_fixed_size(name):,} | {np.median(found):,.0f} | {np.median(found) / _fixed_size(name):.2f}"

    def against_unpaired(_: str, found: Array) -> str:
        return f"{np.median(found[:, 0]):,.0f} | {np.median(found[:, 1]):,.0f} | {found[:, 2].mean():.1%}"

    with ProcessPoolExecutor() as pool:
        heads = "No difference | False winners | z-test at every look | z-test at the end"
        _table(pool, heads, chosen(SAME), _false_winners, seeds, shares)
        heads = "Effect | Fixed test, 80% power | Median at the decision | Ratio"
        _table(pool, heads, chosen(DIFFERENT), _with_effect, seeds[::5], against_fixed)
        heads = "Shadow | Median ids, paired | Unpaired | False winners, paired"
        _table(pool, heads, chosen(["accuracy", "log_loss", "auc"]), _with_pairs, seeds[::5], against_unpaired)


if __name__ == "__main__":
    main()
