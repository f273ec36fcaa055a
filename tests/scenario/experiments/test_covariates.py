"""Tests `covariates` through the engine, against statsmodels and plain formulas."""

import json
from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit

from benchmarks import covariates as benchmark
from benchmarks.analyses import p_values
from monitor import evaluate
from monitor.cli.plan import plan
from monitor.config.load import validated
from monitor.core.errors import UserError
from monitor.core.times import HOUR
from monitor.export.prometheus.checks import experiment_blocks
from tests import data
from tests.driver import alike, printed
from tests.scenario.experiments.trials import rows

ARMS = np.array(["a", "b", "c"])
EARLIER = {"covariates": {"sale": "earlier"}}


def users(random, size, effect=0.0, arms=2, missing=0.0):
    """Draws each user's arm, a covariate, and a value that is correlated with it at 0.7."""
    arm, x = random.integers(arms, size=size), random.normal(size=size)
    y = 20 + 0.7 * x + np.sqrt(0.51) * random.normal(size=size) + effect * arm
    return arm, np.where(random.random(size) < missing, np.nan, 50 + 10 * x), y


def ols(arm, x, y):
    """Regresses y on the arm, the covariate, and whether the covariate is missing."""
    regressors = [np.ones(len(y)), arm, np.nan_to_num(x), *([np.isnan(x)] if np.isnan(x).any() else [])]
    return sm.OLS(y, np.column_stack(regressors))


def by_formula(arm, x, y, own, weights):
    """Returns the adjusted difference of two weighted means, and its standard error. A y of NaN is no case."""
    z, parts = np.column_stack([~np.isnan(x), np.nan_to_num(x)]), []
    for mine in (arm == 0, arm == 1):
        v, w = own[mine], np.where(np.isnan(y), 0, weights)[mine]
        mean_y, mean_z = np.nansum(w * y[mine]) / w.sum(), v @ z[mine] / v.sum()
        of_y = w * np.nan_to_num(y[mine] - mean_y) / np.sqrt(w.sum() ** 2 - w @ w)
        of_z = v[:, None] * (z[mine] - mean_z) / np.sqrt(v.sum() ** 2 - v @ v)
        n = v.sum() ** 2 / (v @ v)
        parts.append((mean_y, mean_z, of_y, of_z, np.sqrt(n * (n - 1))))
    mean_y, mean_z, of_y, of_z, size = zip(*parts, strict=True)
    scaled_z, scaled_y = (np.concatenate([each[at] * size[at] for at in (0, 1)]) for each in (of_z, of_y))
    slopes = np.linalg.lstsq(scaled_z, scaled_y)[0]
    residuals = np.concatenate(of_y) - np.concatenate(of_z) @ slopes
    return mean_y[1] - mean_y[0] - (mean_z[1] - mean_z[0]) @ slopes, np.sqrt(residuals @ residuals)


def error_of(comparison, freedom=np.inf):
    return abs(comparison["difference"]) / stats.t.isf(comparison["fixed_p"] / 2, freedom)


@pytest.mark.parametrize("missing", [0, 0.3])
def test_each_challenger_gets_the_analysis_of_covariance(start, random, missing):
    arm, x, y = users(random, 3000, 0.05, arms=3, missing=missing)
    trial = start(metrics=["kept", "sale"], **EARLIER)
    trial.hour(rows(version=ARMS[arm], earlier=x, sale=y, kept=y))
    for challenger in (1, 2):
        pair, comparison = np.isin(arm, [0, challenger]), trial.compared("sale", ARMS[challenger])
        fit, plain = ols(arm[pair] > 0, x[pair], y[pair]).fit(cov_type="HC1"), trial.compared("kept", ARMS[challenger])
        assert comparison["difference"] == pytest.approx(fit.params[1])
        assert comparison["value"] - comparison["control"] == pytest.approx(fit.params[1])
        assert error_of(comparison, fit.df_resid) == pytest.approx(fit.bse[1], rel=0.005)
        assert comparison["variance_saved"] == pytest.approx(fit.rsquared, abs=0.01)
        assert comparison["covariate"]["unadjusted_difference"] == pytest.approx(plain["difference"])
        assert comparison["covariate"]["missing"] == np.isnan(x[arm == challenger]).sum()
        assert comparison["covariate"]["control_mean"] == pytest.approx(np.nanmean(x[arm == 0]))
        assert (plain["covariate"], plain["variance_saved"]) == (None, None)
    assert trial.warnings == {}


@pytest.mark.parametrize("seed", range(8))
def test_weights_caps_corrections_and_restarts_give_the_formula_on_the_final_rows(start, seed):
    random, size = np.random.default_rng(seed), 1500
    is_imputed, has_weights, cap = seed % 2, seed // 2 % 2, 21 if seed >= 4 else 1e35
    arm, x, y = users(random, size, 0.05, missing=0.2)
    own = random.choice([0.5, 1, 4], size) if has_weights else np.ones(size)
    model = {"values": {"sale": {"absent": "zero" if is_imputed else "unknown"}}, "weight": "w"}
    trial = start(model, cap={"sale": cap}, **EARLIER)
    served = rows(version=ARMS[arm], earlier=x, w=own, ts=trial.now)
    ids, fate = np.array([row["id"] for row in served]), random.choice(4, size, p=[0.6, 0.3, 0.05, 0.05])
    wrong, withdrawn = np.isin(fate, [1, 2]), fate == 2
    weights = np.where((fate == 1) & has_weights, random.uniform(0.5, 3, size), own)
    early = rows(id=ids[wrong], sale=random.choice([0, 7, 1e30], wrong.sum()), w=9, ts=trial.now + 1)
    trial.hour(served[:700], early)
    trial.hour(served[700:])
    trial.restart()
    final = rows(id=ids[fate < 2], sale=y[fate < 2], w=weights[fate < 2], ts=trial.now)
    trial.hour([], final + rows(id=ids[withdrawn], retract=True, ts=trial.now))
    trial.hour(length=10 * 24 * HOUR if is_imputed else HOUR)

    y = np.where(fate < 2, np.minimum(y, cap), 0 if is_imputed else np.nan)
    difference, error = by_formula(arm, x, y, own, weights)
    assert trial.compared()["difference"] == pytest.approx(difference)
    assert error_of(trial.compared(), 1000) == pytest.approx(error, rel=0.003)


@pytest.mark.parametrize("has_unit", [1, 0.5])
def test_units_get_the_clustered_error_of_the_regression(start, random, has_unit):
    arm, x, level = users(random, 1200, 0.05, missing=0.1)
    user = random.integers(1200, size=6000)
    alone = random.random(len(user)) > has_unit
    own_arm, own_x, own_level = users(random, len(user), 0.05)
    arm, x, y = (np.where(alone, a, b[user]) for a, b in ((own_arm, arm), (own_x, x), (own_level, level)))
    y = y + random.normal(0, 0.3, len(y))
    trial = start(**EARLIER)
    trial.hour(rows(version=ARMS[arm], unit=np.where(alone, np.nan, user), earlier=x, sale=y))
    groups = np.where(alone, 1200 + np.arange(len(user)), user)
    fit, comparison = ols(arm, x, y).fit(cov_type="cluster", cov_kwds={"groups": groups}), trial.compared()
    assert comparison["difference"] == pytest.approx(fit.params[1])
    assert error_of(comparison, 127) == pytest.approx(fit.bse[1], rel=0.15)
    assert comparison["variance_saved"] > 0.25


def test_an_arm_that_chooses_other_cases_keeps_its_effect(start, random):
    """The challenger flags only the riskier cases. Their higher covariate is part of the effect, and no noise."""
    arm, x = random.integers(2, size=6000), random.normal(size=6000)
    label, flagged = 1 * (random.random(6000) < expit(3 * x)), x > np.where(arm, 0.5, -1)
    names = ["precision", "recall", "f1"]
    trial = start({"task": "binary"}, metrics=names, covariates=dict.fromkeys(names, "earlier"))
    trial.hour(rows(version=ARMS[arm], earlier=x, label=label, score=0.1 + 0.8 * flagged))
    ones, comparison = np.ones(6000), trial.compared()
    for name, y in {"precision": np.where(flagged, label, np.nan), "recall": np.where(label, flagged, np.nan)}.items():
        assert trial.compared(name)["difference"] == pytest.approx(by_formula(arm, x, y, ones, ones)[0])
    assert (comparison["verdict"], comparison["difference"]) == ("better", pytest.approx(0.34, abs=0.04))
    assert trial.warnings == {}


@pytest.mark.parametrize("name", ["auc", "mcc", "f1"])
def test_a_linearized_metric_varies_as_much_as_its_test_says(random, name):
    """The covariate says how hard a case is. The errors are scaled by their own variance, so their SD should be 1."""
    z, saved, size = [], [], 1500
    for _ in range(150):
        arm, label, ease = random.integers(2, size=size), random.random(size) < 0.5, random.normal(1, 1, size)
        score = expit(ease * (2 * label - 1) + random.normal(0, 0.3, size))
        cases = benchmark.Cases(1 * (score >= 0.5), score[:, None], 1.0 * label)
        found = benchmark.looks(benchmark.Trial(1, (name,), 0 * arm, arm, cases, covariate=ease))
        z.append(found.z[0])
        saved.append(found.variance_saved[0])
    assert np.sqrt(np.mean(np.square(z))) == pytest.approx(1, abs=0.15)
    assert np.median(saved) > 0.25


def test_units_without_any_case_still_count_in_the_covariates_mean(start, random):
    arm, x, y = users(random, 3000)
    y, ones = np.where(random.random(3000) < 0.2, y, np.nan), np.ones(3000)
    trial = start(**EARLIER)
    trial.hour(rows(version=ARMS[arm], unit=np.arange(3000), earlier=x, sale=y))
    assert trial.compared()["difference"] == pytest.approx(by_formula(arm, x, y, ones, ones)[0])
    assert error_of(trial.compared(), 127) == pytest.approx(by_formula(arm, x, y, ones, ones)[1], rel=0.15)


def test_a_custom_metric_is_adjusted_under_its_own_weight(start, random):
    (arm, x, y), amount = users(random, 1500, 0.05), random.lognormal(0, 0.7, 1500)
    metric = {"mean": "label", "where": "amount > 0.5", "weight": "amount", "better": "higher"}
    model = {"task": "regression", "features": {"amount": "numeric"}, "metrics": {"paid": metric}}
    trial = start(model, metrics=["paid"], covariates={"paid": "earlier"})
    trial.hour(rows(version=ARMS[arm], earlier=x, amount=amount, prediction=0, label=y))
    difference, error = by_formula(arm, x, np.where(amount > 0.5, y, np.nan), np.ones(1500), amount)
    assert trial.compared()["difference"] == pytest.approx(difference)
    assert error_of(trial.compared(), 800) == pytest.approx(error, rel=0.003)


def test_rmse_is_adjusted_as_the_mean_of_the_squares(start, random):
    arm, x, squared = users(random, 1000, 0.1)
    trial = start({"task": "regression"}, metrics=["rmse"], covariates={"rmse": "earlier"})
    trial.hour(rows(version=ARMS[arm], earlier=x, label=0, prediction=np.sqrt(squared)))
    comparison = trial.compared()
    assert comparison["value"] ** 2 - comparison["control"] ** 2 == pytest.approx(ols(arm, x, squared).fit().params[1])


def test_a_share_is_never_adjusted_past_one(start, random):
    arm, x = np.arange(1000) % 2, random.normal(size=1000)
    trial = start(**EARLIER)
    trial.hour(rows(version=ARMS[arm], earlier=x - 0.2 * arm, sale=1 * ((x > -1) | (arm == 1))))
    assert trial.compared()["value"] == 1
    assert trial.compared()["difference"] > trial.compared()["covariate"]["unadjusted_difference"]


def test_a_ramp_during_a_trend_is_no_effect_and_no_imbalance(start, random):
    trial = start(**EARLIER)
    for hour, share in enumerate([0.05, 0.05, 0.5, 0.5]):
        _, x, y = users(random, 1500)
        trial.hour(rows(version=ARMS[1 * (random.random(1500) < share)], earlier=x + 20 * hour, sale=y + hour))
    comparison = trial.compared()
    assert (trial.result["strata"], trial.warnings) == (2, {})
    assert comparison["low"] < 0 < comparison["high"] < 0.15


@pytest.mark.parametrize("earlier", [0, 0.1, 1e30, np.nan, "soon", {"a": 1}])
def test_a_covariate_that_says_nothing_changes_nothing(start, random, earlier):
    arm, _, y = users(random, 600)
    trial = start(metrics=["sale", "kept"], **EARLIER)
    trial.hour(rows(version=ARMS[arm], earlier=earlier, sale=y, kept=y))
    adjusted, plain = trial.compared("sale"), trial.compared("kept")
    assert adjusted | {"covariate": None, "variance_saved": None} == alike(plain)
    assert adjusted["variance_saved"] == pytest.approx(0)
    assert [*trial.warnings] == ["covariate_unused"]
    unreadable = [note for note in trial.report()["notes"] if "600" in note and "covariate that is no number" in note]
    assert len(unreadable) == isinstance(earlier, str | dict)


def test_a_huge_placeholder_counts_as_missing(start, random):
    arm, x, y = users(random, 1000, missing=0.005)
    trial = start(**EARLIER)
    trial.hour(rows(version=ARMS[arm], earlier=np.nan_to_num(x, nan=999_999_999), sale=y))
    comparison = trial.compared()
    assert comparison["difference"] == pytest.approx(ols(arm, x, y).fit().params[1])
    assert comparison["covariate"]["missing"] + comparison["covariate"]["control_missing"] == np.isnan(x).sum() > 0


def test_a_covariate_that_equals_the_metric_leaves_an_interval(start, random):
    arm, y = random.integers(2, size=2000), 1 * (random.random(2000) < 0.5)
    trial = start(**EARLIER)
    trial.hour(rows(version=ARMS[arm], earlier=y, sale=y))
    comparison = trial.compared()
    assert (comparison["verdict"], comparison["fixed_p"]) == ("undecided", pytest.approx(1))
    assert comparison["high"] > 3 / 1000


@pytest.mark.parametrize("fault", ["moved", "not logged", "the arm itself"])
def test_a_covariate_that_the_treatment_affects_is_dropped(start, random, fault):
    arm, x, y = users(random, 2000)
    x = {"moved": x - 5 * arm, "not logged": np.where(arm, np.nan, x), "the arm itself": arm}[fault]
    trial = start(**EARLIER)
    trial.hour(rows(version=ARMS[arm], earlier=x, sale=y))
    trial.restart()
    comparison = trial.compared()
    assert (trial.result["verdict"], trial.notified, [*trial.warnings]) == ("running", [], ["covariate_imbalance"])
    assert comparison["difference"] == pytest.approx(y[arm == 1].mean() - y[arm == 0].mean())
    assert (comparison["variance_saved"], comparison["covariate"]["applied"]) == (0, False)


def mirrored(random, size, shift):
    """Gives both arms the same values, and a covariate that predicts them well but is lower by `shift` in b."""
    arm, x = np.arange(2 * size) % 2, random.normal(size=size).repeat(2)
    return rows(version=ARMS[arm], earlier=x - shift * arm, sale=x + random.normal(0, 0.2, size).repeat(2))


def test_a_verdict_from_a_slightly_moved_covariate_is_withdrawn_once_that_shows(start, random):
    trial = start(**EARLIER)
    assert trial.hour(mirrored(random, 300, 0.075))["winner"] == "b"
    assert trial.hour(mirrored(random, 5000, 0.1))["verdict"] == "running"
    assert (trial.compared()["p"], [*trial.warnings]) == (1, ["covariate_imbalance"])


@pytest.mark.parametrize("min_effect", [None, 0.3])
def test_a_doubtful_adjustment_decides_nothing_alone(start, random, min_effect):
    trial = start(min_effect=min_effect, **EARLIER)
    result = trial.hour(mirrored(random, 300, 0.22))
    assert 0 < trial.compared()["low"] < trial.compared()["high"] < 0.3
    assert (result["winner"], trial.warnings) == (None, {})
    if min_effect is None:
        assert "the test without the covariate must agree" in result["summary"]


@pytest.mark.parametrize(("effect", "winner"), [(0, None), (-0.2, "a")])
def test_a_small_gap_in_the_covariate_holds_back_only_the_verdict_that_it_favours(start, random, effect, winner):
    """The gap is 1.6 standard errors, and the adjustment adds 0.1 to b."""
    served = mirrored(random, 500, 0.1)
    served = [row | {"sale": row["sale"] + effect * (row["version"] == "b")} for row in served]
    trial = start(**EARLIER)
    assert trial.hour(served)["winner"] == winner
    assert trial.compared()["low"] * trial.compared()["high"] > 0


def test_an_experiment_without_covariates_is_stored_as_before_and_an_edit_starts_it_again(start, random):
    arm, x, y = users(random, 600)
    trial = start()
    served = rows(version=ARMS[arm], earlier=x, ts=trial.now)
    before = trial.hour(served)
    pipeline = trial.engine.models["m"]
    assert pipeline.experiments.experiments["e"].state.definition == '{"model":"m","control":"a","metrics":["sale"]}'
    assert pipeline.codebook.documents["shape"].covariate_fields == []

    trial.restart(trial.settings(**EARLIER))
    late = rows(id=[row["id"] for row in served], sale=y)
    trial.hour(rows(version=ARMS[arm[:400]], earlier=x[:400], sale=y[:400]), late)
    assert trial.compared()["difference"] == pytest.approx(ols(arm[:400], x[:400], y[:400]).fit().params[1])
    trial.restart(trial.settings())
    assert trial.hour()["traffic"]["a"]["predictions"] == before["traffic"]["a"]["predictions"] + (arm[:400] == 0).sum()


def test_only_an_adjusted_metric_has_one_more_series_and_the_terminal_gives_the_saving(start, random):
    arm, x, y = users(random, 1000, missing=0.1)
    trial = start(metrics=["sale", "kept"], **EARLIER)
    result = trial.hour(rows(version=ARMS[arm], earlier=x, sale=y, kept=y))
    series = [each for block in experiment_blocks("e", result) for each in block.series if each.value is not None]
    saved = trial.compared()["variance_saved"]
    assert [(each.labels["metric"], each.value) for each in series if "saved" in each.family.name] == [("sale", saved)]
    assert f"adjusted for earlier. Variance saved: {saved:.0%}." in " ".join(printed(trial.report()).split())


def test_real_earnings_through_a_remapped_field(random):
    people = data.table("lalonde.csv.gz").slice(2000, 4000).select(["re75", "re78"])
    arm = random.integers(2, size=len(people))
    experiment = {"control": "a", "metrics": ["re78"], "covariates": {"re78": "earlier"}}
    table = people.append_column("version", [ARMS[arm]])
    report = evaluate(table, values=["re78"], fields={"earlier": "re75"}, experiments={"e": experiment})
    comparison = report["experiments"]["e"]["arms"]["b"]["re78"]
    fit = ols(arm, *(people[name].to_numpy() for name in ("re75", "re78"))).fit()
    assert comparison["difference"] == pytest.approx(fit.params[1])
    assert comparison["variance_saved"] == pytest.approx(fit.rsquared, abs=0.01)
    assert f"{comparison['variance_saved']:.1%} of the variance saved" in report.html


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"covariates": {"kept": "earlier"}}, "covariates.kept: not among `metrics`"),
        ({"covariates": {"sale": "sale"}}, "covariates.sale: 'sale' is an outcome"),
        ({"covariates": ["earlier"]}, "covariates: should be a mapping"),
        ({"covariates": {"sale": None}}, "covariates.sale: should be a valid string"),
        ({"paired": True, **EARLIER}, "covariates: a paired experiment gains nothing"),
        ({"metrics": ["mcc"], "covariates": {"mcc": "earlier"}}, "covariates.mcc: with over 64 classes"),
    ],
)
def test_a_wrong_setting_is_explained(changes, message):
    model = {"task": "multiclass", "classes": [*range(65)], "values": ["sale", "kept"]}
    experiment = {"model": "m", "control": "a", "metrics": ["sale"]} | changes
    with pytest.raises(UserError, match=f"1 error:\n  experiments.e.{message}"):
        validated({"models": {"m": model}, "experiments": {"e": experiment}}, "monitor.yml")


def test_the_benchmark_computes_what_the_engine_does_and_skips_no_verdict(start, random):
    simulated = benchmark.repeating_units(random, effect=1, size=3000, users=1500)
    simulated = replace(simulated, analyses=100, step=simulated.step // 10)
    every, skipping = benchmark.looks(simulated, every=True), benchmark.looks(simulated)
    assert benchmark.first(every.p <= 0.05) == benchmark.first(skipping.p <= 0.05) < 100
    assert np.isnan(skipping.p).any()

    simulated = replace(simulated, analyses=1, step=0 * simulated.step, unit=None)
    trial = start(**EARLIER)
    trial.hour(rows(version=ARMS[simulated.arm], earlier=simulated.covariate, sale=simulated.cases.values[0]))
    assert trial.compared()["p"] == pytest.approx(p_values(simulated)[0][0, 0], rel=1e-6, abs=0)


def test_the_plan_takes_the_correlation(capsys):
    plan(effect="0.1", sd=1, correlation=0.7, as_json=True)
    adjusted = json.loads(capsys.readouterr().out)["cases"]
    assert adjusted["fixed"] == pytest.approx(
        0.51 * 4 * (stats.norm.isf(0.025) + stats.norm.ppf(0.8)) ** 2 / 0.01, abs=1
    )
