"""What can be known of the dashboards from their JSON alone."""

import json
import re
from itertools import product

import pytest

from dashboards.files import FOLDER, rendered
from tests.system.dashboards.viewer import BUILT_IN, DASHBOARDS, REFERENCE, asks_history, panels_of

CORE_PANELS = {"barchart", "stat", "table", "timeseries", "xychart"}
NAMES = {"overview", "classification", "regression", "ranking", "drift", "experiments", "health"}


@pytest.fixture(params=DASHBOARDS)
def dashboard(request):
    return DASHBOARDS[request.param]


def variables_of(dashboard):
    return {variable["name"]: variable for variable in dashboard["templating"]["list"]}


def referred_to(part):
    return {braced or bare for braced, _, bare in REFERENCE.findall(json.dumps(part))}


def everything_under(key, part):
    if isinstance(part, dict):
        yield from [part[key]] if key in part else []
        part = list(part.values())
    for each in part if isinstance(part, list) else []:
        yield from everything_under(key, each)


def test_the_committed_json_is_current():
    committed = {path: path.read_text(encoding="utf-8") for path in FOLDER.glob("*.json")}
    assert committed == rendered(), "run: make dashboards"


def test_the_uids_and_the_tag_are_stable():
    found = {name: (dashboard["uid"], dashboard["tags"]) for name, dashboard in DASHBOARDS.items()}
    assert found == {name: (f"model-monitor-{name}", ["model-monitor"]) for name in NAMES}


def test_panels_tile_the_grid_without_overlaps_or_gaps(dashboard):
    boxes = [panel["gridPos"] for panel in dashboard["panels"]]
    cells = [cell for b in boxes for cell in product(range(b["x"], b["x"] + b["w"]), range(b["y"], b["y"] + b["h"]))]
    height = max(box["y"] + box["h"] for box in boxes)
    assert sorted(cells) == list(product(range(24), range(height)))


def test_a_repeated_panel_has_its_line_to_itself_and_a_variable_to_repeat_over(dashboard):
    for panel in panels_of(dashboard):
        if "repeat" in panel:
            assert panel["gridPos"]["w"] == 24
            assert variables_of(dashboard)[panel["repeat"]]["multi"]


def test_panels_and_their_queries_have_distinct_ids(dashboard):
    assert len({panel["id"] for panel in dashboard["panels"]}) == len(dashboard["panels"])
    for targets in (panel["targets"] for panel in panels_of(dashboard)):
        assert len({target["refId"] for target in targets}) == len(targets)


def test_the_top_row_says_whether_anything_is_wrong(dashboard):
    row, first, *_ = dashboard["panels"]
    assert (row["title"], first["type"]) == ("Is anything wrong?", "stat")


def test_every_panel_is_a_core_one_and_explains_itself(dashboard):
    for panel in panels_of(dashboard):
        defaults = panel["fieldConfig"]["defaults"]
        assert panel["type"] in CORE_PANELS
        assert all([panel["description"], defaults["unit"], defaults["noValue"]]), panel["title"]
        assert panel["type"] != "xychart" or panel["pluginVersion"] == "11.1.0"


def test_every_data_source_is_the_chosen_one_or_grafana(dashboard):
    chosen = {"type": "prometheus", "uid": "${datasource}"}
    variables = variables_of(dashboard)
    assert (variables["datasource"]["type"], variables["datasource"]["query"]) == ("datasource", "prometheus")
    users = [target for panel in panels_of(dashboard) for target in panel["targets"] if not asks_history(target)]
    for panel in panels_of(dashboard):
        # Grafana sends a query to its own data source only if that of the panel is Mixed.
        mixed = {"type": "datasource", "uid": "-- Mixed --"}
        assert panel["datasource"] == (mixed if any(map(asks_history, panel["targets"])) else chosen)
    users += [variable for variable in variables.values() if variable["type"] == "query"]
    assert all(user["datasource"] == chosen for user in users)
    for annotation in dashboard["annotations"]["list"]:
        own = {"type": "grafana", "uid": "-- Grafana --"}
        assert annotation["datasource"] == (chosen if "expr" in annotation else own)


def test_every_variable_is_defined_before_its_use_and_is_used(dashboard):
    known = {*BUILT_IN, "__url_time_range"}
    for name, variable in variables_of(dashboard).items():
        assert referred_to([variable["query"], variable.get("datasource")]) <= known
        known.add(name)
    assert referred_to([dashboard["panels"], dashboard["annotations"], dashboard["links"]]) <= known
    assert {"datasource", "model", "version", "window"} <= variables_of(dashboard).keys()
    assert variables_of(dashboard).keys() <= referred_to([dashboard["panels"], variables_of(dashboard)["model"]])


def test_a_variable_enters_a_query_only_escaped_and_in_a_raw_string(dashboard):
    queries = [*everything_under("expr", dashboard), *everything_under("query", dashboard["templating"])]
    allowed = r"=~`\$\{\w+:regex\}`|`\$\{history:text\}`"
    assert referred_to([re.sub(allowed, "", query) for query in queries]) <= BUILT_IN.keys()


def test_every_panel_links_to_the_page_of_its_model(dashboard):
    for panel in panels_of(dashboard):
        has_one_model = panel.get("repeat") == "model" or not variables_of(dashboard)["model"]["multi"]
        wanted = "${page:raw}/?model=${model:percentencode}" if has_one_model else "${page:raw}/"
        assert [link["url"] for link in panel["links"]] == [wanted]


def test_it_links_to_each_of_the_others(dashboard):
    others = {f"/d/{each['uid']}?${{datasource:queryparam}}" for each in DASHBOARDS.values() if each is not dashboard}
    assert {link["url"] for link in dashboard["links"]} == others
    assert all(link["keepTime"] and "placement" not in link for link in dashboard["links"])


def test_it_shows_the_annotations_that_the_daemon_writes(dashboard):
    of_model = [] if variables_of(dashboard)["model"]["multi"] else ["model:$model"]
    targets = [each["target"] for each in dashboard["annotations"]["list"] if "target" in each and each["enable"]]
    assert [(target["type"], target["matchAny"], target["tags"]) for target in targets] == [
        ("tags", False, ["model-monitor", kind, *of_model]) for kind in ("alert", "version")
    ]
