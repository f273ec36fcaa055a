"""Defines models that the demo lacks: with names that could break a query, with little data, or with no data."""

import numpy as np

NAME = 'it\'s "a" (b|c).* \\d <b>$x'
VERSION = 'v1.0+"é"\n\\'
LOOKALIKE = VERSION.replace(".", "x")
"""A version that VERSION would match if a query took VERSION as a regular expression."""
BACKTICK = "v`}"
CLASSES = ["1.10", '<i>"x"\n', "1.1"]

_PERIODS = {"bucket": "1s", "windows": ["10m"], "labels": {"mature_after": "1s"}}
SETTINGS = {
    "models": {
        NAME: _PERIODS | {"task": "multiclass", "classes": CLASSES, "alerts": [{"metric": "accuracy", "below": 0.99}]},
        "eta": _PERIODS
        | {
            "task": "regression",
            "main_metric": "mae",
            "quantiles": [0.1, 0.9],
            "features": {"km": "numeric"},
            "alerts": [{"metric": "mae", "above": 1, "severity": "warning"}],
        },
        "shelf": _PERIODS | {"task": "ranking", "k": [2, 10], "alerts": [{"metric": "ndcg_at_2", "below": 0.99}]},
        "scoreless": _PERIODS | {"task": "binary"},
        "unlabelled": _PERIODS | {"task": "binary"},
        "patient": _PERIODS | {"task": "binary", "labels": {"mature_after": "1h"}},
        "timid": _PERIODS
        | {"task": "binary", "tags": {"team": "a (b|c)"}, "operating_points": {"fpr": [0.1], "top": [0.105]}},
        "silent": _PERIODS | {"task": "binary"},
        "tips": _PERIODS | {"values": ["tip"]},
    },
    "experiments": {"shelf-b": {"model": "shelf", "control": "a", "metrics": ["ndcg_at_2"], "split": {"a": 9, "b": 1}}},
}


def events():
    """Returns the events of these models. The last event is one that the daemon rejects."""
    random = np.random.default_rng(0)
    made = []
    for version, count in {VERSION: 120, LOOKALIKE: 60, BACKTICK: 40}.items():
        for served, label in random.choice(CLASSES, (count, 2), p=[0.6, 0.3, 0.1]).tolist():
            made.append({"model": NAME, "version": version, "prediction": served, "label": label})
    for at in range(100):
        made += [
            {"model": "eta", "prediction": 12 + at % 3, "label": 10, "features": {"km": at if at % 4 else None}}
            | {"quantiles": [7.5 + at % 4, 16]},
            {"model": "shelf", "version": "ab"[at % 2], "items": ["x", "y", "z"], "relevance": ["xyz"[at % 3]]},
            {"model": "scoreless", "prediction": at % 2, "label": int(at % 3 > 0)},
            {"model": "unlabelled", "score": 0.5},
            {"model": "patient", "score": 0.5, "label": at % 2},
            {"model": "timid", "score": at / 400, "label": at % 2},
            {"model": "tips", "tip": at % 5},
        ]
    return [*(event | {"id": at} for at, event in enumerate(made)), b"{"]
