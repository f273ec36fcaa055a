"""The same series from one daemon, and an hour earlier from a cluster in which two workers both have them."""

import json
from collections import defaultdict
from functools import partial

import pytest
import yaml

from monitor.export.prometheus.series import PREFIX, Series, expose
from monitor.runtime.cluster import worker
from tests.driver import alike
from tests.running import parse_series
from tests.services.prometheus import CONFIG, Prometheus
from tests.system.dashboards.test_queries import NOT_IN_THE_DEMO, OF_A_CLUSTER, of_demo
from tests.system.dashboards.viewer import DASHBOARDS, Viewer, asks_history, panels_of, placeholder_query
from tests.system.deploy.tools import check

SINGLE = 1_700_000_000 // 7200 * 7200 + 5400
CLUSTER = SINGLE - 3600
AGES = (20, 10, 0)
"""The times of the scrapes. Every counter gains one a second."""
BY_INSTANCE = {"Disk used", "Failed commits"}
LOW_DISK = {"__name__": f"{PREFIX}alert_active", "alert": "LowDiskSpace", "severity": "warning", "id": "disk"}


def of_worker(evaluates, shards):
    own = [Series(worker.EVALUATOR, {}, evaluates), Series(worker.SHARDS, {}, 4), Series(worker.FORWARDED, {}, 100)]
    own += [Series(family, {"shard": str(n)}, 50 * n) for n in shards for family in (worker.JOINED, worker.SHARD_LAG)]
    found = parse_series(expose(own).decode())
    return [({"__name__": PREFIX + name} | labels, value) for name in found for labels, value in found[name]]


def history(moment):
    """Return OpenMetrics text. If both daemons of that moment had a series, only one copy is kept."""
    viewer = Viewer(lambda *_: [], moment.prometheus, moment.time, "health")
    found = viewer.ask(f'{{__name__=~"{PREFIX}.+"}}', instant=True)
    shared = [(each["metric"], float(each["value"][1])) for each in found] + [(LOW_DISK, 1)]
    up = [({"__name__": "up"}, 1)]
    targets = [
        (SINGLE, "alone", up + shared),
        (CLUSTER, "former", up + shared + of_worker(True, [1, 2])),
        (CLUSTER, "new", up + shared + of_worker(True, [2])),
        (CLUSTER, "standing by", up + of_worker(False, [3])),
        (CLUSTER, "down", [({"__name__": "up"}, 0)]),
    ]
    lines = defaultdict(dict)
    for time, instance, samples in targets:
        for labels, value in samples:
            name, labels = labels["__name__"], labels | {"job": "model-monitor", "instance": instance}
            pairs = (
                f"{key}={json.dumps(labels[key], ensure_ascii=False)}" for key in sorted(labels.keys() - {"__name__"})
            )
            key = f"{name}{{{','.join(pairs)}}}"
            value = time + round(value - moment.time) if name.endswith("timestamp_seconds") else value
            for age in AGES:
                gained = (100 - age) * name.endswith(("_total", "_sum", "_count"))
                lines[time - age][key] = f"{key} {value + gained} {time - age}\n"
    return "".join(line for time in sorted(lines) for line in lines[time].values()) + "# EOF\n"


@pytest.fixture(scope="module")
def views(grafana, moment, promtool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    prometheus = Prometheus(folder, moment.prometheus.address)
    (folder / CONFIG.name).write_text(yaml.safe_dump({"scrape_configs": []}))
    (folder / "history").write_text(history(moment), encoding="utf-8")
    check(promtool, "tsdb", "create-blocks-from", "openmetrics", folder / "history", folder / "data")
    prometheus.process.start()
    yield [partial(Viewer, grafana, prometheus, time) for time in (SINGLE, CLUSTER)]
    prometheus.process.kill()


def answer(viewer, expr):
    return {json.dumps(each["metric"]): float(each["value"][1]) for each in viewer.ask(expr, instant=True)}


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_query_gives_what_it_does_for_one_daemon(views, name):
    for panel in (panel for panel in panels_of(DASHBOARDS[name]) if panel["title"] not in NOT_IN_THE_DEMO):
        viewers = [of_demo(view, name, panel["title"]) for view in views]
        for target in (each for each in panel["targets"] if not asks_history(each)):
            single, cluster = (answer(viewer, target["expr"]) for viewer in viewers)
            assert bool(single) == (target is not placeholder_query(panel)), panel["title"]
            if panel["title"] in BY_INSTANCE:
                assert [*cluster.values()] == [*single.values()] * 2
            else:
                assert cluster == alike(single), panel["title"]


def test_the_clusters_row(views):
    single, cluster = (view("health") for view in views)
    assert [single.panel(title).latest for title in OF_A_CLUSTER] == [{}] * len(OF_A_CLUSTER)
    assert [cluster.panel(title).status[0] for title in ("Workers", "Shards without an owner")] == ["3", "1"]
    assert cluster.panel("Lag by shard").latest == {"1": 50, "2": 100, "3": 150}
    assert cluster.panel("Events read by worker").latest == alike(dict.fromkeys(("former", "new", "standing by"), 1.0))


def test_an_alert_of_no_model_shows_whichever_is_chosen(views):
    viewer = views[0]("regression", model="delivery")
    assert ("LowDiskSpace", "") in viewer.panel("What is firing").rows("Alert", "Model")
    assert viewer.panel("Firing alerts").status[0] == "1"
    (marks,) = (each["expr"] for each in viewer.dashboard["annotations"]["list"] if "expr" in each)
    assert [each["metric"]["alert"] for each in viewer.ask(marks, instant=True)] == ["LowDiskSpace"]
    assert all(views[0]("overview").panel("Models")["Model"])
