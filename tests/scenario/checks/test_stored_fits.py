"""A start with stored fits measures little, and gives what a start without them gives, and what no stop at all does."""

import json
import sqlite3
from contextlib import ExitStack, closing
from itertools import count

import numpy as np
import pytest

from monitor.baseline import fits
from monitor.baseline.bin_history import BinHistory
from monitor.baseline.days import MeasuredDays
from monitor.baseline.model import BaselineModel
from monitor.core.times import DAY, HOUR, MINUTE
from monitor.engine import commands
from monitor.engine.forget.request import ForgetRequest
from monitor.join.scope import Scope
from monitor.store.sqlite import FILE_NAME
from tests.driver import START, Driver, alike
from tests.scenario.checks.serving import STEP, Served, apart, events, flip, lose_x

HISTORY, SIZE = 3 * HOUR + 10 * MINUTE, 80
_copies = count()


def learned(folder, **settings):
    """Returns a model with a recent past, whose fits are all stored."""
    model = Served.learned(folder / "running", length=HISTORY, serving={"size": SIZE}, rows="off", **settings)
    model.advance(model.now + STEP)
    model.report()
    model.engine.commit()
    return model


def restarted(running, statement="SELECT 1", settings=None):
    """Starts another engine on a copy of the committed state, after an SQL statement has changed the copy."""
    (folder := running.folder.with_name(f"copy {next(_copies)}")).mkdir()
    with closing(sqlite3.connect(running.folder / FILE_NAME)) as connection:
        connection.execute("VACUUM INTO ?", (str(folder / FILE_NAME),))
    with closing(sqlite3.connect(folder / FILE_NAME)) as connection, connection:
        connection.execute(statement)
    copy = Driver(folder, settings or running._settings, {"all": {}})
    copy.now = running.now
    return copy


def judged(model):
    """Returns the parts of the report that rest on fits. Comparing its curves too would take most of a test's time."""
    report = model.report()
    versions = report["models"]["m"]["versions"].values()
    keys = "watched", "held", "estimated", "drift", "prediction_drift", "label_drift"
    return [report["alerts"], report["notes"], *({key: version[key] for key in keys} for version in versions)]


def stored(model):
    return dict(model.database.connection.exec_driver_sql("SELECT name, body FROM fits").all())


@pytest.fixture
def measured(monkeypatch):
    """Lists the arguments of each measurement of the past, by its kind."""
    calls = {"baseline": [], "days": [], "counts": []}
    for kind, owner, name in (
        ("baseline", BaselineModel, "_read"),
        ("days", MeasuredDays, "_measure_day"),
        ("counts", BinHistory, "_count"),
    ):
        original = getattr(owner, name)

        def counting(self, *arguments, plain=original, kind=kind):
            calls[kind].append(arguments)
            return plain(self, *arguments)

        monkeypatch.setattr(owner, name, counting)
    return calls


def clear(measured):
    for calls in measured.values():
        calls.clear()


def test_a_restart_gives_the_same_reports_and_alerts_with_its_fits_as_without_and_as_no_restart(tmp_path, measured):
    with ExitStack() as opened:
        running = opened.enter_context(Served(tmp_path / "running", rows="off"))
        running.serve(HISTORY, size=SIZE)
        expected = running.report()
        running.engine.commit()
        clear(measured)
        with_fits = opened.enter_context(restarted(running))
        assert with_fits.report() == alike(expected)
        assert (measured["baseline"], measured["days"]) == ([], [])
        without = opened.enter_context(restarted(running, "DELETE FROM fits"))
        assert judged(without) == alike(judged(running))
        assert measured["baseline"]
        assert measured["days"]

        running.notifications.clear()
        for change in [lose_x, flip(0.4)] * 2 + [None] * 2:
            predictions, outcomes = apart(events(running.random, 3 * SIZE, change=change))
            for model in (running, with_fits, without):
                model.feed(predictions, outcomes)
                model.advance(model.now + STEP)
        assert {"MetricDrop", "FeatureBroken"} <= running.names()
        for model in (with_fits, without):
            assert judged(model) == alike(judged(running))
            assert len(model.notifications) == len(running.notifications) > 0


def test_the_first_restart_of_a_model_with_quantiles_uses_its_fits(tmp_path, measured):
    with Served(tmp_path, "regression", quantiles=[0.1, 0.9], rows="off", features={}, segments=[]) as model:
        model.serve(HISTORY, size=30, p10=5, p90=15)
        expected = judged(model)
        model.engine.commit()
        assert measured["baseline"]
        assert measured["days"]
        clear(measured)
        model.restart()
        assert judged(model) == alike(expected)
        assert (measured["baseline"], measured["days"]) == ([], [])


def send_late_rows(model, size=SIZE):
    """Sends wrong predictions with their labels, for a time in the baseline and for one in the recent past."""
    for ts in (START + 30 * MINUTE, model.now - HOUR):
        model.feed([row | {"ts": ts} for row in events(model.random, size, change=flip(1))])


def forget_half_an_hour(model):
    commands.forget(model.engine, ForgetRequest("m", Scope(START + 80 * MINUTE, START + 110 * MINUTE)), confirm=True)


def reset(model):
    commands.reset_baseline(model.engine, "m", START + HOUR, START + 3 * HOUR)


def reset_and_undo(model):
    reset(model)
    model.advance(model.now + STEP)
    model.report()
    model.engine.commit()
    send_late_rows(model)
    commands.undo_reset(model.engine, "m")


@pytest.mark.parametrize("change", [send_late_rows, forget_half_an_hour, reset, reset_and_undo])
def test_no_fit_outlives_a_change_to_its_data(tmp_path, change):
    with learned(tmp_path) as running:
        change(running)
        running.engine.commit()
        with restarted(running) as with_fits, restarted(running, "DELETE FROM fits") as without:
            assert judged(with_fits) == alike(judged(without))
            for model in (running, with_fits):
                model.advance(model.now + STEP)
            assert judged(with_fits) == alike(judged(running))


def test_a_single_corrected_label_removes_only_the_fits_that_read_it(tmp_path):
    with learned(tmp_path) as running:
        running.feed([{"id": "slow", "ts": START + 30 * MINUTE, "score": 0.99, "x": 1, "label": 1}])
        running.restart()
        running.report()
        running.engine.commit()
        before = stored(running)
        running.feed(outcomes=[{"id": "slow", "label": 0}])
        removed = {name.partition(":")[0] for name in before.keys() - stored(running).keys()}
        assert {"drops", "label drift"} <= removed
        assert "drift" not in removed
        # The running model waits for more late labels before it fits again. What it has until then is not stored.
        running.advance(running.now + STEP)
        with restarted(running) as with_fits, restarted(running, "DELETE FROM fits") as without:
            assert judged(with_fits) == alike(judged(without))


def test_a_fit_of_other_settings_or_of_another_reference_file_is_not_used(tmp_path):
    def write_reference(change):
        rows = events(np.random.default_rng(1), 500, change=change)
        reference.write_text("\n".join(json.dumps(row | {"id": at}) for at, row in enumerate(rows)))

    def starts_alike(model, settings):
        with restarted(model, settings=settings) as kept, restarted(model, "DELETE FROM fits", settings) as without:
            return judged(kept) == alike(judged(without))

    reference = tmp_path / "reference.jsonl"
    with learned(tmp_path) as running:
        assert starts_alike(running, running.settings | {"checks": {"metrics": ["recall", "accuracy"]}})
        write_reference(None)
        running.restart(settings := running.settings | {"reference": str(reference)})
        running.report()
        running.engine.commit()
        write_reference(lose_x)
        assert starts_alike(running, settings)


def test_new_tags_leave_the_fits_in_use(tmp_path, measured):
    with learned(tmp_path) as running:
        clear(measured)
        with restarted(running, settings=running.settings | {"tags": {"team": "risk"}, "max_series": 500}) as copy:
            copy.report()
        assert (measured["baseline"], measured["days"]) == ([], [])


def test_a_fit_under_other_adjustments_is_not_used(tmp_path, measured):
    with learned(tmp_path) as running:
        running.engine.models["m"].aggregator.selection.state.by_score_until = running.now + DAY
        running.engine.commit()
        clear(measured)
        with restarted(running) as copy:
            copy.report()
        assert measured["baseline"]
        assert measured["days"]


def test_a_fit_of_other_code_is_not_used(tmp_path, measured, monkeypatch):
    with learned(tmp_path) as running:
        monkeypatch.setattr(fits, "code_version", lambda: b"the next release")
        clear(measured)
        with restarted(running) as copy:
            copy.report()
        assert measured["baseline"]
        assert measured["days"]


@pytest.mark.parametrize(
    "damage",
    [
        "body = CAST(substr(body, 1, 30) || 'x' || substr(body, 32) AS BLOB)",
        "header = substr(header, 1, 20)",
        "header = 7, body = 'text'",
    ],
)
def test_a_damaged_fit_is_computed_again_and_replaced(tmp_path, measured, damage):
    with learned(tmp_path) as running, restarted(running, f"UPDATE fits SET {damage}") as damaged:
        assert judged(damaged) == alike(judged(running))
        damaged.engine.commit()
        damaged.restart()
        clear(measured)
        damaged.report()
        assert (measured["baseline"], measured["days"]) == ([], [])


def test_forget_leaves_no_fit_behind(tmp_path):
    with learned(tmp_path) as running:
        assert stored(running)
        with restarted(running) as copy:
            forget_half_an_hour(copy)
            assert not stored(copy)
        commands.forget(running.engine, ForgetRequest("m"), confirm=True)
        running.engine.commit()
        assert not stored(running)


def test_days_are_stored_again_once_late_labels_have_stopped_and_go_with_their_buckets(tmp_path, measured):
    periods = {"bucket": "1h", "windows": ["24h"], "check_every": "6h", "labels": {"mature_after": "0", "wait": "1d"}}
    settings = {"task": "binary", "features": {"x": "numeric"}, "rows": "off", "retention": "20d", **periods}
    random, owed = np.random.default_rng(0), []
    with Driver(tmp_path / "running", settings, {"all": {}}) as running:
        # One label of every half day comes 12 hours late, which is too few for the running model to measure again.
        for half_day in range(18):
            predictions, outcomes = apart(events(random, 100))
            running.feed(predictions, [*owed, *outcomes[1:]], at=START + half_day * 12 * HOUR + HOUR)
            owed = outcomes[:1]
        running.advance(running.now + DAY)
        running.report()
        running.engine.commit()
        clear(measured)
        with restarted(running) as with_fits, restarted(running, "DELETE FROM fits") as without:
            report = judged(with_fits)
            assert (measured["baseline"], measured["days"]) == ([], [])
            assert len(measured["counts"]) <= 2  # the hours of today, for the inputs and for the labels
            assert report == alike(judged(without))

        # Only the baseline's buckets are pinned. The codes that the other buckets had may be used again.
        after_baseline = f"drops: windows of day {START // DAY + 8}"
        assert after_baseline in stored(running)
        running.restart(settings | {"check_every": "7d"})
        running.advance(running.now + 25 * DAY)
        assert after_baseline not in stored(running)
