"""What the dashboards of the three kinds of model show, against the daemon's report of the same moment."""

import pytest

from monitor.export.format import bin_range
from tests.system.dashboards import awkward

WINDOW = "1m"
KEYS = {"mature": "windows", "provisional": "provisional"}


@pytest.fixture(params=KEYS)
def basis(request):
    return request.param


@pytest.fixture
def shown(view, moment, basis):
    """`shown(dashboard, model)` gives a viewer of the model's busiest version, and the report's window for it."""

    def of(name, model):
        viewer = view(name, model=model, window=WINDOW, basis=basis)
        version = moment.report["models"][model]["versions"][viewer.values["version"]]
        return viewer, version[KEYS[basis]][WINDOW], version

    return of


def matrix_of(panel):
    classes, *_ = panel.fields.values()
    assert classes["texts"] == list(panel.fields)[1:], "the diagonal is scrambled"
    return {
        (actual, served): panel[served][at] for at, actual in enumerate(classes["texts"]) for served in classes["texts"]
    }


def reported_matrix(window):
    classes, counts = window["confusion"]["classes"], window["confusion"]["counts"]
    return {(actual, served): counts[i][j] for i, actual in enumerate(classes) for j, served in enumerate(classes)}


@pytest.mark.parametrize("model", ["fraud", "tickets"])
def test_the_confusion_matrix(shown, model):
    viewer, window, _ = shown("classification", model)
    assert matrix_of(viewer.panel("Confusion matrix")) == reported_matrix(window)
    assert viewer.panel("Labelled cases").latest == {"Value": window["labelled"]}


def test_the_curves(shown):
    viewer, window, _ = shown("classification", "fraud")
    points = window["curve"]
    assert viewer.panel("ROC curve").rows("False positive rate", "Recall", "Chance", "Threshold") == [
        (each["false_positive_rate"], each["recall"], each["false_positive_rate"], each["threshold"]) for each in points
    ]
    assert viewer.panel("Precision-recall curve").rows("Recall", "Precision") == [
        (each["recall"], each["precision"]) for each in points if each["precision"] is not None
    ]
    assert viewer.panel("Calibration curve").rows("Mean score", "Positive rate", "Cases") == [
        (each["mean_score"], each["positive_rate"]["value"], each["positive_rate"]["n"])
        for each in window["calibration"]
    ]


def test_the_threshold_table(shown):
    viewer, window, _ = shown("classification", "fraud")
    table = viewer.panel("Thresholds")
    keys = ("tp", "fp", "fn", "tn", "accuracy", "precision", "recall", "specificity", "f1")
    assert table.rows() == [(f"{row['threshold']:.2f}", *(row[key] for key in keys)) for row in window["thresholds"]]


def test_an_undefined_cell_has_a_dash(view):
    texts = (
        view("classification", model="timid").panel("Thresholds").rows("Threshold", "Precision", "Recall", of="texts")
    )
    assert (texts[0], texts[-1]) == (("0.00", "50.0%", "100.0%"), ("1.00", "-", "0.0%"))


def test_the_classes_and_their_mistakes(shown):
    viewer, window, _ = shown("classification", "tickets")
    classes = [
        (name, found["actual"], *(found["metrics"][key]["value"] for key in ("precision", "recall", "f1", "auc")))
        for name, found in window["by_class"].items()
    ]
    assert viewer.panel("Classes").rows() == sorted(classes, key=lambda row: (row[4], row[0]))
    mistakes = [(each["actual"], each["predicted"], each["count"]) for each in window["most_confused"]]
    assert viewer.panel("Commonest mistakes").rows() == sorted(mistakes, key=lambda row: (-row[2], row))


@pytest.mark.parametrize(
    ("name", "model"), [("classification", "fraud"), ("classification", "tickets"), ("regression", "delivery")]
)
def test_every_metric_and_a_baseline_only_beside_the_mature_window(shown, basis, name, model):
    viewer, window, version = shown(name, model)
    watched = version["watched"][WINDOW] if basis == "mature" else {}
    assert {row[0]: row[1:] for row in viewer.panel("Every metric").rows()} == {
        metric: (
            *(figure[key] for key in ("value", "low", "high")),
            *(watched.get(metric, {}).get(key) for key in ("baseline", "detectable_drop")),
            figure.get("trivial", {}).get("value"),
        )
        for metric, figure in window["metrics"].items()
    }


def test_a_graph_has_each_basis_the_interval_and_the_baseline(view, moment):
    (version,) = moment.report["models"]["fraud"]["versions"].values()
    mature = version["windows"][WINDOW]["metrics"]["recall"]
    graph = view("classification", model="fraud", window=WINDOW).panel("Recall")
    assert graph.latest == {
        "mature": mature["value"],
        "low": mature["low"],
        "high": mature["high"],
        "provisional": version["provisional"][WINDOW]["metrics"]["recall"]["value"],
        "estimated": version["estimated"][WINDOW]["metrics"]["recall"]["value"],
        "baseline": version["watched"][WINDOW]["recall"]["baseline"],
    }
    styles = {name: field["config"].get("custom", {}) for name, field in graph.fields.items()}
    assert {name for name, style in styles.items() if "lineStyle" in style} == {"provisional", "estimated", "baseline"}
    assert styles["high"]["fillBelowTo"] == "low"


@pytest.mark.parametrize(
    ("name", "model", "title", "sign"), [("classification", "fraud", "AUC", 1), ("regression", "delivery", "MAE", -1)]
)
def test_the_worst_segments_come_first(shown, basis, name, model, title, sign):
    viewer, window, version = shown(name, model)
    metric = title.lower()
    rows = [
        (field, value, found["metrics"][metric]["value"], window["metrics"][metric]["value"], found["labelled"])
        for field, values in version["segments"].items()
        for value, periods in values.items()
        for found in [periods[KEYS[basis]][WINDOW]]
    ]
    table = viewer.panel(f"Worst segments by {title}")
    assert [row[1:] for row in table.rows()] == sorted(rows, key=lambda row: sign * row[2])


def test_histograms_keep_the_order_of_their_bins(shown):
    viewer, window, _ = shown("regression", "delivery")
    for title, name in {"Error histogram": "error", "Relative error histogram": "relative_error"}.items():
        assert viewer.panel(title).rows() == [(bin_range(each), each["count"]) for each in window["histograms"][name]]
    viewer, window, _ = shown("classification", "fraud")
    both = zip(*(window["histograms"][f"score_of_{name}"] for name in ("negatives", "positives")), strict=True)
    assert viewer.panel("Scores by class").rows() == [(bin_range(no), no["count"], yes["count"]) for no, yes in both]


def test_the_error_quantiles(shown, basis):
    viewer, window, _ = shown("regression", "delivery")
    wanted = {f"abs_error_p{p} {basis}": window["metrics"][f"abs_error_p{p}"]["value"] for p in (50, 90, 99)}
    assert wanted.items() <= viewer.panel("Error quantiles").latest.items()


def test_ranking_metrics_by_k_and_business_values(view, moment, basis):
    viewer = view("ranking", model="picks", window=WINDOW, basis=basis)
    versions = moment.report["models"]["picks"]["versions"]
    metrics = {name: versions[name][KEYS[basis]][WINDOW]["metrics"] for name in ("v1", "v2")}
    stems = ("precision", "recall", "ndcg", "map", "mrr", "hit_rate")
    assert viewer.panel("Each metric by k").rows() == [
        (k, name, *(found[f"{stem}_at_{k}"]["value"] for stem in stems))
        for k in (3, 5)
        for name, found in metrics.items()
    ]
    assert viewer.panel("Business values").rows("Business value", "Version", "Mean", "Low", "High") == [
        ("revenue", name, *(found["revenue"][key] for key in ("value", "low", "high")))
        for name, found in metrics.items()
    ]
    watched, ndcg, revenue = versions["v1"]["watched"][WINDOW], viewer.panel("NDCG at k"), viewer.panel("Mean $value")
    assert ndcg.latest[f"v2 k=3 {basis}"] == metrics["v2"]["ndcg_at_3"]["value"]
    assert ndcg.latest["v1 k=5 baseline"] == watched["ndcg_at_5"]["baseline"]
    assert revenue.latest[f"v2 {basis}"] == metrics["v2"]["revenue"]["value"]
    assert revenue.latest["v1 baseline"] == watched["revenue"]["baseline"]


def test_each_dashboard_offers_its_own_models_and_starts_with_the_shortest_window(view):
    assert view("classification").options["model"] == sorted(
        [awkward.NAME, "fraud", "loans", "patient", "scoreless", "silent", "tickets", "timid", "unlabelled"]
    )
    assert view("regression").options["model"] == ["delivery", "eta"]
    *rankers, other = view("ranking").options["model"]
    assert (set(rankers), other) == ({"picks", "shelf"}, "tips")
    assert view("regression", model="delivery").options["window"] == ["30s", "1m", "2m"]


def test_coverage_stands_beside_its_nominal_level(view):
    table = view("regression", model="eta").panel("Coverage against its nominal level")
    assert table["Metric"] == ["coverage_p10", "interval_coverage", "coverage_p90"]
    assert (table["Nominal"], table["Measured"]) == ([0.1, 0.8, 0.9], [0.25, 0.75, 1])


def test_cut_offs_are_in_the_order_of_numbers(view):
    assert view("ranking", model="shelf").panel("Each metric by k")["k"] == [2, 2, 10, 10]


def test_names_stay_text(view, moment):
    viewer = view("classification", model=awkward.NAME)
    assert viewer.options["version"] == [awkward.VERSION, awkward.LOOKALIKE]
    for name in viewer.options["version"]:
        window = moment.other["models"][awkward.NAME]["versions"][name]["windows"]["10m"]
        viewer = view("classification", model=awkward.NAME, version=name)
        assert matrix_of(viewer.panel("Confusion matrix")) == reported_matrix(window)
        assert viewer.panel("Labelled cases").latest == {"Value": window["labelled"]}


def test_what_a_model_lacks_is_empty_and_not_zero(view):
    scoreless, unlabelled = (view("classification", model=name) for name in ("scoreless", "unlabelled"))
    assert scoreless.panel("Confusion matrix").latest
    for title in ("AUC", "ROC curve", "Calibration curve", "Thresholds", "Change from baseline"):
        assert scoreless.panel(title).visible == {}, title
    for title in ("Main metric", "Accuracy", "Confusion matrix"):
        assert unlabelled.panel(title).latest == {}, title
    assert unlabelled.panel("Every metric").rows("Metric", "Measured") == [("selection_rate", 1)]
