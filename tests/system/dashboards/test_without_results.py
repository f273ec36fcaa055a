"""What panels show in cases that the demo lacks. A real Prometheus is loaded with a few made-up series."""

import pytest
import yaml

from tests.services.prometheus import CONFIG, Prometheus
from tests.system.dashboards.viewer import DASHBOARDS, Viewer, panels_of
from tests.system.deploy.tools import check

END = 1_700_000_000 // 7200 * 7200 + 3600
CURVES = ("ROC curve", "Precision-recall curve", "Calibration curve")
DECIDED = {
    "gain": ("b", {"b": "better", "c": "worse"}),
    "loss": ("a", {"b": "worse", "c": "worse"}),
    "over budget": ("b", {"c": "worse"}),
}
"""Each experiment's winner, and the comparisons that it exports. The arms are the control a, and b and c."""


def samples(age):
    """A multiclass model that reads KServe's logger. Its experiment `skewed` was found to be invalid a minute ago."""
    yield 'lone_halves_total{model="m",half="request"}', 2 * (240 - age)
    yield 'kserve_refusals_total{code="503"}', 3 * (240 - age)
    for name, (winner, verdicts) in DECIDED.items():
        of = f'model="m",experiment="{name}"'
        yield f'experiment_verdict{{{of},verdict="winner"}}', 1
        yield f'experiment_verdict{{{of},verdict="running"}}', 0
        yield f'experiment_winner{{{of},arm="{winner}"}}', 1
        yield from ((f'experiment_predictions{{{of},arm="{arm}"}}', 100) for arm in "abc")
        for arm, verdict in verdicts.items():
            yield f'experiment_metric_verdict{{{of},arm="{arm}",metric="f1",role="decides",verdict="{verdict}"}}', 1
    yield 'model_info{model="m",task="multiclass"}', 1
    yield 'window_predictions{model="m",version="a",window="1h",basis="provisional"}', 100
    for name, is_invalid in {"sound": False, "skewed": age < 60}.items():
        of = f'model="m",experiment="{name}"'
        yield f'experiment_verdict{{{of},verdict="invalid"}}', int(is_invalid)
        for role in ("decides", "guardrail"):
            arm = f'{of},arm="b",metric="{role}",role="{role}"'
            yield from ((f"experiment_{key}{{{arm}}}", 0.2) for key in ("difference", "relative"))
            yield f'experiment_metric_verdict{{{arm},verdict="{"invalid" if name == "skewed" else "better"}"}}', 1
            if not is_invalid:
                yield from ((f"experiment_{key}{{{arm}}}", 0.1) for key in ("low", "high", "relative_low"))


@pytest.fixture(scope="module")
def open_dashboard(grafana, promtool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    lines = (f"model_monitor_{key} {value} {END - age}\n" for age in range(240, -1, -10) for key, value in samples(age))
    (folder / "history").write_text("".join(lines) + "# EOF\n")
    check(promtool, "tsdb", "create-blocks-from", "openmetrics", folder / "history", folder / "data")
    prometheus = Prometheus(folder, "127.0.0.1:1")
    (folder / CONFIG.name).write_text(yaml.safe_dump({}))
    prometheus.process.start()
    yield lambda name, **chosen: Viewer(grafana, prometheus, END, name, **chosen)
    prometheus.process.kill()


@pytest.mark.parametrize("empty_frames", [True, False])
@pytest.mark.parametrize("title", CURVES)
def test_a_curve_without_points_says_what_it_needs(open_dashboard, title, empty_frames):
    """An xychart draws each series whose x and y it finds, under the name of y. With none, it shows "Err"."""
    (panel,) = (each for each in panels_of(DASHBOARDS["classification"]) if each["title"] == title)
    shown = open_dashboard("classification").panel(title, empty_frames)
    series = [[each[axis]["matcher"]["options"] for axis in "xy"] for each in panel["options"]["series"]]
    drawn = [y for x, y in series if {x, y} <= shown.fields.keys()]
    assert drawn == [
        "Needs a binary model with scores, and labels in this window: 500 if the daemon has over 50 models"
    ]
    assert shown.fields[drawn[0]]["config"]["color"]["fixedColor"] == "transparent"


def test_an_invalid_experiment_shows_no_verdict_and_no_earlier_interval(open_dashboard):
    sound, skewed = (open_dashboard("experiments", experiment=name) for name in ("sound", "skewed"))
    for title in ("$version minus the control", "Guardrails", "Guardrails broken"):
        assert (bool(sound.panel(title).latest), skewed.panel(title).latest) == (True, {}), title
    assert skewed.panel("Each challenger against the control").rows("Verdict", of="texts") == [("Invalid",)] * 2


def test_the_verdict_says_which_side_has_won(open_dashboard, grafana):
    shown = {name: open_dashboard("experiments", experiment=name).panel("Verdict").status for name in DECIDED}
    assert shown["gain"] == ("Challenger wins", grafana("colour", "green"))
    assert shown["loss"] == ("Control wins", grafana("colour", "orange"))
    assert shown["over budget"][0] == "See Winning arm"


def test_the_kserve_panel_shows_unpaired_and_refused_events_per_second(open_dashboard):
    shown = open_dashboard("health").panel("Unpaired and refused KServe events")
    assert shown.latest == pytest.approx({"m unpaired requests": 2, "refused with HTTP 503": 3})


@pytest.mark.parametrize("name", DASHBOARDS)
def test_a_dashboard_opens_on_the_default_data_source(name):
    (variable,) = (each for each in DASHBOARDS[name]["templating"]["list"] if each["name"] == "datasource")
    assert [variable["current"][key] for key in ("text", "value")] == ["default", "default"]
