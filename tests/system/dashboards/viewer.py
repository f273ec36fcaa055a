"""Computes what a dashboard shows at one moment, without drawing it.

Transformations, field options, legends and escaping are Grafana's own code. This module stands in for Grafana's
Prometheus data source: it fills in variables, and turns replies into data frames.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import requests

from dashboards.files import FOLDER
from monitor.export.grafana import HISTORY_NAME
from tests.services.grafana_data import node

DASHBOARDS = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in sorted(FOLDER.glob("*.json"))}
ALL = "$__all"
RANGE_SECONDS, STEP_SECONDS = 300, 5
BUILT_IN = {"__range": f"{RANGE_SECONDS}s", "__interval": f"{STEP_SECONDS}s", "__rate_interval": "20s"}
REFERENCE = re.compile(r"\$\{([a-z_]\w*)(?::(\w+))?\}|\$([a-z_]\w*)")


def panels_of(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]


def asks_history(target):
    return target["datasource"]["uid"] == "${history}"


def placeholder_query(panel):
    """Returns a curve's last query, which gives one invisible point while the curve is empty.

    Other panels give None.
    """
    return panel["targets"][-1] if panel["type"] == "xychart" else None


def placeholder_fields(panel):
    """Returns the names of the invisible point's x and y fields. The name of y is the text in the legend."""
    if not placeholder_query(panel):
        return []
    return [panel["options"]["series"][-1][axis]["matcher"]["options"] for axis in "xy"]


class Grafana:
    """Calls the functions of grafana.cjs."""

    def __init__(self, modules):
        command, env = [node(), Path(__file__).with_name("grafana.cjs")], os.environ | {"NODE_PATH": str(modules)}
        self.process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __call__(self, *call):
        self.process.stdin.write(json.dumps(call).encode() + b"\n")
        self.process.stdin.flush()
        reply = json.loads(self.process.stdout.readline())
        assert "error" not in reply, reply["error"]
        return reply["result"]


class Shown:
    """A panel's fields by name, each with its `values`, `texts`, `colours` and `config`. Times are left out."""

    def __init__(self, frames, unanswered, placeholder=()):
        self.frames, self.unanswered = frames, unanswered
        self._placeholder = dict.fromkeys(placeholder, 0)
        fields = [field for frame in frames for field in frame if field["type"] != "time"]
        self.fields = {field["name"]: field for field in fields}
        assert len(self.fields) == len(fields), [field["name"] for field in fields]

    def __getitem__(self, name):
        return self.fields[name]["values"]

    def rows(self, *names, of="values"):
        assert len(self.frames) == 1
        return list(zip(*(self.fields[name][of] for name in names or self.fields), strict=True))

    @property
    def latest(self):
        return {name: field["values"][-1] for name, field in self.fields.items() if field["values"]}

    @property
    def visible(self):
        """Returns `latest`, or nothing if `latest` is only a curve's invisible point."""
        return {} if self.latest == self._placeholder else self.latest

    @property
    def status(self):
        """The text and the colour of a stat's one number."""
        (field,) = self.fields.values()
        return (*field["texts"], *field["colours"])


class Viewer:
    """Shows one dashboard at one time. A variable that is not in `chosen` has its default value.

    `history` is the daemon behind the second data source. Without one, Grafana falls back on the Prometheus.
    """

    def __init__(self, grafana, prometheus, time, name, history=None, **chosen):
        self._grafana, self._prometheus, self._time = grafana, prometheus, time
        self._history = (HISTORY_NAME, f"{history.url}/prometheus") if history else ("Prometheus", prometheus.url)
        self.dashboard = DASHBOARDS[name]
        self.options, self.values = {}, {}
        for variable in self.dashboard["templating"]["list"]:
            if variable["type"] != "datasource":
                name = variable["name"]
                self.options[name] = options = self._options(variable)
                self.values[name] = chosen.get(name) or variable.get("current", {}).get("value") or [*options, ""][0]
        assert all(value in self.options[name] for name, value in chosen.items()), (chosen, self.options)

    def panel(self, title, empty_frames=True, **repeated):
        """Returns what the panel with this title shows.

        Without `empty_frames`, a query with no result gives no frame at all, as in some versions of Grafana.
        """
        (panel,) = (panel for panel in panels_of(self.dashboard) if panel["title"] == title)
        if over := panel.get("repeat"):
            repeated.setdefault(over, [*self.options[over], ""][0] if self.values[over] == ALL else self.values[over])
        replies = [
            (each, self.ask(each["expr"], each.get("instant"), asks_history(each), **repeated))
            for each in panel["targets"]
        ]
        unanswered = [target["refId"] for target, reply in replies if not reply]
        replies = [(target, reply) for target, reply in replies if reply or empty_frames]
        frames = []
        for target, reply in replies:
            if target.get("format") == "table":
                frames.append(_table(target, reply, f"Value #{target['refId']}" if len(replies) > 1 else "Value"))
            else:
                frames += [self._line(target, found) for found in reply]
        return Shown(self._grafana("prepare", panel, frames), unanswered, placeholder_fields(panel))

    def ask(self, expr, instant, of_history=False, **repeated):
        url = self._history[1] if of_history else self._prometheus.url
        query = REFERENCE.sub(lambda found: self._fill(found, self.values | repeated), expr)
        span = {"start": self._time - RANGE_SECONDS, "end": self._time, "step": STEP_SECONDS}
        route, when = ("query", {"time": self._time}) if instant else ("query_range", span)
        reply = requests.post(f"{url}/api/v1/{route}", {"query": query, **when}, timeout=30).json()
        assert reply["status"] == "success", (query, reply)
        return reply["data"]["result"]

    def _fill(self, reference, values):
        name = reference[1] or reference[3]
        if name in BUILT_IN:
            return BUILT_IN[name]
        if reference[0] == "${history:text}":
            return self._history[0]
        assert reference[2] == "regex"
        if values[name] != ALL:
            return self._grafana("escape", [values[name]])[0]
        (variable,) = (each for each in self.dashboard["templating"]["list"] if each["name"] == name)
        return variable.get("allValue") or f"({'|'.join(self._grafana('escape', self.options[name]))})"

    def _options(self, variable):
        if variable["type"] == "custom":
            return variable["query"].split(",")
        texts = [
            "{" + ",".join(f'{name}="{text}"' for name, text in found["metric"].items()) + f"}} {found['value'][1]} 0"
            for found in self.ask(re.fullmatch(r"query_result\((.+)\)", variable["query"])[1], instant=True)
        ]
        options = self._grafana("extract", variable["regex"], texts)
        return sorted(options) if variable["sort"] else options

    def _line(self, target, found):
        times, values = zip(*(found.get("values") or [found["value"]]), strict=True)
        name = self._grafana("legend", target.get("legendFormat", "Value"), found["metric"])
        value = _field("Value", "number", [float(value) for value in values]) | {"config": {"displayNameFromDS": name}}
        return {"refId": target["refId"], "fields": [_field("Time", "time", [1000 * at for at in times]), value]}


def _table(target, reply, value):
    """Return the series in the reverse of Prometheus's order, which no panel may rely on."""
    reply = reply[::-1]
    labels = dict.fromkeys(label for found in reply for label in sorted(found["metric"]))
    fields = [_field("Time", "time", [1000 * found["value"][0] for found in reply])]
    fields += [_field(label, "string", [found["metric"].get(label, "") for found in reply]) for label in labels]
    fields += [_field(value, "number", [float(found["value"][1]) for found in reply])]
    return {"refId": target["refId"], "fields": fields}


def _field(name, kind, values):
    return {"name": name, "type": kind, "values": values, "config": {}}
