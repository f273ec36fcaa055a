"""Every query against a real Prometheus, in a Grafana that lacks the history's data source."""

import re

import pytest

from tests.system.dashboards.viewer import (
    ALL,
    DASHBOARDS,
    asks_history,
    panels_of,
    placeholder_fields,
    placeholder_query,
)

MODELS = {
    "classification": "fraud",
    "regression": "delivery",
    "ranking": "picks",
    "drift": "fraud",
    "experiments": "picks",
}
OPERATING_POINTS = {"Recall at FPR", "Precision at top", "Recall at top"}
MULTICLASS = {"Classes", "Commonest mistakes"}
OF_A_FORECAST = {"Pinball", "Interval coverage", "Interval width", "Coverage against its nominal level"}
OF_A_CLUSTER = {"Workers", "Shards without an owner", "Events read by worker", "Lag by shard"}
"""The demo has nothing for these; test_cluster.py has."""
NOT_IN_THE_DEMO = OF_A_CLUSTER | {"Unpaired and refused KServe events"}
"""test_without_results.py has series for the KServe panel."""
PANELS = [
    (name, panel)
    for name, dashboard in DASHBOARDS.items()
    for panel in panels_of(dashboard)
    if panel["title"] not in NOT_IN_THE_DEMO
]


def of_demo(view, name, title=None):
    if title in OPERATING_POINTS:
        return view(name, model="timid")
    if name not in MODELS:
        return view(name, window="30s")
    if title in OF_A_FORECAST:
        return view(name, model="eta")
    return view(name, model="tickets" if title in MULTICLASS else MODELS[name])


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_variable_has_options(view, name):
    assert all(of_demo(view, name).options.values())


@pytest.mark.parametrize(("name", "panel"), PANELS, ids=[f"{name}: {panel['title']}" for name, panel in PANELS])
def test_every_query_returns_data_and_the_panel_finds_its_fields(view, name, panel):
    repeated = {"model": "fraud"} if panel.get("repeat") == "model" else {}
    shown = of_demo(view, name, panel["title"]).panel(panel["title"], **repeated)
    placeholder = placeholder_query(panel)
    assert shown.unanswered == [each["refId"] for each in panel["targets"] if each is placeholder or asks_history(each)]
    assert all(any(value is not None for value in field["values"]) for field in shown.fields.values())

    options = panel["options"]
    matchers = [each["matcher"] for each in panel["fieldConfig"]["overrides"]]
    matchers += [series[axis]["matcher"] for series in options.get("series", []) for axis in "xy"]
    named = {matcher["options"] for matcher in matchers if matcher["id"] == "byName"}
    named |= {field["config"].get("custom", {}).get("fillBelowTo") for field in shown.fields.values()}
    assert (named | {options.get("xField")}) - {None, *placeholder_fields(panel)[1:]} <= shown.fields.keys()
    if panel["type"] in ("table", "barchart", "xychart"):
        (frame,) = shown.frames
        assert not [field["name"] for field in frame if re.match("Time$|Value( #|$)", field["name"])]


@pytest.mark.parametrize("name", DASHBOARDS)
def test_alerts_are_annotated_for_the_chosen_model(view, moment, name):
    firing = [alert for report in (moment.report, moment.other) for alert in report["alerts"] if not alert["ended"]]
    viewers = [view(name, model=model) for model in view(name).options["model"]]
    for annotation in (each for each in DASHBOARDS[name]["annotations"]["list"] if "expr" in each):
        verdicts, annotated = annotation["name"] == "Verdicts", set()
        for viewer in viewers:
            regions = viewer.ask(annotation["expr"], instant=False)
            assert {region["metric"]["model"] for region in regions} <= {viewer.values["model"]}
            annotated |= {(region["metric"]["model"], region["metric"]["alert"]) for region in regions}
        models = viewers[0].options["model"]
        wanted = {(each["model"], each["name"]) for each in firing if (each["severity"] == "info") == verdicts}
        assert set() < {(model, alert) for model, alert in wanted if model in models} <= annotated


@pytest.mark.parametrize("name", DASHBOARDS)
def test_nothing_looks_well_once_the_daemon_is_gone(view_unscraped, grafana, name):
    viewer = of_demo(view_unscraped, name)
    assert viewer.values["model"] in (ALL, MODELS.get(name))
    current = [panel["title"] for panel in panels_of(viewer.dashboard) if panel["type"] != "timeseries"]
    showing = {title for title in current if viewer.panel(title).visible}
    assert showing == ({"Monitor"} if name not in MODELS else set())
    if showing:
        assert viewer.panel("Monitor").status == ("Down", grafana("colour", "red"))
