"""The one screen that `replay` and `report` print by default."""

import io
import json
import re
import shlex

import pytest
import yaml
from rich.console import Console

from monitor.config.load import load
from monitor.core.times import HOUR
from monitor.export.terminal.context import Context, narrowed
from monitor.export.terminal.overview import overview
from monitor.runtime.replay.run import replay
from tests.driver import START, printed

LIMITED = {
    "task": "binary",
    "alerts": [{"metric": "recall", "below": 0.6, "severity": "warning"}],
    "labels": {"mature_after": "1m"},
}
MODELS = {"good": LIMITED, "unused": LIMITED, "bad": LIMITED, "unlabelled": {"task": "binary"}}


def shown(report, context=None, width=100):
    console = Console(file=io.StringIO(), width=width)
    console.print(overview(report, context or Context()), crop=False)
    return console.file.getvalue()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """`good` finds 3 in 4 of its positives, and `bad` finds 1 in 4."""
    folder = tmp_path_factory.mktemp("overview")
    events = [
        {"model": name, "id": at, "ts": START + at * HOUR // 200, "score": 0.9 if at % 4 < found else 0.1} | label
        for name, found, label in [("good", 3, {"label": 1}), ("bad", 1, {"label": 1}), ("unlabelled", 1, {})]
        for at in range(400)
    ]
    events.append({"model": "good", "id": "wrong", "ts": START, "score": "high"})
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, events)))
    (folder / "late.jsonl").write_text(json.dumps({"model": "good", "id": "none", "ts": START + HOUR, "label": 1}))
    (folder / "monitor.yml").write_text(yaml.safe_dump({"models": MODELS}, sort_keys=False))
    return replay(load(folder / "monitor.yml").models, [folder / "rows.jsonl"], [folder / "late.jsonl"])


def test_a_fleet_has_its_incident_and_then_a_line_for_each_model_with_the_troubled_first(report):
    text = shown(report)
    assert text.startswith("1 incident firing.\nWarning on bad, firing since ")
    lines = re.findall(r"(?m)^(good|bad|unused|unlabelled) +(\w+(?: \w+)?)  ", text)
    assert lines[:3] == [("bad", "warning"), ("unused", "no data"), ("unlabelled", "no labels")]
    assert [name for name, _ in lines[3:]] == ["good"]
    assert "--model NAME" in text.splitlines()[-1]


@pytest.mark.parametrize("width", [80, 100])
def test_one_model_has_its_figures_and_then_its_warnings_on_one_screen(report, width):
    text = shown(*narrowed(report, Context(), "good"), width)
    lines = text.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= width
    expected = [r"^No alert is firing", r"^recall +0\.7500 +0\.7053 to 0\.7899", "1 bad_score", "1 outcome waits"]
    assert [part for part in expected if not re.search(part, text, re.MULTILINE)] == [], text
    positions = [re.search(part, text, re.MULTILINE).start() for part in expected]
    assert positions == sorted(positions)
    assert ("bad:" in text, "--full" in lines[-1]) == (False, True)


def test_the_command_for_the_worst_rows_can_be_pasted_whatever_the_slice_holds(report):
    value = "[red]it's $HOME; and more"
    found = {"where": {"shop": value}, "value": 0.1, "usual": 0.8, "share": 1, "traffic": 0.2, "usual_traffic": 0.2}
    (alert,) = report["alerts"]
    text = shown(report | {"alerts": [alert | {"slices": [found]}]}, Context(url="http://127.0.0.1:9"), width=80)
    words = shlex.split(re.search("Worst rows: (.*)", text)[1])
    assert words[:5] == ["model-monitor", "rows", "bad", "--where", f"shop={value}"]
    assert words[-2:] == ["--url", "http://127.0.0.1:9"]


def test_an_example_id_of_several_fields_is_shown_in_parts(report):
    (alert,) = report["alerts"]
    text = printed(report | {"alerts": [alert | {"examples": ["c-55\x1f2026-01-11", "t-1"]}]}, width=200)
    assert "Example ids: (c-55, 2026-01-11), t-1" in text


@pytest.mark.parametrize(("found", "is_worse"), [(10, True), (29, False)])
def test_a_version_that_is_clearly_worse_is_named(tmp_path, found, is_worse):
    """Of 40 positives, `old` finds 30 and `new` finds `found`."""
    events = [
        {"id": at, "version": version, "ts": START + at * HOUR // 40, "score": 0.9 if at < hits else 0.1}
        | {"label": int(at < 40)}
        for version, hits in [("old", 30), ("new", found)]
        for at in range(200)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, events)))
    (tmp_path / "monitor.yml").write_text("models: {m: {task: binary, labels: {mature_after: 1m}}}")
    text = shown(replay(load(tmp_path / "monitor.yml").models, [tmp_path / "rows.jsonl"], []))
    assert re.findall(r"Worse than version (\w+): auc differs by -0\.2", text) == ["old"] * is_worse
    assert ("Worse than version" in text) == is_worse


def test_many_incidents_are_counted_and_the_firing_one_stays_first(report):
    (alert,) = report["alerts"]
    ended = [alert | {"id": str(at), "incident": str(at), "ended": alert["started"]} for at in range(30)]
    text = shown(report | {"alerts": [*(each | {"severity": "critical"} for each in ended), alert]})
    assert text.startswith("1 incident firing. 30 incidents ended earlier.\nWarning on bad, firing since ")
    assert (text.count("Critical on bad"), "And 23 more incidents" in text) == (7, True)


def test_an_incident_dates_its_leading_alert_if_another_alert_began_it(report):
    (limit,) = report["alerts"]
    drop = limit | {"name": "MetricDrop", "id": "drop", "severity": "critical", "started": "2030-01-01T00:00:00Z"}
    in_segment = drop | {"id": "segment", "segment": {"plan": "starter"}}
    text = " ".join(shown(report | {"alerts": [limit, drop, in_segment]}).split())
    assert "It began with MetricThreshold (warning). MetricDrop followed at 2030-01-01T00:00:00Z." in text
    assert "MetricDrop (recall in plan=starter)" in text
    assert "It began" not in shown(report)


def test_labels_are_not_called_complete_while_they_are_missing(report):
    one, context = narrowed(report, Context(), "good")
    assert "Labels are complete up to" in shown(one, context)
    model = one["models"]["good"]
    on_hold = model | {"versions": {name: version | {"held": True} for name, version in model["versions"].items()}}
    text = " ".join(shown(one | {"models": {"good": on_hold}}, context).split())
    assert ("Labels are complete" in text, "but many are missing" in text) == (False, True)
    young = on_hold | {"versions": {name: each | {"mature": None} for name, each in on_hold["versions"].items()}}
    assert "missing" not in shown(one | {"models": {"good": young}}, context)
