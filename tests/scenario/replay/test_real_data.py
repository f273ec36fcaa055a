"""Compares replays of public data sets with values that were computed in a batch."""

import json
from collections import defaultdict
from datetime import datetime

import numpy as np
import pytest

from monitor.aggregates.bins import SCORE_EDGES
from monitor.config.model import ModelSettings
from monitor.runtime.replay.run import replay
from tests import data
from tests.driver import values, version_of
from tests.unit.metrics import oracles
from tests.unit.metrics.oracles import close_to

NO_COMPARISONS = {"disable": ["MetricDrop", "EstimatedDrop", "PredictionDrift", "LabelDrift", "LabelCoverageDrop"]}
"""Comparing four years of windows with the baseline takes a minute, and test_backtest.py does that."""
WEEKS = {"bucket": "1d", "windows": ["7d", "30d"], "baseline": "84d"}
"""These windows hold enough rows to compare each metric with its oracle."""
CENSUS_MODELS = {
    "score_strong": {"task": "binary", "fields": {"score": "score_strong"}, "segments": ["SEX", "CIT"]},
    "score_weak": {"task": "binary", "fields": {"score": "score_weak", "prediction": None}},
}


def replayed(settings, predictions, outcomes=()):
    return replay({"m": ModelSettings.model_validate(settings)}, predictions, outcomes)


def columns_of(*names):
    table = data.table(*names)
    return {name: table[name].to_numpy() for name in table.column_names}


def summaries_with_rows(version, columns):
    """Yields every summary of the version, with the rows that it should describe."""
    groups = [(version, np.ones(len(columns["ts"]), bool))]
    for field, segments in version["segments"].items():
        assert set(segments) == set(columns[field].astype(str))
        groups += [(periods, columns[field].astype(str) == value) for value, periods in segments.items()]
    for periods, rows in groups:
        yield periods["total"], rows
        assert periods["windows"]
        for window in [*periods["windows"].values(), *periods["provisional"].values()]:
            start, end = (datetime.fromisoformat(window[edge]).replace(tzinfo=None) for edge in ("start", "end"))
            yield window, rows & (columns["ts"] >= np.datetime64(start)) & (columns["ts"] < np.datetime64(end))


@pytest.fixture(scope="module")
def census():
    files = [data.path(name) for name in data.CENSUS]
    shared = WEEKS | {"checks": NO_COMPARISONS}
    return {name: replayed(settings | shared, files) for name, settings in CENSUS_MODELS.items()}


@pytest.fixture(scope="module")
def bike():
    return replayed({"task": "regression", "segments": ["season", "workingday"]} | WEEKS, [data.path("bike.csv.gz")])


@pytest.mark.parametrize("score", CENSUS_MODELS)
def test_census_totals(census, score):
    expected = data.expected()["census"][score]["all"]
    total = version_of(census[score])["total"]
    n, tn, fp, fn, tp = (expected.pop(name) for name in ("n", "tn", "fp", "fn", "tp"))
    expected["auc"] = expected.pop("roc_auc")

    assert census[score]["events"]["read"] == census[score]["events"]["accepted"] == n
    assert total["predictions"] == total["labelled"] == n
    assert total["confusion"] == {"classes": ["0", "1"], "counts": [[tn, fp], [fn, tp]]}
    assert {name: values(total)[name] for name in expected} == close_to(expected, binning=1e-3)


def test_census_windows_and_segments(census):
    columns = columns_of(*data.CENSUS)
    for summary, rows in summaries_with_rows(version_of(census["score_strong"]), columns):
        label, score, served = (columns[name][rows] for name in ("label", "score_strong", "prediction"))
        expected = oracles.binary(label, score, served)
        auc = summary["metrics"]["auc"]
        assert auc["value"] == pytest.approx(expected["auc"], abs=(auc["error_bound"] or 0) + 1e-12)

        binned = oracles.binary(label, SCORE_EDGES[np.digitize(score, SCORE_EDGES) - 1])
        assert summary["predictions"] == summary["labelled"] == rows.sum()
        assert values(summary) == close_to(expected | {name: binned[name] for name in oracles.BINNED})


def test_bike_totals(bike):
    expected = data.expected()["bike"]["all"]
    names = {name: name for name in ("mae", "mse", "rmse", "r2", "mape")}
    names |= {"abs_error_p50": "median_ae", "bias": "bias_pred_minus_label"}
    total = version_of(bike)["total"]

    assert total["labelled"] == expected["n"]
    assert {name: values(total)[name] for name in names} == close_to({a: expected[b] for a, b in names.items()})


def test_bike_windows_and_segments(bike):
    columns = columns_of("bike.csv.gz")
    for summary, rows in summaries_with_rows(version_of(bike), columns):
        assert summary["labelled"] == rows.sum()
        if rows.any():
            assert values(summary) == close_to(oracles.regression(columns["label"][rows], columns["prediction"][rows]))
        else:
            assert set(values(summary).values()) == {None}


def test_image_segments():
    reference = data.expected()["segment"]
    report = replayed({"task": "multiclass", "classes": reference["classes"]}, [data.path("segment.csv.gz")])
    total, expected = version_of(report)["total"], reference["all"]
    expected = {name.removesuffix("_macro"): value for name, value in expected.items()}
    expected |= {"auc": expected["roc_auc_ovr"], "accuracy_at_2": expected["top2_accuracy"]}
    found = {name: value for name, value in values(total).items() if name not in ("accuracy_at_3", "accuracy_at_5")}

    assert total["confusion"]["counts"] == expected["confusion_rows_true"]
    assert found == close_to({name: expected[name] for name in found}, binning=1e-3)


def test_trec_runs(tmp_path):
    lists, grades = defaultdict(list), defaultdict(dict)
    for row in data.table("trec_adhoc_run.csv.gz").sort_by("rank").to_pylist():
        lists[row["query_id"]].append(row["doc_id"])
    for row in data.table("trec_adhoc_qrels.csv.gz").to_pylist():
        grades[row["query_id"]][row["doc_id"]] = row["relevance"]
    run, qrels = tmp_path / "run.jsonl", tmp_path / "qrels.jsonl"
    run.write_text("\n".join(json.dumps({"id": q, "topic": q, "items": items}) for q, items in lists.items()))
    qrels.write_text("\n".join(json.dumps({"id": q, "relevance": given}) for q, given in grades.items()))

    version = version_of(
        replayed({"task": "ranking", "k": [5, 10, 20, 100, 1000], "segments": "topic"}, [run], [qrels])
    )

    names = {f"precision_at_{k}": f"P_{k}" for k in (5, 10, 20)} | {f"recall_at_{k}": f"recall_{k}" for k in (10, 100)}
    names |= {f"ndcg_at_{k}": f"ndcg_cut_{k}" for k in (5, 10, 20)}
    names |= {"map_at_10": "map_cut_10", "map_at_1000": "map", "mrr_at_1000": "recip_rank", "ndcg_at_1000": "ndcg"}
    reference = data.expected()["trec_adhoc"]
    pairs = [(version["segments"]["topic"][query], expected) for query, expected in reference["per_query"].items()]
    for periods, expected in [(version, reference["mean"]), *pairs]:
        found = values(periods["total"])
        assert {name: found[name] for name in names} == close_to({a: expected[b] for a, b in names.items()})
    for query, printed in reference["published"].items():
        found = values((version if query == "all" else version["segments"]["topic"][query])["total"])
        assert {name: round(found[name], 4) for name in names} == {a: printed[b] for a, b in names.items()}
