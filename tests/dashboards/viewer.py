"""The dashboards' queries, in a form that Prometheus accepts."""

import json
import re
from pathlib import Path
from string import Template

FOLDER = Path(__file__).resolve().parents[2] / "dashboards" / "json"

RATE_INTERVAL = "1m"


def committed_dashboards() -> list[dict]:
    return [json.loads(path.read_text(encoding="utf-8")) for path in sorted(FOLDER.glob("*.json"))]


def dashboard_queries() -> list[tuple[str, str]]:
    """(panel or variable title, PromQL) for every query, with each variable set to match any value."""
    queries = []
    for dashboard in committed_dashboards():
        variables = dashboard["templating"]["list"]
        written = [(v["label"], _as_promql(v["query"])) for v in variables if v["type"] == "query"]
        written += [(p["title"], target["expr"]) for p in dashboard["panels"] for target in p.get("targets", [])]
        values = {variable["name"]: ".*" for variable in variables} | {"__rate_interval": RATE_INTERVAL}
        queries += [(title, Template(expr).substitute(values)) for title, expr in written]
    return queries


def _as_promql(variable_query: str) -> str:
    """A query that returns data exactly when Grafana's `label_values(series, label)` has something to offer."""
    series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable_query).groups()
    return f"count by ({label}) ({series}) unless on ({label}) vector(0)"
