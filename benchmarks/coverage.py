"""Measures how often each 95% confidence interval contains the true value, over many samples from one population."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy.special import ndtri

from monitor.aggregates.cells import merge
from monitor.aggregates.deltas import DeltaBuilder, combine
from monitor.core.arrays import Array, Floats
from monitor.stats import confusion
from monitor.stats.intervals import Estimate
from monitor.tasks.base import NO_GRADES, Grades, Task
from monitor.tasks.binary import Binary
from monitor.tasks.custom import Evaluated, add_custom
from monitor.tasks.definitions import CustomMetric, Definition, RowValues
from monitor.tasks.multiclass import Multiclass
from monitor.tasks.quantiles import LEVELS, as_output
from monitor.tasks.ranking import Ranking
from monitor.tasks.regression import Regression
from monitor.tasks.values import add_values, value_metric

RUNS = 1000
CLASSES = 5
CUTOFFS = (3,)
ROW_BATCH_SIZE = 100_000
MIN_POPULATION = 1_000_000
BINARY, REGRESSION, RANKING, NO_TASK = Binary(("0", "1")), Regression(), Ranking(cutoffs=CUTOFFS), Task()
POINTS = Binary(("0", "1"), false_positive_rates=(0.01, 0.1), top_shares=(0.02, 0.1))
FORECAST = Regression(levels=(25, 100, 500, 900, 975))
MULTICLASS = Multiclass(tuple("abcde"), CUTOFFS)


def add_labelled(builder: DeltaBuilder, task: Task, label: Array, output: Array, grades: Grades = NO_GRADES) -> None:
    """Counts labelled predictions as the join would. A classifier serves its most probable class, and yes at 0.5."""
    output = output.reshape(len(label), -1)
    served = (output[:, 0] >= 0.5).astype(np.int64) if task.has_positive_class else output.argmax(axis=1)
    task.add_predictions(builder, served, output)
    task.add_labels(builder, task.cases(served, output, label.astype(np.float64), grades, task.cutoffs))


def _binary(rate: float) -> Callable[[DeltaBuilder, Generator, int], None]:
    def draw(builder: DeltaBuilder, random: Generator, size: int) -> None:
        label = (random.random(size) < rate).astype(np.int64)
        score = 1 / (1 + np.exp(-random.normal(1.8 * label - 1.2, 1.2)))
        add_labelled(builder, BINARY, label, score)

    return draw


def _multiclass(builder: DeltaBuilder, random: Generator, size: int) -> None:
    label = random.choice(CLASSES, size, p=[0.35, 0.25, 0.2, 0.12, 0.08])
    odds = np.exp(random.normal(size=(size, CLASSES)) + 1.5 * np.eye(CLASSES)[label])
    add_labelled(builder, MULTICLASS, label, odds / odds.sum(axis=1, keepdims=True))


def _regression(noise: Callable[[Generator, int], Floats]) -> Callable[[DeltaBuilder, Generator, int], None]:
    def draw(builder: DeltaBuilder, random: Generator, size: int) -> None:
        label = 10 + random.gamma(4, 8, size)
        add_labelled(builder, REGRESSION, label, label + 1 + 5 * noise(random, size))

    return draw


def _prices(builder: DeltaBuilder, random: Generator, size: int) -> None:
    label = random.lognormal(3, 1, size)
    add_labelled(builder, REGRESSION, label, label * random.lognormal(0, 0.3, size))


def _skewed_labels(builder: DeltaBuilder, random: Generator, size: int) -> None:
    label = random.lognormal(3, 1, size)
    add_labelled(builder, REGRESSION, label, label + random.normal(0, 10, size))


def _forecast(sigma: float, copies: int = 1) -> Callable[[DeltaBuilder, Generator, int], None]:
    """Draws log-normal labels and noisy forecasts of their quantiles. `copies` forecasts share each label and unit."""

    def draw(builder: DeltaBuilder, random: Generator, size: int) -> None:
        actual = np.arange(size) // copies
        usual, luck = random.normal(3, 0.5, size)[actual], random.normal(0, sigma, size)[actual]
        median = usual + random.normal(0, 0.3 * sigma, size)
        quantiles = np.exp(median[:, None] + sigma * ndtri(np.array(FORECAST.levels) / LEVELS))
        if copies > 1:
            builder = replace(builder, units=random.integers(1, 2**63, size, np.uint64)[actual])
        add_labelled(builder, FORECAST, np.exp(usual + luck), as_output(np.exp(median), FORECAST.levels, quantiles))

    return draw


def _ranking(builder: DeltaBuilder, random: Generator, size: int) -> None:
    """Draws lists from eight items. The first three items are served, and are the likeliest to be relevant."""
    items = np.arange(1, 9, dtype=np.uint64)
    owner, place = np.nonzero(random.random((size, len(items))) < 0.4 / np.sqrt(items))
    grades = random.integers(1, 4, len(owner)).astype(float)
    add_labelled(builder, RANKING, np.zeros(size), np.tile(items[:3], (size, 1)), Grades(owner, items[place], grades))


def _value(amounts: Callable[[Generator, int], Floats]) -> Callable[[DeltaBuilder, Generator, int], None]:
    return lambda builder, random, size: add_values(builder, 0, amounts(random, size))


@dataclass(frozen=True)
class Population:
    """A source of random cases. `draw` adds the given number of cases to the builder."""

    task: Task
    draw: Callable[[DeltaBuilder, Generator, int], None]


ORDINARY = {
    "binary, 30% positives": Population(BINARY, _binary(0.3)),
    "5 uneven classes": Population(MULTICLASS, _multiclass),
    "regression, normal errors": Population(REGRESSION, _regression(lambda random, n: random.normal(size=n))),
    "ranking": Population(RANKING, _ranking),
    "a rating": Population(NO_TASK, _value(lambda random, n: 1.0 + random.binomial(4, 0.75, n))),
}
RARE_CLASS = {"binary, 3% positives": Population(BINARY, _binary(0.03))}
HEAVY_TAILED = {
    "regression, Student's t(3) errors": Population(REGRESSION, _regression(lambda random, n: random.standard_t(3, n))),
    "regression, lognormal errors": Population(REGRESSION, _regression(lambda random, n: random.lognormal(0, 1, n))),
    "lognormal labels, errors in proportion": Population(REGRESSION, _prices),
    "lognormal labels, normal errors": Population(REGRESSION, _skewed_labels),
    "an amount: Pareto(1.5)": Population(NO_TASK, _value(lambda random, n: 1 + random.pareto(1.5, n))),
    "profit: a fee less a Pareto(2) loss": Population(NO_TASK, _value(lambda random, n: 2 - random.pareto(2, n))),
    "revenue: 5% buy, lognormal": Population(
        NO_TASK, _value(lambda random, n: (random.random(n) < 0.05) * random.lognormal(3, 1.5, n))
    ),
}


def weighted(population: Population) -> Population:
    """Gives each row a standard log-normal weight, so that 1,000 rows count as about 370."""

    def draw(builder: DeltaBuilder, random: Generator, size: int) -> None:
        population.draw(replace(builder, weights=random.lognormal(0, 1, size)), random, size)

    return Population(population.task, draw)


def _downsampled(builder: DeltaBuilder, random: Generator, size: int) -> None:
    """Draws a binary model's rows with 2.5% positives, of which only 1 negative in 40 is logged."""
    label = (random.random(size) < 0.5).astype(np.int64)
    score = 1 / (1 + np.exp(-random.normal(2.5 * label - 2.5, 1.2)))
    add_labelled(replace(builder, weights=np.where(label, 1.0, 40.0)), BINARY, label, score)


WEIGHTED = {f"{title}, weighted": weighted(population) for title, population in ORDINARY.items()} | {
    "binary, negatives downsampled": Population(BINARY, _downsampled)
}


def _custom(rows: Callable[[Generator, Floats], Array], sigma: float | None, is_share: bool = True) -> Population:
    """Returns a custom metric whose y is drawn by `rows` from a normal z. Its weight is exp(sigma * z), if any."""
    definition = Definition("y", None, "amount" if sigma else None, (), is_share)

    def draw(builder: DeltaBuilder, random: Generator, size: int) -> None:
        z, never = random.normal(size=size), np.zeros(size, bool)
        values = RowValues(rows(random, z).astype(np.float64), np.exp((sigma or 0) * z), never, never)
        add_custom(builder, 0, definition, Evaluated(values, None), np.zeros(size, np.int64))

    return Population(Task(custom=(CustomMetric("custom", definition, None, 0),)), draw)


def _hits(logit: float, slope: float) -> Callable[[Generator, Floats], Array]:
    return lambda random, z: random.logistic(size=len(z)) < logit + slope * z


CUSTOM = {
    "a share": _custom(_hits(0.5, 0), None),
    **{
        f"{title}, amounts with sigma {sigma}": _custom(_hits(*odds), sigma)
        for title, odds in {"a share": (0.5, 0), "large ones missed": (2, -1.5), "a share of 95%": (3, 0)}.items()
        for sigma in (0.5, 1, 1.5, 2)
    },
    "a normal number": _custom(lambda random, z: random.normal(size=len(z)), None, False),
    "a cost: 5% have one, lognormal": _custom(
        lambda random, z: (random.random(len(z)) < 0.05) * np.exp(1.5 * z), None, False
    ),
    "a number that grows with the amount": _custom(lambda random, z: z + random.normal(size=len(z)), 1.5, False),
    "a lognormal number, lognormal amounts": _custom(lambda random, z: random.lognormal(0, 1, len(z)), 1.5, False),
}
FORECASTS = {
    "quantiles, mild skew": Population(FORECAST, _forecast(0.2)),
    "quantiles, heavy tail": Population(FORECAST, _forecast(1)),
    "quantiles, weighted": weighted(Population(FORECAST, _forecast(0.2))),
    "quantiles, 5 horizons of each actual": Population(FORECAST, _forecast(0.2, copies=5)),
}


def _coarse_scores(builder: DeltaBuilder, random: Generator, size: int) -> None:
    """Draws scores in steps of 0.1, as from a forest of ten trees, so that every threshold falls among ties."""
    label = (random.random(size) < 0.1).astype(np.int64)
    add_labelled(builder, BINARY, label, np.round(1 / (1 + np.exp(-random.normal(2.5 * label - 2, 1.2))), 1))


OPERATING_POINTS = {
    "operating points, 30% positives": Population(POINTS, _binary(0.3)),
    "operating points, 3% positives": Population(POINTS, _binary(0.03)),
    "operating points, tied scores": Population(POINTS, _coarse_scores),
    "operating points, weighted": weighted(Population(POINTS, _binary(0.3))),
    "operating points, downsampled": Population(POINTS, _downsampled),
}


def estimates(population: Population, random: Generator, runs: int, size: int) -> dict[str, Estimate]:
    """Returns each metric's estimates for `runs` samples of `size` cases.

    Each sample counts as a model version, so that the product's own code computes all the samples in one pass.
    """
    parts, versions = [], np.repeat(np.arange(runs), size)
    for chunk in np.array_split(versions, -(-len(versions) // ROW_BATCH_SIZE)):
        builder = DeltaBuilder(np.zeros_like(chunk), chunk, *np.zeros((2, len(chunk), 0), np.int64))
        population.draw(builder, random, len(chunk))
        parts.append(combine(builder.parts).cells())
    sample = population.task.stats_by_group(merge(parts))
    metrics = population.task.metrics or [value_metric("mean", 0, "higher")]
    found = {metric.name: sample.estimate(metric) for metric in metrics}
    if population.task is MULTICLASS:
        for rate in (confusion.precision, confusion.recall, confusion.f1):
            found[f"{rate.__name__} of the rarest class"] = rate(sample.confusion, CLASSES - 1)
        found["auc of the rarest class"] = sample.auc.at(slice(CLASSES - 1, None, CLASSES))
    return found


def coverage(population: Population, size: int, runs: int = RUNS, seed: int = 0) -> dict[str, tuple[float, float]]:
    """Returns two shares for each metric: of intervals that contain the true value, and of runs that gave an interval.

    The true value is the metric on one sample of `runs * size` cases, or of `MIN_POPULATION` if that is more.
    """
    random = np.random.default_rng(seed)
    truths = estimates(population, random, 1, max(MIN_POPULATION, runs * size))
    found = {}
    for name, estimate in estimates(population, random, runs, size).items():
        given, truth = np.count_nonzero(~np.isnan(estimate.low)), truths[name].value[0]
        covered = np.count_nonzero((estimate.low <= truth) & (truth <= estimate.high))
        found[name] = (float(covered / given) if given else np.nan, float(given / runs))
    return found


def _describe(covered: float, given: float) -> str:
    if not given:
        return "no interval"
    return f"{covered:.1%} of {given:.0%} given" if given < 0.995 else f"{covered:.1%}"


def main() -> None:
    populations = ORDINARY | RARE_CLASS | HEAVY_TAILED | WEIGHTED | CUSTOM | OPERATING_POINTS | FORECASTS
    for title, population in populations.items():
        print(f"\n{title:40}{'n = 100':>22}{'n = 1,000':>22}")
        small, large = coverage(population, 100), coverage(population, 1000)
        for name in small:
            print(f"  {name:38}{_describe(*small[name]):>22}{_describe(*large[name]):>22}")


if __name__ == "__main__":
    main()
