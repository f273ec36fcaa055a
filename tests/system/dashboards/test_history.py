"""The daemon as a data source: read by Prometheus's own client, and by the dashboards beside a real Prometheus."""

import json
import time

import pytest

from monitor.export.grafana import HISTORY_NAME
from tests.services import programs
from tests.services.fixtures import require
from tests.services.prometheus import Prometheus
from tests.services.waiting import wait_for
from tests.system.dashboards.viewer import DASHBOARDS, Viewer, asks_history, panels_of
from tests.system.deploy.tools import check

DAY = 86_400
MODELS = {"regression": "eta", "ranking": "shelf"}
RATIO_PANEL = "Selection rate ratio"
ODD = 'v1.0+"é"\\'


def test_promtool_reads_the_history_and_a_late_label_changes_last_weeks_point(start_daemon, promtool):
    daemon = start_daemon({"models": {"m": {"task": "binary", "labels": {"wait": "30d"}}}})
    first = int(time.time()) // DAY * DAY - 9 * DAY
    last_week = first + 2 * DAY

    def read():
        period = f"--start={first}", f"--end={first + 8 * DAY}", "--step=24h"
        query = 'model_monitor_history{model="m", metric="accuracy"}'
        text = check(promtool, "query", "range", "--format=json", *period, f"{daemon.url}/prometheus", query)
        found = {
            each["metric"]["stat"]: {at: float(value) for at, value in each["values"]} for each in json.loads(text)
        }
        period = {"from": first, "to": first + 9 * DAY, "step": "1d"}
        (points,) = daemon.get("/v1/history", model="m", metric="accuracy", **period).json()["versions"].values()
        stats = ("value", "low", "high", "mature")
        assert found == {stat: {first + DAY * day: each[stat] for day, each in enumerate(points)} for stat in stats}
        return found["value"]

    ids = [first + DAY * day + at for day in range(9) for at in range(5)]
    daemon.predict([{"id": at, "ts": at, "score": 0.9} | ({"label": 1} if at % DAY < 4 else {}) for at in ids])
    before = read()
    assert before == {first + DAY * day: 1 for day in range(9)}
    daemon.post("/v1/outcomes", {"id": last_week + 4, "label": 0}).raise_for_status()
    assert read() == before | {last_week: 0.8}


def backfill(now):
    """Four minutes of events. The classifier's version `ODD` replaces `old` halfway, and is wrong half of the time."""
    for at in range(now - 240, now):
        is_new, label = at >= now - 120, at % 2
        is_right = not is_new or at % 4 < 2
        classified = {"model": "fraud", "version": ODD if is_new else "old", "score": 0.9 if label == is_right else 0.1}
        yield from (
            {"id": at, "ts": at} | event
            for event in (
                classified | {"label": label},
                {"model": "eta", "prediction": 12 + at % 3, "quantiles": [9, 14], "label": 10},
                {"model": "shelf", "items": ["x", "y"], "relevance": ["xy"[at % 2]], "tip": at % 5},
            )
        )
        # A ratio needs 30 cases of each group in a step. Half of the men are selected, and a quarter of the women.
        for number, (sex, selects_one_in) in enumerate([("M", 2), ("F", 4)] * 2):
            is_selected = (2 * at + number // 2) % selects_one_in == 0
            yield {"model": "loan", "id": f"{at} {number}", "ts": at, "sex": sex, "prediction": int(is_selected)}


def test_each_main_graph_has_the_past_of_a_backfill_in_place_of_the_scraped_values(start_daemon, grafana, tmp_path):
    require(programs.prometheus)
    periods = {"bucket": "20s", "windows": ["100s"], "check_every": "1s", "labels": {"mature_after": "20s"}}
    tasks = {
        "fraud": {"task": "binary", "operating_points": {"fpr": [0.5], "top": [0.5]}},
        "loan": {"task": "binary", "fairness": {"sex": "M"}},
        "eta": {"task": "regression", "quantiles": [0.1, 0.9]},
        "shelf": {"task": "ranking", "values": ["tip"]},
    }
    models = {name: periods | task for name, task in tasks.items()}
    daemon = start_daemon({"url": "https://monitor.test/ml", "models": models})
    now = int(time.time()) // 20 * 20
    daemon.predict(list(backfill(now)))
    prometheus = Prometheus(tmp_path, daemon.address)
    prometheus.process.start()
    try:
        wait_for(lambda: prometheus.query('model_monitor_accuracy{basis="mature"}'), "a scrape")
        at = (int(time.time()) // 5 + 1) * 5

        def view(name, history=daemon, **chosen):
            return Viewer(grafana, prometheus, at, name, history, **{"model": MODELS.get(name, "fraud")} | chosen)

        for name in ("overview", "classification", "regression", "ranking", "drift"):
            viewer = view(name)
            assert viewer.values["page"] == "https://monitor.test/ml"
            for panel in (each for each in panels_of(viewer.dashboard) if any(map(asks_history, each["targets"]))):
                if panel["title"] == RATIO_PANEL:
                    continue  # It has a line for each group, and is checked below.
                # A scraped line beside its history would have the same name, which `panel` refuses.
                mature = [each for line, each in viewer.panel(panel["title"]).fields.items() if "mature" in line]
                assert mature, panel["title"]
                assert all(len(line["values"]) >= 16 for line in mature), panel["title"]

        ratios = view("classification", model="loan").panel(RATIO_PANEL)
        assert {line: set(ratios[line]) for line in ratios.fields} == {"sex = F": {0.5}, "sex = M": {1}}
        assert len(ratios["sex = F"]) >= 16

        assert view("classification").options["version"] == [ODD, "old"]
        old, new = (view("classification", version=name).panel("Accuracy") for name in ("old", ODD))
        assert (set(old["mature"]), set(new["mature"])) == ({1}, {0.5})
        assert len(new["low"]) == len(new["mature"])
        (times,) = (frame[0]["values"] for frame in new.frames if frame[1]["name"] == "mature")
        assert times[0] == 1000 * (now - 120)
        assert len(view("classification", history=None).panel("Accuracy")["mature"]) < 16
    finally:
        prometheus.process.kill()


@pytest.mark.parametrize("name", DASHBOARDS)
def test_the_history_is_not_offered_in_place_of_the_prometheus(grafana, name):
    (variable,) = (each for each in DASHBOARDS[name]["templating"]["list"] if each["name"] == "datasource")
    names = [HISTORY_NAME, f"{HISTORY_NAME} (eu)", "Prometheus", "default"]
    assert grafana("extract", f"{variable['regex'][:-1]}(.*)/", names) == ["Prometheus", "default"]
