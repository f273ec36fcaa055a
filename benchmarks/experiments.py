"""Simulates experiments that are analysed 1,000 times each, and prints five tables for docs/benchmarks.md.

1. How often equal arms get a false winner, against a plain z-test.
2. How many cases it takes to find a real effect, against a test of fixed size.
3. How many ids a shadow deployment needs when it is tested in pairs, and when it is not.
4. How often equal arms get a false winner with a covariate, and how often the covariate is flagged.
5. How many cases it takes to find a real effect with a covariate, and without it.
"""

import argparse
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator
from scipy.special import expit, ndtri

from benchmarks import covariates
from benchmarks.analyses import STEP, Trial, naive_p_values, p_values
from monitor.core.arrays import Array, Floats, Ints
from monitor.core.times import HOUR, MINUTE
from monitor.experiments import plan
from monitor.stats.linearization import Cases

ANALYSES = 1000
ALPHA = 0.05
BEYOND_FIXED = 3
"""A trial with a real effect runs for this many times the sample size of a fixed test."""
SHADOW_IDS, SHADOW_ANALYSES = 30_000, 60


def _traffic(random: Generator, per_step: int = 50, shares: tuple[float, ...] = (0.5, 0.5)) -> tuple[Ints, Ints]:
    """Returns the step and the arm of each prediction."""
    step = np.arange(ANALYSES).repeat(per_step)
    return step, random.choice(len(shares), len(step), p=shares)


def _trial_of_values(step: Ints, arm: Ints, *values: Array) -> Trial:
    cases = Cases(0 * step, np.zeros((len(step), 1)), 0.0 * step, values={at: 1.0 * y for at, y in enumerate(values)})
    return Trial(ANALYSES, ("first", "second")[: len(values)], step, arm, cases)


def trial_of_scores(metric: str, step: Ints, arm: Ints, signal: Floats, label: Array) -> Trial:
    """Makes a trial of a binary model. Its scores have two decimals, which keeps the 1,000 histograms small."""
    score = expit(signal).round(2)
    return Trial(ANALYSES, (metric,), step, arm, Cases(1 * (score >= 0.5), score[:, None], 1.0 * label))


def proportion(random: Generator, rate: float, effect: float = 0, **traffic: object) -> Trial:
    step, arm = _traffic(random, **traffic)  # type: ignore[arg-type]
    return _trial_of_values(step, arm, random.random(len(step)) < rate + effect * arm)


def normal(random: Generator, effect: float, per_step: int, analyses: int = ANALYSES) -> Trial:
    step, arm = (column[: analyses * per_step] for column in _traffic(random, per_step))
    return replace(_trial_of_values(step, arm, random.normal(effect * arm)), analyses=analyses)


def revenue(random: Generator, shares: tuple[float, ...]) -> Trial:
    """5% of the cases buy, and their amounts are log-normal with a heavy tail."""
    step, arm = _traffic(random, 100, shares)
    return _trial_of_values(step, arm, (random.random(len(step)) < 0.05) * random.lognormal(3, 2, len(step)))


def auc(random: Generator, effect: float = 0, per_step: int = 50) -> Trial:
    step, arm = _traffic(random, per_step)
    label = random.random(len(step)) < 0.1
    return trial_of_scores("auc", step, arm, random.normal(np.sqrt(2) * ndtri(0.8 + effect * arm) * label - 1), label)


def repeating_units(random: Generator) -> Trial:
    """The cases come from 5,000 users of very unequal activity, each with a conversion rate of their own."""
    step, users = np.arange(ANALYSES).repeat(50), 5000
    activity = random.lognormal(0, 1, users)
    user = random.choice(users, len(step), p=activity / activity.sum())
    y = random.random(len(step)) < random.beta(1, 3, users)[user]
    hashes = random.integers(1, 2**63, users, np.uint64)
    return replace(_trial_of_values(step, random.integers(2, size=users)[user], y), unit=hashes[user])


def ramp(random: Generator, smooth: bool) -> Trial:
    """The challenger goes from 5% to half of the traffic, while the rate goes from 10% to 30%."""
    step = np.arange(ANALYSES).repeat(50)
    share = 0.05 + 0.45 * step / ANALYSES if smooth else np.array([0.05, 0.2, 0.5])[3 * step // ANALYSES]
    return _trial_of_values(
        step, 1 * (random.random(len(step)) < share), random.random(len(step)) < 0.1 + 0.2 * step / ANALYSES
    )


def slow_labels(random: Generator) -> Trial:
    """The challenger has a fifth of the traffic. Its positive labels take 3 hours on average, and others 10 minutes."""
    step, arm = _traffic(random, 50, (0.8, 0.2))
    label = random.random(len(step)) < 0.3
    delay = random.exponential(np.where(label & (arm == 1), 3 * HOUR, 10 * MINUTE)).astype(np.int64)
    trial = trial_of_scores("accuracy", step, arm, random.normal(label - 1.5), label)
    return replace(trial, delay=delay + random.integers(STEP, size=len(step)))


def many_comparisons(random: Generator) -> Trial:
    step, arm = _traffic(random, 110, (1 / 11,) * 11)
    return _trial_of_values(step, arm, *(random.random((2, len(step))) < [[0.3], [0.1]]))


def _sampled(trial: Trial, random: Generator, chance: Floats) -> Trial:
    """Keeps each prediction with its `chance`, and gives it the inverse as its weight."""
    kept, cases = random.random(len(chance)) < chance, trial.cases
    values = {code: y[kept] for code, y in cases.values.items()}
    cases = Cases(cases.served[kept], cases.output[kept], cases.label[kept], values=values)
    return replace(trial, step=trial.step[kept], arm=trial.arm[kept], cases=cases, weights=1 / chance[kept])


def downsampled_negatives(
    random: Generator,
    effect: float = 0,
    shares: tuple[float, ...] = (0.5, 0.5),
    analyses: int = ANALYSES,
    size: int = 200_000,
) -> Trial:
    """5% of the cases are positive, and one negative in 20 is logged. Each false positive thus weighs 20."""
    step = np.arange(size) * analyses // size
    arm, label = random.choice(2, len(step), p=shares), random.random(len(step)) < 0.05
    trial = trial_of_scores("precision", step, arm, random.normal(np.where(label, 0.5, -2 - effect * arm)), label)
    return _sampled(replace(trial, analyses=analyses), random, np.where(label, 1, 1 / 20))


def lognormal_weights(
    random: Generator, effect: float = 0, shares: tuple[float, ...] = (0.5, 0.5), analyses: int = ANALYSES
) -> Trial:
    """The weights are log-normal with a sigma of 1.5, and heavier rows convert more often."""
    step = np.arange(30_000) * analyses // 30_000
    arm, log_weight = random.choice(2, len(step), p=shares), random.normal(0, 1.5, len(step))
    y = random.random(len(step)) < expit(log_weight / 2 - 3) + effect * arm
    return replace(_trial_of_values(step, arm, y), analyses=analyses, weights=np.exp(log_weight))


def hidden_ramp(random: Generator, analyses: int = ANALYSES) -> Trial:
    """A ramp in three steps during a trend. The control is sampled so that both arms always log equally many rows."""
    step = np.arange(100_000) * analyses // 100_000
    share = np.array([0.05, 0.2, 0.5])[3 * step // analyses]
    arm = 1 * (random.random(len(step)) < share)
    trial = _trial_of_values(step, arm, random.random(len(step)) < 0.1 + 0.2 * step / analyses)
    return _sampled(replace(trial, analyses=analyses), random, np.where(arm, 1, share / (1 - share)))


NO_EFFECT: dict[str, Callable[[Generator], Trial]] = {
    "A proportion of 30%": partial(proportion, rate=0.3),
    "A 0.1% event": partial(proportion, rate=0.001, per_step=300),
    "A 95/5 split, at 5%": partial(proportion, rate=0.05, per_step=100, shares=(0.95, 0.05)),
    "Heavy-tailed revenue": partial(revenue, shares=(0.5, 0.5)),
    "The same, split 90/10": partial(revenue, shares=(0.9, 0.1)),
    "AUC": auc,
    "Units that repeat": repeating_units,
    "A ramp in three steps, during a trend": partial(ramp, smooth=False),
    "A smooth ramp, during a trend": partial(ramp, smooth=True),
    "Labels slower in one arm": slow_labels,
    "20 comparisons: 10 challengers, 2 metrics": many_comparisons,
    "Weights: precision, with one negative in 20": downsampled_negatives,
    "Weights: the same, split 90/10": partial(downsampled_negatives, shares=(0.9, 0.1), size=800_000),
    "Weights: log-normal": lognormal_weights,
    "Weights: log-normal, split 90/10": partial(lognormal_weights, shares=(0.9, 0.1)),
    "Weights: a ramp that the rows do not show": hidden_ramp,
}
WITH_EFFECT: dict[str, tuple[Callable[..., Trial], plan.PlannedMetric, float]] = {
    "A proportion, 30% to 37%": (partial(proportion, rate=0.3), plan.planned_proportion(0.3, 0.07), 0.07),
    "A proportion, 30% to 32%": (partial(proportion, rate=0.3), plan.planned_proportion(0.3, 0.02), 0.02),
    "A proportion, 5% to 5.5%": (partial(proportion, rate=0.05), plan.planned_proportion(0.05, 0.005), 0.005),
    "A mean, by 0.1 SD": (normal, plan.PlannedMetric(1, 1), 0.1),
    "AUC, 0.80 to 0.83": (auc, plan.planned_auc(0.8, 0.03, 0.1), 0.03),
}


def shadow(random: Generator, metric: str, better: float) -> Trial:
    """Two versions score each id. They share most of their noise, and the challenger's signal is stronger."""
    ids, arm = np.divmod(np.arange(2 * SHADOW_IDS), 2)
    label, shared = (random.random(SHADOW_IDS) < 0.3)[ids], random.normal(size=SHADOW_IDS)[ids]
    signal = (1.5 + better * arm) * (label - 0.5) + 0.95 * shared + 0.3 * random.normal(size=len(arm))
    step = ids * SHADOW_ANALYSES // SHADOW_IDS
    return replace(trial_of_scores(metric, step, arm, signal, label), id=ids, analyses=SHADOW_ANALYSES)


def _false_winners(name: str, seed: int) -> tuple[bool, bool, bool]:
    """Says whether the product, a z-test at any analysis, and a z-test at the last one found any metric to differ."""
    trial = NO_EFFECT[name](np.random.default_rng(seed))
    p, fixed = p_values(trial)
    naive = (naive_p_values(trial) if trial.design.linearizations[0].binning.is_mean else fixed) <= ALPHA
    return bool((p <= ALPHA).any()), bool(naive.any()), bool(naive[:, -1].any())


def _decided_at(trial: Trial) -> float:
    """Returns the number of ids at which the first comparison became significant, or infinity if it never did."""
    decided = np.flatnonzero(p_values(trial)[0][0] <= ALPHA)
    ids = len(trial.step) if trial.id is None else trial.id[-1] + 1
    return float((decided[0] + 1) * ids / trial.analyses) if len(decided) else np.inf


def _fixed_size(name: str) -> int:
    _, metric, effect = WITH_EFFECT[name]
    return plan.sample_sizes(metric, effect, [0.5, 0.5], ALPHA, 0.8, as_min_effect=False).fixed


def _with_effect(name: str, seed: int) -> float:
    make, _, effect = WITH_EFFECT[name]
    per_step = -(-BEYOND_FIXED * _fixed_size(name) // ANALYSES)
    return _decided_at(make(np.random.default_rng(seed), effect=effect, per_step=per_step))


def _with_pairs(metric: str, seed: int) -> tuple[float, float, bool]:
    """Returns the ids needed in pairs, those needed without pairing, and whether equal versions got a winner."""
    random = np.random.default_rng(seed)
    trial = shadow(random, metric, 0.1)
    unpaired = _decided_at(replace(trial, id=None)) / 2
    return _decided_at(trial), unpaired, _decided_at(shadow(random, metric, 0)) < np.inf


def _table(
    pool: Executor, header: str, names: list[str], run: Callable[..., object], seeds: range, show: Callable[..., str]
) -> None:
    print(f"\n| {header} |\n{'|---' * (header.count('|') + 1)}|", flush=True)
    for name in names:
        results = np.array(list(pool.map(partial(run, name), seeds, chunksize=10)))
        print(f"| {name} | {show(name, results)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="A/A tests a row; the other tables get a fifth")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the rows whose name has this")
    options = parser.parse_args()
    seeds = range(options.seed * 10**6, options.seed * 10**6 + options.runs)

    def chosen(names: Iterable[str]) -> list[str]:
        return [name for name in names if options.only in name]

    def shares(_: str, results: Array) -> str:
        return " | ".join(f"{share:.1%}" for share in results.mean(axis=0))

    def against_fixed(name: str, results: Array) -> str:
        return f"{_fixed_size(name):,} | {np.median(results):,.0f} | {np.median(results) / _fixed_size(name):.2f}"

    def against_unpaired(_: str, results: Array) -> str:
        return f"{np.median(results[:, 0]):,.0f} | {np.median(results[:, 1]):,.0f} | {results[:, 2].mean():.1%}"

    def against_unadjusted(_: str, results: Array) -> str:
        adjusted, unadjusted, saved = np.median(results, axis=0)
        return f"{saved:.0%} | {unadjusted:,.0f} | {adjusted:,.0f} | {1 - adjusted / unadjusted:.0%}"

    with ProcessPoolExecutor() as pool:
        header = "No difference | False winners | z-test at every look | z-test at the end"
        _table(pool, header, chosen(NO_EFFECT), _false_winners, seeds, shares)
        header = "Effect | Fixed test, 80% power | Median at the decision | Ratio"
        _table(pool, header, chosen(WITH_EFFECT), _with_effect, seeds[::5], against_fixed)
        header = "Shadow | Median ids, paired | Unpaired | False winners, paired"
        _table(pool, header, chosen(["accuracy", "log_loss", "auc"]), _with_pairs, seeds[::5], against_unpaired)
        header = "No difference | False winners | Flagged as unbalanced"
        _table(pool, header, chosen(covariates.NO_EFFECT), covariates.false_winners, seeds, shares)
        header = "Effect | Variance saved | Median, unadjusted | Median, adjusted | Fewer cases"
        _table(pool, header, chosen(covariates.WITH_EFFECT), covariates.sample_sizes, seeds[::5], against_unadjusted)


if __name__ == "__main__":
    main()
