"""Checks the sample sizes of `plan` against statsmodels and simulation, and its messages for wrong options."""

import json

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score
from statsmodels.stats.power import NormalIndPower
from statsmodels.stats.proportion import samplesize_proportions_2indep_onetail

from benchmarks.analyses import p_values
from benchmarks.experiments import normal
from monitor.experiments import plan
from tests.running import command


@pytest.mark.parametrize(("rate", "effect", "share"), [(0.19, 0.01, 0.5), (0.02, -0.004, 0.1), (0.9, 0.03, 0.7)])
def test_a_fixed_test_of_proportions(rate, effect, share):
    planned = plan.sample_sizes(
        plan.planned_proportion(rate, effect), effect, [1 - share, share], 0.01, 0.9, as_min_effect=False
    )
    treated = samplesize_proportions_2indep_onetail(effect, rate, 0.9, ratio=(1 - share) / share, alpha=0.01)
    assert planned.fixed == pytest.approx(treated / share, abs=1)


def test_the_variance_of_an_auc_is_that_of_simulated_samples(random):
    label = np.arange(2000) < 200
    aucs = [roc_auc_score(label, random.normal(np.sqrt(2) * norm.ppf(0.8) * label)) for _ in range(600)]
    assert plan.planned_auc(0.8, 0.01, 0.1).control_variance == pytest.approx(2000 * np.var(aucs), rel=0.15)


def test_the_command_on_a_mean_with_three_arms_and_two_metrics():
    call = "plan", "--mean", 50, "--sd", 20, "--effect", "2%", "--split", "50,25,25", "--metrics", 2, "--per-day", 3000
    planned = json.loads(command(*call, "--json").stdout)
    control = NormalIndPower().solve_power(1 / 20, None, 0.05 / 4, 0.8, ratio=0.5)
    assert planned["cases"]["fixed"] == pytest.approx(2 * control, abs=2)
    assert planned["days"]["sequential"] == planned["cases"]["sequential"] / 3000
    assert f"Allow {np.ceil(planned['days']['sequential'] / 7):.0f} weeks" in command(*call).stdout
    repeating = json.loads(command(*call, "--design-effect", 3, "--json").stdout)
    assert repeating["cases"] == {kind: 3 * count for kind, count in planned["cases"].items()}


def test_the_sequential_size_gives_the_power_asked_for(random):
    size = plan.sample_sizes(plan.PlannedMetric(1, 1), 0.1, [0.5, 0.5], 0.05, 0.8, as_min_effect=False).sequential
    decided = [p_values(normal(random, 0.1, round(size / 20), analyses=20))[0][0, -1] <= 0.05 for _ in range(400)]
    assert 0.77 < np.mean(decided) < 0.92


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("--effect 0.1", "one of: --rate"),
        ("--rate 19 --effect 1", "--rate should be between 0 and 1, and is 19"),
        ("--rate 0.95 --effect 10%", "--rate plus --effect"),
        ("--sd 3 --effect 5%", "needs a --mean"),
        ("--auc 0.8 --effect 0.01", "--positives"),
        ("--rate 0.5 --effect 1e-12", "too small"),
    ],
)
def test_a_wrong_call_is_explained(call, message):
    done = command("plan", *call.split())
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
