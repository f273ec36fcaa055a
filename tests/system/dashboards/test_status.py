"""What the Overview, Drift, Experiments and Monitor health dashboards show, against the daemons' reports."""

import pytest

from tests.system.dashboards import awkward
from tests.system.dashboards.viewer import DASHBOARDS

WINDOW = "1m"


@pytest.fixture
def colours(grafana):
    return {name: grafana("colour", name) for name in ("green", "orange", "red", "blue")}


def firing(moment):
    return [alert for report in (moment.report, moment.other) for alert in report["alerts"] if not alert["ended"]]


def test_each_model_has_its_state_and_the_worst_come_first(view, moment, colours):
    viewer = view("overview")
    table = viewer.panel("Models")
    states = dict(zip(table["Model"], table.rows("State", of="texts"), strict=True))
    assert states.keys() == {*moment.report["models"], *moment.other["models"]}
    wanted = {"fraud": "Critical alert", "eta": "Warning", "silent": "No traffic", "unlabelled": "Labels missing"}
    wanted |= {"patient": "No mature labels"}
    wanted |= {"scoreless": "Baseline incomplete", "delivery": "No alert", "picks": "No alert"}
    assert {model: states[model][0] for model in wanted} == wanted
    assert table["State"] == sorted(table["State"], reverse=True)
    painted = dict(zip(table["Model"], table.fields["State"]["colours"], strict=True))
    assert [painted[name] for name in ("fraud", "eta", "picks")] == [colours[c] for c in ("red", "orange", "green")]

    alerting_models = [alert["model"] for alert in firing(moment) if alert["severity"] != "info"]
    assert dict(table.rows("Model", "Firing alerts")) == {model: alerting_models.count(model) for model in states}
    assert viewer.panel("Firing alerts").status == (str(len(alerting_models)), colours["red"])
    assert viewer.panel("Worst state").status == ("Critical alert", colours["red"])
    assert view("regression", model="delivery").panel("Firing alerts").status == ("0", colours["green"])


def test_a_tag_narrows_the_overview(view):
    assert view("overview", tag="team=a (b|c)").panel("Models")["Model"] == ["timid"]


def test_coverage_is_pooled_over_versions_and_blank_without_the_window(view, moment):
    table = view("overview", window=WINDOW).panel("Models")
    windows = [version["windows"][WINDOW] for version in moment.report["models"]["picks"]["versions"].values()]
    labelled, predictions = (sum(window[key] for window in windows) for key in ("labelled", "predictions"))
    assert dict(table.rows("Model", "Label coverage"))["picks"] == labelled / predictions
    assert dict(table.rows("Model", "Label coverage", of="texts"))["eta"] == "-"


def test_each_model_links_to_a_dashboard_that_offers_it(view):
    table = view("overview").panel("Models")
    (link,) = table.fields["Details"]["config"]["links"]
    for model, details in table.rows("Model", "Details"):
        path, _, query = link["url"].replace("${__data.fields.Details}", details).partition("?")
        (name,) = (name for name, dashboard in DASHBOARDS.items() if path == f"/d/{dashboard['uid']}")
        assert "var-model=${__data.fields.Model:percentencode}" in query.split("&")
        assert model in view(name).options["model"]
    assert dict(table.rows("Model", "Details"))["tickets"] == "classification"


def test_the_alerts_are_listed_with_the_critical_ones_first(view, moment):
    table = view("overview").panel("What is firing")
    rows = table.rows("Model", "Alert", "Severity", "Metric", "Feature")
    assert sorted(row for row in rows if row[1] != "None") == sorted(
        (each["model"], each["name"], each["severity"], each["metric"] or "", each["feature"] or "")
        for each in firing(moment)
    )
    assert list(dict.fromkeys(table["Severity"])) == ["critical", "warning", "info", "none"]
    assert view("regression", model="delivery").panel("What is firing").rows() == [("None", "none", "delivery")]


def test_the_main_metric_against_its_baseline(view, moment):
    wanted = []
    main = {"delivery": "pinball", "fraud": "auc", "loans": "auc", "picks": "ndcg_at_5", "tickets": "accuracy"}
    for model, metric in main.items():
        for name, version in sorted(moment.report["models"][model]["versions"].items()):
            window, usual = version["windows"][WINDOW], version["watched"][WINDOW][metric]["baseline"]
            value, low, high = (window["metrics"][metric][key] for key in ("value", "low", "high"))
            wanted.append((model, name, metric, value, low, high, usual, value - usual, window["labelled"]))
    assert view("overview", window=WINDOW).panel("Main metric").rows() == wanted


def test_the_main_metric_is_the_configured_one_or_the_first_that_is_defined(view):
    found = dict(view("overview", window="10m").panel("Main metric").rows("Model", "Metric"))
    by_task = {awkward.NAME: "accuracy", "timid": "auc", "shelf": "ndcg_at_10"}
    assert found == by_task | {"eta": "mae", "scoreless": "f1", "tips": "tip"}


def test_drift_is_ranked_against_the_limit(view, moment, colours):
    (version,) = moment.report["models"]["fraud"]["versions"].values()
    fields = {("feature", name): found for name, found in version["drift"].items()}
    fields |= {(of, ""): version[f"{of}_drift"] for of in ("prediction", "label")}
    ranked = sorted(fields.items(), key=lambda each: -each[1]["distance"] / each[1]["limit"])
    viewer = view("drift", model="fraud")
    table = viewer.panel("Fields ranked by drift")
    assert table.rows("Kind", "Feature", "Distance", "Limit", "PSI", "KS") == [
        (*name, *(found[key] for key in ("distance", "limit", "psi", "ks"))) for name, found in ranked
    ]
    painted = [colours["red" if found["drifted"] else "green"] for _, found in ranked]
    assert table.fields["Distance / limit"]["colours"] == painted
    assert viewer.options["feature"] == [name for (of, name), _ in ranked if of == "feature"]
    drifted = sum(found["drifted"] for found in version["drift"].values())
    assert viewer.panel("Drifted features").status == (str(drifted), colours["orange"])


def test_distributions_and_missing_rates_against_the_baseline(view, moment):
    (version,) = moment.report["models"]["fraud"]["versions"].values()

    def bins(found):
        return [(each["name"], each["share"], each["baseline"]) for each in found["bins"]]

    for feature, found in version["drift"].items():
        viewer = view("drift", model="fraud", feature=feature)
        assert viewer.panel("Distribution of $feature").rows() == bins(found)
    assert viewer.panel("Distribution of predictions").rows() == bins(version["prediction_drift"])
    assert viewer.panel("Distribution of labels").rows() == bins(version["label_drift"])
    missing = viewer.panel("Missing rates")
    assert missing["Now"] == sorted(missing["Now"], reverse=True)
    assert sorted(missing.rows()) == sorted(
        (name, found["missing_rate"], found["baseline_missing_rate"]) for name, found in version["drift"].items()
    )


@pytest.mark.parametrize("empty_frames", [True, False])
def test_a_column_keeps_its_heading_when_the_others_have_no_data(view, empty_frames):
    viewer = view("drift", model="eta")
    assert viewer.panel("Missing rates", empty_frames).rows("feature", "Now") == [("km", 0.25)]
    assert viewer.panel("Drifted features", empty_frames).latest == {}


def test_a_decided_experiment(view, moment, colours):
    result, viewer = moment.report["experiments"]["picks-v2"], view("experiments", model="picks")
    good = {
        "Verdict": "Challenger wins",
        "Guardrails broken": "0",
        "Sample ratio": "As planned",
        "Time left": "Decided",
    }
    assert {title: viewer.panel(title).status for title in good} == {
        title: (text, colours["green"]) for title, text in good.items()
    }
    assert viewer.panel("Winning arm")["arm"] == [result["winner"]] == ["v2"]

    table, compared = viewer.panel("Each challenger against the control"), result["arms"]["v2"]
    keys = ("control", "value", "difference", "low", "high", "relative", "p", "n")
    assert [row[4:] for row in table.rows()] == [tuple(found[key] for key in keys) for found in compared.values()]
    assert table.rows("Metric", "Role", "Verdict", of="texts") == [
        (metric, role, compared[metric]["verdict"].capitalize())
        for metric, role in zip(result["metrics"], ("decides", "guardrail"), strict=True)
    ]
    first, guardrail = compared.values()
    assert viewer.panel("$version minus the control").latest == {key: first[key] for key in keys[2:5]}
    assert viewer.panel("Guardrails").latest == {
        f"v2 revenue {end}".strip(): guardrail[f"relative_{end}".strip("_")] for end in ("", "low", "high")
    }
    units = {arm: traffic["units"] for arm, traffic in sorted(result["traffic"].items())}
    assert viewer.panel("Arms").rows("Arm", "Units", "Share", "Planned") == [
        (arm, count, count / sum(units.values()), 0.5) for arm, count in units.items()
    ]


def test_an_invalid_experiment(view, colours):
    viewer = view("experiments", model="shelf")
    assert viewer.panel("Verdict").status == ("Invalid", colours["red"])
    assert viewer.panel("Sample ratio").status == ("Mismatch", colours["red"])
    assert viewer.panel("Winning arm")["arm"] == ["None"]
    assert viewer.panel("Guardrails broken").latest == {}
    assert viewer.panel("Arms").rows("Share", "Planned", of="texts") == [("50.0%", "90.0%"), ("50.0%", "10.0%")]


def test_the_monitors_health(view, moment, colours):
    viewer = view("health")
    assert [viewer.panel(title).status for title in ("Monitor", "Kafka")] == [("Up", colours["green"])] * 2
    assert viewer.panel("Backlog").status == ("0", colours["green"])
    assert viewer.panel("Undelivered notifications").status[1] == colours["red"]
    assert len(viewer.panel("Lag by partition").fields) == 3
    assert viewer.panel("Reject reasons").rows() == list(moment.other["events"]["rejected_by_reason"].items())
    delays = viewer.panel("Label delay").latest
    assert all(delays[name] == model["mature_after_seconds"] for name, model in moment.report["models"].items())
    assert viewer.panel("Events by status").latest["accepted"] > 0
    assert all(viewer.panel("Delivery failures").latest.values())
