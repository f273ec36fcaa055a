"""Tests EarlyDrop and nowcasts on a model whose labels take days."""

import numpy as np
import pytest
from scipy.special import expit, ndtri
from sklearn.metrics import precision_score, recall_score, roc_auc_score

from monitor.aggregates.statistics import Stat
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME, iso
from monitor.engine import commands
from monitor.export.page.contents import replay_contents
from monitor.export.page.panel import VersionPanel
from monitor.export.page.render import standalone_page
from monitor.export.prometheus import history
from monitor.export.prometheus.selectors import parse_query
from monitor.report.history import GridCursor
from tests.driver import MODEL, START, Driver, alike, printed, records
from tests.series import report_series

QUIET = ["EstimatedDrop", "PredictionDrift", "LabelDrift", "LabelCoverageDrop", "LateOutcomes", "MetricDecay"]
BAD = 0.45


class Slow(Driver):
    """Serves 500 predictions a day, 30% of them positive. Labels take a median of 3 days, and `wait` is 12.

    A smaller `day` speeds everything up.
    """

    def __init__(self, folder, day=DAY, absent="negative", checks=None, **settings):
        self.day, self.random, self.rows, self._due = day, np.random.default_rng(0), [], []
        seconds = day // 10**6
        labels = {"wait": f"{12 * seconds}s", "grace": f"{seconds}s", "absent": absent} | settings.pop("labels", {})
        periods = {"bucket": f"{seconds // 4}s", "check_every": f"{seconds}s", "windows": [f"{seconds}s"]}
        self.settings = {"task": "binary", "labels": labels, "checks": {"disable": QUIET} | (checks or {})}
        self.settings |= periods | {"baseline": f"{7 * seconds}s"} | settings
        super().__init__(folder, self.settings, {"all": {}})

    def serve(self, days, recall=0.8, median=3, positive=0.3, size=500, change=None, **fields):
        """`change(prediction, outcome)` may alter both, and returns whether the outcome is sent."""
        for _ in range(days):
            random, predictions = self.random, []
            label = random.random(size) < positive
            score = expit(2 * (random.normal(size=size) + ndtri(np.where(label, recall, 0.1))))
            ts = self.now + np.sort(random.integers(self.day, size=size))
            known = ts + (median * self.day * np.exp(random.normal(size=size) / 2)).astype(np.int64)
            for at in range(size):
                prediction = {"id": len(self.rows), "ts": iso(int(ts[at])), "score": score[at]} | fields
                outcome = {"id": len(self.rows), "label": int(label[at])}
                is_sent = label[at] or self.settings["labels"]["absent"] == "unknown"
                if (change(prediction, outcome) if change else True) and is_sent:
                    self._due.append((int(known[at]), outcome))
                predictions.append(prediction)
                self.rows.append((label[at], score[at]))
            end = self.now + self.day
            due = sorted((each for each in self._due if each[0] < end), key=lambda each: each[0])
            self._due = [each for each in self._due if each[0] >= end]
            batch = self.decoder.decode(records("prediction", predictions, ts))
            batch.extend(self.decoder.decode(records("outcome", [each for _, each in due], [at for at, _ in due])))
            self.ingest(batch, end, wall=self.now)

    def alerts(self, name="EarlyDrop"):
        return [alert for alert in self.engine.alerts if alert.key.name == name]

    def firing(self):
        return [alert for alert in self.alerts() if alert.is_firing]

    def nowcast(self, version="default"):
        return next(iter(self.version(version)["nowcast"].values()))["metrics"]


def test_a_young_monitor_warns_early_and_the_mature_drop_joins_the_incident(tmp_path):
    with Slow(tmp_path) as model:
        model.serve(8)
        assert not model.alerts()
        model.serve(4, recall=BAD)
        recall = next(alert for alert in model.firing() if alert.key.metric == "recall")
        assert (recall.severity, recall.key.version, model.model()["mature_until"] <= iso(START)) == (
            "warning",
            "default",
            True,
        )
        assert abs(recall.onset - (START + 8 * DAY)) <= DAY
        assert recall.values.by_name["usual"] == pytest.approx(0.8, abs=0.08)

        model.restart()
        model.serve(12, recall=BAD)
        assert {alert.incident for alert in model.alerts("MetricDrop") + model.alerts()} == {recall.incident}
        sent = [(each.status, each.reason) for each in model.notifications]
        assert (sent[0], sent[-1]) == (("firing", None), ("worse", "critical"))
        # The bad days have not become the reference.
        recall = next(alert for alert in model.firing() if alert.id == recall.id)
        assert [recall.values.by_name[name] for name in ("usual", "now")] == pytest.approx([0.8, BAD], abs=0.1)

        model.serve(12, recall=BAD)
        assert not model.firing()
        assert [alert.ending for alert in model.alerts() if alert.key.metric == "recall"] == ["persisted"]


def test_the_warning_ends_when_young_predictions_recover_and_a_second_fault_warns_again(tmp_path):
    with Slow(tmp_path, checks={"metrics": ["recall"]}, labels={"wait": "40d"}) as model:
        model.serve(10)
        model.serve(5, recall=BAD)
        assert [alert.key.metric for alert in model.firing()] == ["recall"]
        model.serve(10)
        assert [alert.ending for alert in model.alerts()] == ["recovered"]
        model.serve(6, recall=BAD)
        assert len(model.firing()) == 1


def test_a_new_version_is_held_against_the_old_one_and_a_rollback_ends_its_warning(tmp_path):
    with Slow(tmp_path) as model:
        model.serve(8, version="v1")
        model.serve(4, recall=BAD, version="v2")
        assert {(alert.key.version, alert.suspects[0].value) for alert in model.firing()} == {("v2", "v2")}
        model.serve(6, version="v1")
        assert {alert.ending for alert in model.alerts()} == {"retired"}


def test_versions_that_serve_for_a_day_are_judged_together(tmp_path):
    with Slow(tmp_path) as model:
        for day in range(24):
            model.serve(1, recall=0.8 if day < 8 else BAD, version=f"v{day}")
        assert {alert.key.version for alert in model.alerts()} == {None}
        assert {alert.incident for alert in model.alerts("MetricDrop")} == {model.alerts()[0].incident}


def fewer_flagged_labels(prediction, outcome):
    return prediction["score"] < 0.5 or prediction["id"] % 4 == 0


@pytest.mark.parametrize(
    ("absent", "harmless"),
    [("negative", {"median": 5}), ("negative", {"positive": 0.2}), ("unknown", {"change": fewer_flagged_labels})],
)
def test_slower_labels_fewer_positives_and_other_sampling_raise_nothing(tmp_path, absent, harmless):
    with Slow(tmp_path, absent=absent, checks={"metrics": ["recall", "auc"]}) as model:
        model.serve(8)
        model.serve(7, **harmless)
        assert not model.alerts()


def blocking(hold_out):
    def change(prediction, outcome):
        prediction["action"] = "allow" if prediction["score"] < 0.5 or prediction["id"] % 100 < hold_out else "block"
        return prediction["action"] == "allow"

    return change


@pytest.mark.parametrize("labels", [{}, {"possible_where": {"action": "allow"}}])
def test_a_model_that_blocks_is_judged_by_what_it_lets_through(tmp_path, labels):
    with Slow(tmp_path, labels=labels) as model:
        model.serve(16, recall=0.7, change=blocking(0), version="v1")
        model.serve(6, recall=0.7, change=blocking(0), version="v1", median=2.1)
        assert not model.alerts()
        assert model.nowcast("v1").keys() == {"false_omission_rate"}
        model.serve(8, recall=0.25, change=blocking(0), version="v2", median=2.1)
        assert [(alert.key.version, alert.key.metric) for alert in model.alerts()] == [("v2", "false_omission_rate")]
        assert not model.alerts("MetricDrop")


def test_a_hold_out_stands_for_all_that_is_blocked_whatever_its_size(tmp_path):
    with Slow(tmp_path, labels={"possible_where": {"action": "allow"}}) as model:
        model.serve(14, change=blocking(50))
        model.serve(7, change=blocking(15))
        assert not model.alerts()
        recall = model.nowcast()["recall"]
        assert 0.6 < recall["low"] < 0.8 < recall["high"]


@pytest.mark.parametrize("of_held_out", [1, 4], ids=["only an amount", "with the hold-out's weight"])
def test_a_nowcast_counts_a_hold_out_once_beside_weights(tmp_path, of_held_out):
    def change(prediction, outcome):
        is_flagged = prediction["score"] >= 0.5
        is_allowed = not is_flagged or prediction["id"] % 4 == 0
        amount = (20 + prediction["id"] % 7) * (of_held_out if is_flagged and is_allowed else 1)
        prediction.update(action="allow" if is_allowed else "block", amount=amount)
        return is_allowed

    with Slow(tmp_path, weight="amount", labels={"possible_where": {"action": "allow"}}) as model:
        model.serve(17, change=change)
        recall = model.nowcast()["recall"]
        assert 0.6 < recall["low"] < 0.8 < recall["high"] < 0.92


def test_a_fast_clock_warns_after_as_many_of_its_days(tmp_path):
    with Slow(tmp_path, day=20 * 10**6) as model:
        model.serve(8)
        model.serve(4, recall=BAD)
        assert model.firing()


def test_a_reset_accepts_the_drop_and_disabling_ends_the_alert(tmp_path):
    with Slow(tmp_path, labels={"wait": "40d"}) as model:
        model.serve(8)
        model.serve(4, recall=BAD)
        commands.reset_baseline(model.engine, MODEL, None, None)
        model.serve(8, recall=BAD)
        assert {alert.ending for alert in model.alerts()} == {"accepted"}
        model.serve(5, recall=0.1)
        assert model.firing()
        model.restart(model.settings | {"checks": {"disable": [*QUIET, "EarlyDrop"]}})
        model.serve(1, recall=0.1)
        assert {alert.ending for alert in model.alerts()} == {"accepted", "removed"}


def age_cells(model):
    return model.engine.models[MODEL].view().buckets.read(MIN_TIME, MAX_TIME).select(Stat.LABEL_AGE)


def test_prompt_labels_write_no_ages_and_leave_a_drop_to_metric_drop(tmp_path):
    with Slow(tmp_path, absent="unknown", bucket="1h", check_every="6h") as model:
        model.serve(5, median=0.001)
        model.serve(3, median=0.001, recall=BAD)
        assert model.alerts("MetricDrop")
        assert (model.alerts(), len(age_cells(model)), model.version()["nowcast"]) == ([], 0, {})


def test_a_correction_moves_an_age_and_a_retraction_cancels_it_under_the_wait_that_it_was_read_with(tmp_path):
    with Driver(tmp_path, {"task": "binary", "labels": {"wait": "60d"}}) as model:
        model.feed([{"id": 1, "score": 0.9}])
        model.feed(outcomes=[{"id": 1, "label": 0}], at=START + 5 * DAY)
        assert age_cells(model).read(Stat.LABEL_AGE, "band").tolist() == [4]
        model.feed(outcomes=[{"id": 1, "label": 1}], at=START + 12 * DAY)
        assert age_cells(model).read(Stat.LABEL_AGE, "band").tolist() == [7]
        model.restart({"task": "binary", "labels": {"wait": "30d"}})
        model.feed(at=model.now + 2 * DAY)
        model.restart()
        model.feed(outcomes=[{"id": 1, "retract": True}], at=START + 20 * DAY)
        assert not len(age_cells(model))


@pytest.mark.parametrize(("outcome", "band"), [({"ts": iso(START - 26 * DAY + HOUR)}, 4), ({}, 31)])
def test_history_is_aged_by_its_own_timestamps_or_not_at_all(tmp_path, outcome, band):
    with Driver(tmp_path, {"task": "binary", "labels": {"wait": "60d"}}) as model:
        model.feed([{"id": 1, "score": 0.9, "ts": iso(START - 30 * DAY)}], [{"id": 1, "label": 1} | outcome])
        assert age_cells(model).read(Stat.LABEL_AGE, "band").tolist() == [band]


def test_days_from_before_ages_were_counted_are_no_reference(tmp_path, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr("monitor.tasks.binary.Binary.has_positive_class", False)
        with Slow(tmp_path, classes=["0", "1"]) as model:
            model.serve(16)
    model.restart()
    with model:
        model.serve(8)
        assert (model.alerts(), model.version()["nowcast"]) == ([], {})
        assert age_cells(model).count.min() > 0
        model.serve(4, recall=BAD)
        assert model.firing()


def one_in_three(prediction, outcome):
    """Labels a third of the cases that score low, and gives those the weight 3."""
    outcome["w"] = 3 if prediction["score"] < 0.5 else 1
    return outcome["w"] == 1 or prediction["id"] % 3 == 0


@pytest.mark.parametrize("settings", [{}, {"absent": "unknown"}, {"absent": "unknown", "weight": "w"}])
def test_a_nowcast_holds_the_final_value_of_a_worse_week_and_survives_a_restart(tmp_path, settings):
    with Slow(tmp_path, **settings) as model:
        change = one_in_three if "weight" in settings else None
        model.serve(7, change=change)
        assert model.version()["nowcast"] == {}
        model.serve(6, change=change)
        model.serve(7, recall=0.6, change=change)
        label, score = np.array(model.rows[-7 * 500 :]).T
        final = {"recall": recall_score(label, score >= 0.5), "precision": precision_score(label, score >= 0.5)}
        nowcast = model.nowcast()
        for name, value in (final | {"auc": roc_auc_score(label, score), "positive_rate": label.mean()}).items():
            assert nowcast[name]["high"] - 0.2 < nowcast[name]["low"] < value < nowcast[name]["high"], name
        assert (nowcast["recall"]["value"], nowcast["precision"]["value"]) == (pytest.approx(0.6, abs=0.06), None)
        model.restart()
        assert model.nowcast() == alike(nowcast)


def test_a_nowcast_of_a_sampled_review_stands_for_all_predictions(tmp_path):
    """Most of the score bins with sure predictions have no label so far."""

    def review(prediction, _):
        return prediction["id"] % (2 if abs(prediction["score"] - 0.5) < 0.2 else 25) == 0

    with Slow(tmp_path, absent="unknown") as model:
        model.serve(22, median=2, size=1000, change=review)
        label, score = np.array(model.rows[-7 * 1000 :]).T
        nowcast = model.nowcast()
    final = {"recall": recall_score(label, score >= 0.5), "precision": precision_score(label, score >= 0.5)}
    for name, value in (final | {"auc": roc_auc_score(label, score)}).items():
        assert nowcast[name]["high"] - 0.4 < nowcast[name]["low"] < value < nowcast[name]["high"], name


def test_a_version_with_nothing_mature_is_shown_by_its_nowcast(tmp_path):
    with Slow(tmp_path) as model:
        model.serve(12, version="v1")
        model.serve(5, version="v2")
        report = model.report()
        assert "total*" not in printed(report)
        page = standalone_page(replay_contents(model.engine, report, []))
        assert f"<b>{model.nowcast('v2')['auc']['value']:.4f}</b> auc" in page
        assert "All time*<small>" not in page
        assert "auc" in VersionPanel(replay_contents(model.engine, report, []), MODEL, "v2").history.metrics


def test_every_output_shows_the_nowcast_in_place_of_the_provisional_figure(tmp_path):
    with Slow(tmp_path) as model:
        model.serve(16)
        report, nowcast = model.report(), model.nowcast()
        window = model.version()["nowcast"]["7d"]
        assert (window["start"], window["end"]) == (iso(model.now - 7 * DAY), iso(model.now))

        exported = {
            (each.family.name, each.labels.get("metric"), each.labels.get("bound")): each.value
            for each in report_series(report, {MODEL: model.engine.models[MODEL].view()}, [])
            if each.labels.get("basis") == "nowcast"
        }
        assert exported["recall", None, None] == nowcast["recall"]["value"]
        assert exported["interval", "precision", "low"] == nowcast["precision"]["low"]
        assert ("precision", None, None) not in exported

        names = history.read_names(MODEL, report["models"][MODEL], model.engine)
        choice = history.choose_series(parse_query('{metric=~"recall|selection_rate", basis!=""}'), names)
        cursor = GridCursor(MODEL, choice.metrics, [None], range(model.now - 16 * DAY, model.now, DAY), model.engine)
        while not cursor.is_done:
            cursor.advance(model.engine)
        young = {labels["metric"]: labels["basis"] for labels, _ in history.history_series(choice, cursor)}
        assert young == {"recall": "incomplete", "selection_rate": "provisional"}

        text = printed(report)
        assert f"{nowcast['precision']['low']:.4f} to " in text
        assert "total*" not in text

        panel = VersionPanel(replay_contents(model.engine, report, []), MODEL, "default")
        assert not any(period.provisional for period in panel.metric_periods)
        drawn = {y for mark in panel.history.metric_chart("precision", None)["marks"] for y in mark.get("y", ())}
        assert 1 not in drawn
        assert pytest.approx(nowcast["precision"]["low"]) in [*drawn - {None}]
