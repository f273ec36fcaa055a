"""Undoing a reset of the baseline."""

import json

import numpy as np
import pytest

from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, MINUTE
from monitor.engine import commands
from monitor.windows import buckets
from tests.driver import MODEL, START
from tests.scenario.checks.serving import Served, events, flip, lose_x
from tests.scenario.checks.test_baseline import baseline, baseline_accuracy
from tests.scenario.checks.test_early import BAD, Slow


def accept(model):
    commands.reset_baseline(model.engine, MODEL, None, None)


@pytest.mark.parametrize(
    ("fault", "alert", "accepted_for"), [(flip(0.3), "MetricDrop", 0), (lose_x, "FeatureBroken", 2 * HOUR)]
)
def test_an_undone_acceptance_alerts_again_however_long_the_fault_was_normal(tmp_path, fault, alert, accepted_for):
    with Served.learned(tmp_path) as model:
        before = baseline(model)
        model.serve(20 * MINUTE, fault)
        accept(model)
        model.serve(accepted_for, fault)
        model.engine.commit()
        model.restart()
        assert not model.names(firing=True)
        commands.undo_reset(model.engine, MODEL)
        model.engine.commit()
        model.restart()
        model.serve(10 * MINUTE, fault)
        assert baseline(model) == before
        assert {alert, "MetricDrop"} <= model.names(firing=True)
        assert model.notified[-1] == "critical"
        model.serve(2 * HOUR)
        assert not model.names(firing=True)


def test_an_undo_after_the_fault_is_mended_raises_nothing(tmp_path):
    with Served.learned(tmp_path) as model:
        model.serve(20 * MINUTE, flip(0.3))
        accept(model)
        model.serve(HOUR)
        commands.undo_reset(model.engine, MODEL)
        model.serve(HOUR)
        assert {alert["ending"] for alert in model.alerts()} == {"accepted"}


def test_an_early_drop_fires_again(tmp_path):
    with Slow(tmp_path, labels={"wait": "40d"}) as model:
        model.serve(8)
        model.serve(4, recall=BAD)
        accept(model)
        model.serve(3, recall=BAD)
        assert not model.firing()
        commands.undo_reset(model.engine, MODEL)
        model.serve(1, recall=BAD)
        assert model.firing()


def test_the_earlier_baseline_outlives_retention_for_a_week_and_resets_are_undone_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "COMPACT_AT_BLOCKS", 5)
    labels = {"mature_after": "0", "wait": "1h", "grace": "1h"}
    with Served.learned(tmp_path, retention="1d", labels=labels, features={}) as model:
        first = baseline_accuracy(model), baseline(model)
        with pytest.raises(UserError, match="no reset to undo"):
            commands.undo_reset(model.engine, MODEL)
        accept(model)
        model.advance(START + 5 * DAY)
        model.serve(30 * MINUTE)
        second = baseline(model)
        accept(model)
        with pytest.raises(UserError, match=r"number 2 at .* not 1"):
            commands.undo_reset(model.engine, MODEL, 1)
        commands.undo_reset(model.engine, MODEL, 2)
        assert baseline(model) == second
        commands.undo_reset(model.engine, MODEL)
        assert (baseline_accuracy(model), baseline(model)) == first

        accept(model)
        model.advance(model.now + 7 * DAY + HOUR)
        model.restart()
        with pytest.raises(UserError, match="no reset to undo"):
            commands.undo_reset(model.engine, MODEL)
        assert set(model.engine.models[MODEL].view().buckets.pins) == {"inputs", "outcomes"}


def test_a_feature_gets_its_earlier_bins_back(tmp_path):
    def moved(columns):
        columns["noise"] += 10

    with Served.learned(tmp_path) as model:
        model.serve(30 * MINUTE, moved)
        bins = [each["name"] for each in model.version()["drift"]["noise"]["bins"]]
        accept(model)
        model.serve(HOUR, moved)
        commands.undo_reset(model.engine, MODEL)
        model.serve(30 * MINUTE, moved)
        assert [each["name"] for each in model.version()["drift"]["noise"]["bins"]] == bins
        assert {alert["feature"] for alert in model.alerts(firing=True)} == {"noise"}


def test_the_reference_file_is_the_baseline_again(tmp_path):
    (tmp_path / "holdout.jsonl").write_text("\n".join(map(json.dumps, events(np.random.default_rng(1), 3000))))
    with Served(tmp_path / "state", reference=str(tmp_path / "holdout.jsonl")) as model:
        model.serve(20 * MINUTE, flip(0.3))
        accept(model)
        model.serve(20 * MINUTE, flip(0.3))
        commands.undo_reset(model.engine, MODEL)
        model.serve(10 * MINUTE, flip(0.3))
        assert (baseline(model)["source"], "MetricDrop" in model.names(firing=True)) == ("reference", True)
