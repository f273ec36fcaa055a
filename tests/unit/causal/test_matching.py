"""Matching, against statsmodels and scikit-learn, and against known truths."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit
from sklearn.neighbors import NearestNeighbors

from monitor.causal.effect import Column
from monitor.causal.matching import match
from monitor.core.errors import UserError


def confounded(random, size=1500, pull=0.7):
    """Draw people who are more likely to be treated if they would do well anyway. The effect is 1."""
    age, plan = random.normal(40, 10, size), random.choice(["free", "paid"], size)
    strength = (age - 40) / 10 + (plan == "paid")
    treated = random.random(size) < expit(-1.5 + pull * strength)
    return {"y": 2 * strength + treated + random.normal(size=size), "treated": treated, "age": age, "plan": plan}


def matched(columns):
    y, treated, *covariates = (Column(*each) for each in columns.items())
    return match(y, treated, covariates)


def test_it_agrees_with_a_logit_and_nearest_neighbours():
    columns = confounded(np.random.default_rng(0))
    y, treated = columns["y"], columns["treated"]
    design = sm.add_constant(np.column_stack([columns["age"], columns["plan"] == "paid"]))
    odds = design @ sm.Logit(treated, design).fit(disp=False).params
    kept = treated & (odds <= odds[~treated].max()) & (odds >= odds[~treated].min())
    nearest = NearestNeighbors(n_neighbors=1).fit(odds[~treated, None]).kneighbors(odds[kept, None])[1][:, 0]
    found, age = matched(columns), columns["age"]
    assert found.estimate.effect == pytest.approx(y[kept].mean() - y[~treated][nearest].mean())
    assert (found.treated, found.off_support) == (kept.sum(), treated.sum() - kept.sum())
    assert found.controls_used == len(set(nearest))
    gap = age[kept].mean() - age[~treated][nearest].mean()
    assert found.balance["age"].after == pytest.approx(gap / age[treated].std(ddof=1))


def test_the_interval_holds_the_truth_where_the_plain_difference_is_far_off():
    random = np.random.default_rng(0)
    found = [matched(confounded(random, 600)) for _ in range(200)]
    assert np.mean([each.estimate.effect for each in found]) == pytest.approx(1, abs=0.05)
    assert np.mean([each.estimate.low <= 1 <= each.estimate.high for each in found]) >= 0.95
    assert np.mean([each.naive for each in found]) > 2


def test_neither_order_nor_needless_covariates_matter():
    columns = confounded(np.random.default_rng(0))
    columns["age"] = columns["age"].round()
    turned = {name: column[::-1] for name, column in columns.items()}
    found = matched(turned | {"months": 12 * turned["age"], "constant": np.full(1500, 0.1)})
    assert found.estimate.effect == pytest.approx(matched(columns).estimate.effect)
    assert found.balance["constant"].after is None


def test_little_overlap_is_warned_of():
    columns = confounded(np.random.default_rng(0), pull=6)
    warnings = " ".join(matched(columns).warnings)
    assert "rows have no similar control" in warnings
    assert "A few controls are matched to most" in warnings


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (lambda rows: {"dose": rows["treated"] * rows["age"]}, "dose separates the treated from the controls"),
        (lambda rows: {"site": np.where(rows["treated"], "a", "b")}, "site separates"),
        (lambda rows: {"later": rows["age"] + rows["treated"]}, "Together, age, plan, later separate"),
        (lambda rows: {"treated": rows["treated"] | True}, "Fewer than two usable rows have treated = 0"),
        (lambda rows: {"name": rows["age"].astype(str)}, "name is text with 1,500 values"),
    ],
)
def test_what_cannot_be_matched_is_named(more, words):
    columns = confounded(np.random.default_rng(0))
    with pytest.raises(UserError, match=words):
        matched(columns | more(columns))
