"""Draws seeded predictions of every task as columns, and gets an engine's report of them."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.special import expit, softmax

from monitor.core.times import MINUTE
from monitor.report.history import Query, QueryCursor
from tests.driver import Driver, version_of

AT_ONCE = {"labels": {"mature_after": "0"}, "windows": ["5m"]}
CLASSES = ["ant", "bee", "cat", "dog"]
TASKS = {
    "binary": {"task": "binary", "beta": 2, "costs": {"false_positive": 1, "false_negative": 5}},
    "multiclass": {"task": "multiclass", "classes": CLASSES, "k": [2]},
    "regression": {"task": "regression"},
    "ranking": {"task": "ranking", "k": [1, 3]},
    "values": {"values": ["tip"]},
}


def binary(size, seed=0, skill=2.0):
    """The scores lie on bin edges, where everything is exact. Without skill they say nothing of the label."""
    rng = np.random.default_rng(seed)
    label = (rng.random(size) < 0.3).astype(int)
    score = expit((skill or 1) * (rng.normal(size=size) + skill * (label - 0.5)) - 0.85)
    return {"label": label, "score": np.floor(score * 2000) / 2000}


def multiclass(size, seed=0, skill=2.0, classes=CLASSES):
    rng = np.random.default_rng(seed)
    label = rng.choice(len(classes), size, p=softmax(np.linspace(0, 1.5, len(classes))))
    logits = rng.normal(size=(size, len(classes))) + skill * np.eye(len(classes))[label]
    return {"label": np.array(classes)[label], "probabilities": softmax((skill or 1) * logits, axis=1)}


def regression(size, seed=0, skill=2.0):
    rng = np.random.default_rng(seed)
    label, other = rng.lognormal(3, 1, (2, size))
    return {"label": label, "prediction": label * rng.lognormal(0, 0.2 / skill, size) if skill else other}


def ranking(size, seed=0):
    rng = np.random.default_rng(seed)
    items = [rng.permutation(list("abcdef"))[:4].tolist() for _ in range(size)]
    grades = [{str(item): int(rng.integers(3)) for item in rng.permutation(list("abcdef"))[:3]} for _ in range(size)]
    return {"items": items, "relevance": grades}


def tips(size, seed=0):
    return {"tip": np.random.default_rng(seed).exponential(3, size)}


DRAW = {"binary": binary, "multiclass": multiclass, "regression": regression, "ranking": ranking, "values": tips}


def rows(columns, prefix="", **shared):
    """Turns columns into events. Their ids are the prefix and the position, so each call needs its own prefix."""
    lists = [column.tolist() if isinstance(column, np.ndarray) else column for column in columns.values()]
    return [
        {"id": f"{prefix}{at}", **dict(zip(columns, row, strict=True)), **shared}
        for at, row in enumerate(zip(*lists, strict=True))
    ]


def serve(driver, events):
    """Feeds the events and lets a minute pass, after which they are mature under the settings AT_ONCE."""
    assert driver.feed(events) == {"accepted": len(events)}
    driver.advance(driver.now + MINUTE)


def ask(driver, metric="accuracy", **parameters):
    """Returns the points by version that `GET /v1/history` would answer for the model `m`."""
    cursor = QueryCursor(driver.engine, Query("m", metric, **parameters))
    while not cursor.is_done:
        cursor.advance(driver.engine)
    return cursor.points()


def report_of(settings, events):
    with TemporaryDirectory() as folder, Driver(Path(folder), AT_ONCE | settings) as driver:
        serve(driver, events)
        return driver.report()


def total_of(settings, **columns):
    return version_of(report_of(settings, rows(columns)))["total"]
