"""Tests that a check changes nothing, so that only the runner writes to the baseline."""

from copy import deepcopy

import pytest

from monitor.baseline.period import Exclusion
from monitor.checks.coverage import CoverageCheck
from monitor.checks.drift import InputDriftCheck, LabelDriftCheck
from monitor.checks.drops import DropCheck
from monitor.core.times import HOUR, MINUTE
from tests.driver import START
from tests.scenario.checks.serving import Served, lose_x


def shift_labels(columns):
    columns["x"] += 1


@pytest.mark.parametrize(
    ("check", "incident"),
    [
        (DropCheck, {"change": lose_x}),
        (InputDriftCheck, {"change": lose_x}),
        (LabelDriftCheck, {"change": shift_labels}),
        (CoverageCheck, {"labelled": lambda outcome: outcome["id"] % 3 == 0}),
    ],
)
def test_a_check_returns_its_exclusions_and_gives_the_same_result_twice(tmp_path, monkeypatch, check, incident):
    evaluate, periods = check.evaluate, []

    def evaluate_twice(self, view, model, context):
        period = deepcopy(model.baseline.period)
        first, second = evaluate(self, view, model, context), evaluate(self, view, model, context)
        assert model.baseline.period == period
        assert (first.findings, first.exclusions) == (second.findings, second.exclusions)
        if first.exclusions:
            periods.append(model.baseline.period)
        return first

    monkeypatch.setattr(check, "evaluate", evaluate_twice)
    with Served(tmp_path) as model:
        model.serve(50 * MINUTE)
        model.serve(20 * MINUTE, **incident)
    assert periods[-1].excluded


def test_excluding_narrows_a_copy_of_the_baseline_as_exclude_would(tmp_path):
    with Served.learned(tmp_path) as model:
        baseline = model.engine.models["m"].aggregator.baselines.outcomes
        baseline.exclude(Exclusion(START, START + 30 * MINUTE))
        before = baseline.whole()[1].count.sum()
        longer = Exclusion(START + 30 * MINUTE, START + HOUR)
        narrowed = baseline.excluding([longer]).whole()[1].count.sum()
        assert narrowed == pytest.approx(before * 2 / 3)
        assert baseline.whole()[1].count.sum() == before
        baseline.exclude(longer)
        assert baseline.whole()[1].count.sum() == narrowed
