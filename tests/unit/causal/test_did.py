"""Difference in differences, against statsmodels and scipy, and against known truths."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.signal import lfilter
from scipy.stats import ttest_ind

from monitor.causal.did import difference_in_differences
from monitor.causal.effect import Column
from monitor.core.times import DAY, HOUR


def panel(random, units=40, periods=8, effect=2.0, trend=0.0):
    """Unbalanced. Each unit has a level and a slope of its own."""
    unit, period = (each.ravel() for each in np.mgrid[:units, :periods])
    treated, post = unit < units * 0.4, period >= periods // 2
    own = random.normal(size=(2, units))[:, unit]
    y = 5 * own[0] + (1 + own[1] / 3 + trend * treated) * period + effect * treated * post
    y += random.normal(size=len(y))
    kept = random.random(len(y)) < 0.95
    return {"y": y[kept], "treated": treated[kept], "post": post[kept], "unit": unit[kept], "time": period[kept]}


def series(random, carried=0.8, days=20):
    """Two hourly series, with no effect."""
    hour, treated = np.tile(np.arange(24 * days), 2), np.repeat([False, True], 24 * days)
    y = lfilter([1], [1, -carried], random.normal(size=(2, 24 * days))).ravel() + 3 * treated + np.sin(hour)
    return {"y": y, "treated": treated, "post": hour >= 12 * days, "time": hour * HOUR}


def estimated(columns, *without):
    names = "y", "treated", "post", "unit", "time"
    return difference_in_differences(*(Column(n, columns[n]) if n in columns.keys() - without else None for n in names))


def regression(columns, **options):
    treated, post = columns["treated"], columns["post"]
    return sm.OLS(columns["y"], np.column_stack([np.ones(len(post)), treated, post, treated & post])).fit(**options)


def test_clustered_errors_and_the_placebo_agree_with_statsmodels():
    columns = panel(np.random.default_rng(0))
    early = {name: column[~columns["post"]] for name, column in columns.items()}
    found = estimated(columns)
    for ours, rows in [(found.estimate, columns), (found.placebo, early | {"post": early["time"] >= 2})]:
        fit = regression(rows, cov_type="cluster", cov_kwds={"groups": rows["unit"]}, use_t=True)
        theirs = fit.params[3], fit.bse[3], *fit.conf_int()[3], fit.pvalues[3], fit.nobs
        assert (ours.effect, ours.se, ours.low, ours.high, ours.p, ours.n) == pytest.approx(theirs)


def test_errors_by_row_agree_with_statsmodels_and_are_warned_of():
    columns = panel(np.random.default_rng(0))
    found = estimated(columns, "unit", "time")
    assert (found.errors, found.placebo) == ("rows", None)
    assert found.estimate.se == pytest.approx(regression(columns, cov_type="HC1").bse[3])
    assert "If units repeat, give --unit" in found.warnings[0]


def test_a_series_takes_welchs_test_on_the_daily_gaps():
    columns = series(np.random.default_rng(0))
    control, treated = columns["y"].reshape(2, -1, DAY // HOUR).mean(axis=2)
    theirs = ttest_ind((treated - control)[10:], (treated - control)[:10], equal_var=False)
    ours = estimated(columns | {"unit": columns["treated"]}).estimate
    assert (ours.p, ours.low, ours.high) == pytest.approx((theirs.pvalue, *theirs.confidence_interval()))


@pytest.mark.parametrize(("draw", "truth"), [(panel, 2), (series, 0)])
def test_the_interval_holds_the_truth(draw, truth):
    random = np.random.default_rng(0)
    found = [estimated(draw(random)).estimate for _ in range(500)]
    assert 0.91 <= np.mean([each.low <= truth <= each.high for each in found]) <= 0.98


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (panel, None),
        (lambda random: panel(random, trend=2), "moving apart before the change"),
        (lambda random: panel(random, units=15), "only 6 units"),
        (lambda random: (rows := panel(random)) | {"unit": rows["unit"] % 30}, "in both the treated and the control"),
        (
            lambda random: (rows := panel(random)) | {"unit": rows["unit"] + 99 * rows["post"]},
            "only before or only after",
        ),
        (lambda random: series(random, carried=0.999, days=60), "carries over from one period to the next"),
    ],
)
def test_a_broken_assumption_is_warned_of(draw, words):
    warnings = estimated(draw(np.random.default_rng(0))).warnings
    assert any(words in warning for warning in warnings) if words else warnings == []


def test_one_row_in_each_group_gives_no_interval():
    columns = {"y": np.array([1.0, 2, 3, 7]), "treated": np.arange(4) > 1, "post": np.arange(4) % 2 == 1}
    found = estimated(columns).estimate
    assert (found.effect, found.se, found.p) == (3, None, None)
