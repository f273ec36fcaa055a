"""Tests the timeline that the page's charts are drawn from."""

import pytest

from monitor import evaluate
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, HOUR, MINUTE
from monitor.export.page.contents import replay_contents
from monitor.export.page.panel import VersionPanel
from monitor.ingest.timestamps import parse_timestamp
from monitor.report.chart_history import ChartCursor, read_timeline
from monitor.runtime.replay.run import ReplayCallbacks, replay
from tests import data
from tests.driver import MODEL, START, alike, version_of
from tests.scenario.checks.serving import Served, flip
from tests.scenario.report.samples import ask
from tests.system.page.pages import contents_of


@pytest.fixture
def served(tmp_path):
    limit = {"metric": "brier", "above": 0, "segment": "country=BR"}
    with Served(tmp_path, alerts=[limit]) as served:
        yield served


def test_it_agrees_with_the_history_route_and_follows_what_alerts_name(served):
    served.serve(HOUR)
    served.serve(10 * MINUTE, flip(0.3))
    timeline = read_timeline(served.engine, MODEL, served.report()["alerts"])
    assert timeline.segments == [None, ("country", "BR")]
    for metric, segment in [("auc", None), ("brier", ("country", "BR"))]:
        query = {"start": START, "end": served.now, "step": timeline.step, "segment": segment and "=".join(segment)}
        points = ask(served, metric, **query)["default"]
        expected = [{key: point[key] for key in ("value", "low", "high", "n")} for point in points]
        assert len(expected) == 14
        assert timeline.figures("default", metric, segment) == alike(expected)


def test_recent_history_is_read_in_slices_while_events_go_on(served):
    served.serve(4 * HOUR, size=20)
    slices = 0
    cursor, end = ChartCursor(served.engine, MODEL, [], all_time=False), served.now
    while not cursor.is_done:
        cursor.advance(served.engine)
        served.serve(5 * MINUTE, size=20)
        slices += 1
    assert slices > 3
    assert (cursor.timeline.spans[0][0], cursor.timeline.spans[-1][1]) == (end - 150 * MINUTE, end)
    assert sum(step.predictions for step in cursor.timeline.tracks["default", None].values()) == 30 * 20


def test_an_early_outlier_does_not_squeeze_the_rest(served):
    served.feed([{"id": "trial", "score": 0.5, "ts": START - 60 * DAY}])
    served.serve(HOUR)
    timeline = read_timeline(served.engine, MODEL, [])
    assert timeline.first_prediction == START - 60 * DAY
    assert START - 2 * HOUR <= timeline.spans[0][0] <= START


def test_a_replay_draws_all_its_years_and_reports_the_same():
    settings = ModelSettings.model_validate({"task": "regression", "bucket": "1d", "windows": ["7d", "30d"]})
    models, files, pages = {MODEL: settings}, [data.path("bike.csv.gz")], []
    report = replay(
        models,
        files,
        callbacks=ReplayCallbacks(finished=lambda *both: pages.append(replay_contents(*both, ["bike"]))),
    )
    timeline = pages[0].timelines[MODEL]
    drawn = sum(step.predictions for step in timeline.tracks["default", None].values())
    assert timeline.spans[0][0] < parse_timestamp("2012-01-01") < timeline.spans[-1][1] - 300 * DAY
    assert drawn == version_of(report)["total"]["predictions"]
    plain = replay(models, files)
    assert report["models"] == alike(plain["models"])
    assert [alert["summary"] for alert in report["alerts"]] == [alert["summary"] for alert in plain["alerts"]]


def test_a_step_with_a_handful_of_labels_is_kept_off_the_line(served):
    served.serve(20 * MINUTE)
    served.serve(5 * MINUTE, flip(1), size=5)
    figure = VersionPanel(contents_of(served), MODEL, "default").history.metric_chart("accuracy", None)
    *_, line, _, _, rings = figure["marks"]
    assert [value is None for value in line["y"]] == [False] * 4 + [True]
    assert (rings["type"], rings["x"]) == ("ring", line["x"][-1:])
    assert figure["y"]["range"][0] < rings["y"][0] < 0.5


def test_a_model_without_a_task_draws_its_main_value_although_no_metric_is_watched():
    table = {"ts": [START + minute * MINUTE for minute in range(200)], "sale": [minute % 7 for minute in range(200)]}
    page = evaluate(table, values={"sale": {}}, checks={"metrics": []}, bucket="1h", windows=["1d"]).html
    assert "sale over time" in page
    assert "Not drawn" not in page
