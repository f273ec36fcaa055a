"""What can be known of the dashboards without a Grafana to draw them."""

from itertools import product

import pytest
import yaml

from dashboards.files import FOLDER, rendered
from tests.deploy.queries import committed_dashboards, dashboard_queries
from tests.deploy.tools import check


@pytest.fixture(params=committed_dashboards(), ids=lambda dashboard: dashboard["uid"])
def panels(request):
    return request.param["panels"]


def test_the_committed_json_is_current():
    committed = {path: path.read_text(encoding="utf-8") for path in FOLDER.glob("*.json")}
    assert committed == rendered(), "run: make dashboards"


def test_panels_tile_the_grid_without_overlaps_or_gaps(panels):
    boxes = [panel["gridPos"] for panel in panels]
    cells = [cell for b in boxes for cell in product(range(b["x"], b["x"] + b["w"]), range(b["y"], b["y"] + b["h"]))]
    height = max(box["y"] + box["h"] for box in boxes)
    assert sorted(cells) == list(product(range(24), range(height)))


def test_panels_and_their_queries_have_distinct_ids(panels):
    assert len({panel["id"] for panel in panels}) == len(panels)
    for targets in (panel.get("targets", []) for panel in panels):
        assert len({target["refId"] for target in targets}) == len(targets)


def test_every_panel_explains_itself_and_uses_the_chosen_data_source(panels):
    for panel in panels:
        if panel["type"] != "row":
            assert panel["description"], panel["title"]
            assert {"unit", "noValue"} <= panel["fieldConfig"]["defaults"].keys(), panel["title"]
            assert panel["datasource"]["uid"] == "${datasource}", panel["title"]


def test_every_query_is_valid_promql(promtool, tmp_path):
    rules = [{"record": f"query_{number}", "expr": expr} for number, (_, expr) in enumerate(dashboard_queries())]
    assert rules
    (tmp_path / "queries.yml").write_text(yaml.safe_dump({"groups": [{"name": "dashboards", "rules": rules}]}))
    check(promtool, "check", "rules", tmp_path / "queries.yml")
