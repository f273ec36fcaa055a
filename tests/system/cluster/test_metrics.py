"""Checks that a cluster measures every kind of metric as a single daemon does."""

from tests.driver import alike
from tests.system.cluster.workers import Load, clustered, counts_of, report_when, settle

MODEL = {
    "task": "binary",
    "features": {"x": "numeric", "shop": "categorical", "text": "embedding"},
    "segments": {"shop": {"max": 1000}},
    "fairness": {"shop": "s0"},
    # The square root fails on the rows whose x is under -2.
    "metrics": {"caught": {"mean": "predicted = 1", "where": "label = 1 AND shop <> 's1'", "weight": "sqrt(x + 2)"}},
    "bucket": "5s",
    "windows": ["20s"],
    "baseline": "70s",
    "labels": {"mature_after": "2s"},
}
FORECAST = {"task": "regression", "quantiles": [0.1, 0.5, 0.9], "bucket": "5s", "windows": ["20s"]}
EXPERIMENT = {
    "model": "m",
    "control": "a",
    "metrics": ["accuracy", "caught"],
    "covariates": {"accuracy": "past"},
    "split": {"a": 0.5, "b": 0.5},
}
WATCHING = {"models": {"m": MODEL, "f": FORECAST}, "experiments": {"e": EXPERIMENT}}


def _estimates(comparisons):
    """Leaves out what depends on when the experiment was looked at."""
    return {
        metric: [each[key] for key in ("n", "control_n", "difference", "fixed_p", "variance_saved")]
        + [value for key, value in (each["covariate"] or {}).items() if key != "balance_p"]
        for metric, each in comparisons.items()
    }


def _assert_has_every_kind_of_metric(report):
    """Two reports would also be equal if both lacked these figures."""
    binary, forecast = (report["models"][name]["versions"]["default"] for name in "mf")
    caught = binary["total"]["metrics"]["caught"]
    assert min(caught["value"], caught["failed"]) > 0
    assert binary["fairness"]["shop"]["s1"]["recall"]["ratio"] > 0
    assert min(forecast["total"]["metrics"][name]["value"] for name in ("pinball", "interval_coverage")) > 0
    assert report["models"]["f"]["irregular"]["crossed_quantiles"] > 0
    assert min(report["models"]["m"]["irregular"][kind] for kind in ("zero_embeddings", "embeddings_of_wrong_length"))
    covariate = report["experiments"]["e"]["arms"]["b"]["accuracy"]["covariate"]
    assert (covariate["applied"], covariate["missing"] > 0) == (True, True)


def test_a_cluster_measures_every_kind_of_metric_as_one_daemon_does(kafka, postgres, start_daemon):
    topics = kafka.topic(3), kafka.topic(4)
    settings = clustered(kafka, postgres.database(), topics, **WATCHING)
    del settings["cluster"]["session_timeout"]  # No worker fails here, so none needs to be replaced quickly.
    workers = [start_daemon(settings), start_daemon(settings)]
    settle(workers)

    def has_seen_enough(report):
        return report["events"]["read"] > 5000 and report["models"]["m"]["irregular"].get("embeddings_of_wrong_length")

    with Load(kafka, topics) as load:
        report_when(workers[0], has_seen_enough, "some traffic")

    def is_whole(report):
        if report["events"]["read"] < load.sent:
            return False
        total = report["models"]["m"]["versions"]["default"]["total"]
        arms = report["experiments"]["e"]["traffic"].values()
        return sum(arm["mature"] for arm in arms) == total["predictions"]

    alone = start_daemon({"kafka": settings["kafka"] | {"group": f"{topics[0]} alone"}, **WATCHING})
    expected, found = (report_when(each, is_whole, "all events") for each in (alone, workers[0]))
    assert counts_of(found) == counts_of(expected)
    ours, theirs = (_estimates(report["experiments"]["e"]["arms"]["b"]) for report in (found, expected))
    assert ours == alike(theirs)
    _assert_has_every_kind_of_metric(found)
