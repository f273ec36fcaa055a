"""Serves a simulated model to an engine in process, five simulated minutes at a time.

The model's true input is `x`, and what it sees of that input is `seen`. A test breaks the model with a `change`, a
function that alters the columns of each batch before the model scores them.
"""

import tempfile
from copy import deepcopy
from itertools import count
from pathlib import Path

import numpy as np
from scipy.special import expit, softmax

from monitor.core.times import HOUR, MINUTE, iso
from monitor.store.sqlite import FILE_NAME
from tests.driver import START, Driver

STEP = 5 * MINUTE
LEARNING = 2 * HOUR + 30 * MINUTE
"""Long enough to complete the baseline, and to fill the longest window after it."""
CLASSES = ["a", "b", "c"]
COUNTRIES = ["BR", "DE", "IN", "US"]
TASKS = {
    "binary": {"task": "binary"},
    "multiclass": {"task": "multiclass", "classes": CLASSES},
    "regression": {"task": "regression"},
    "ranking": {"task": "ranking", "k": [3]},
    "value": {"values": ["rating"]},
}
SETTINGS = {
    "features": {"x": "numeric", "noise": "numeric", "device": "categorical"},
    "segments": ["country"],
    "bucket": "5m",
    "windows": ["10m", "30m"],
    "baseline": "2h",
    "labels": {"mature_after": "0"},
}
OUTCOME_FIELDS = ("label", "relevance", "rating")
_ids = count()
_histories = {}
"""For `Served.learned`: the database file, time, notifications and random generator after each history so far."""


def events(random, size, task="binary", change=None):
    """Returns predictions with inline outcomes. `change(columns)` may alter `x`, `seen` or any other column."""
    x = random.normal(size=size)
    columns = {"x": x, "seen": x.copy(), "noise": random.normal(size=size), "flipped": np.zeros(size, bool)}
    columns["device"] = random.choice(["ios", "web"], size).astype(object)
    columns["country"] = random.choice(COUNTRIES, size, p=[0.1, 0.3, 0.3, 0.3])
    if change:
        change(columns)
    x, seen = columns["x"], np.nan_to_num(columns["seen"])
    if task == "binary":
        fields = {"score": expit(4 * seen), "label": (random.random(size) < expit(4 * x)) ^ columns["flipped"]}
    elif task == "multiclass":
        chances = _class_chances(x)
        label = (chances.cumsum(axis=1) < random.random((size, 1))).sum(axis=1).clip(0, 2)
        fields = {
            "probabilities": _class_chances(seen),
            "label": np.take(CLASSES, label),
        }
    elif task == "regression":
        fields = {"prediction": 10 + 3 * seen, "label": 10 + 3 * x + random.normal(size=size)}
    elif task == "ranking":
        wanted = np.rint(2 * x + random.normal(size=size) / 2).astype(int)
        fields = {"items": np.rint(2 * seen).astype(int)[:, None] + [0, 1, -1], "relevance": wanted[:, None]}
    else:
        fields = {"rating": 4 - np.abs(x - seen) + random.normal(size=size) / 2}
    fields |= {"x": columns["seen"], **{name: columns[name] for name in ("noise", "device", "country")}}
    return [
        {"id": next(_ids), **dict(zip(fields, row, strict=True))}
        for row in zip(*(c.tolist() for c in fields.values()), strict=True)
    ]


def _class_chances(x):
    return softmax(np.column_stack([-4 * x, np.full(len(x), 2), 4 * x]), axis=1)


def apart(rows):
    """Splits rows into predictions without outcomes, and outcomes."""
    predictions = [{key: value for key, value in row.items() if key not in OUTCOME_FIELDS} for row in rows]
    return predictions, [{key: row[key] for key in ("id", *OUTCOME_FIELDS) if key in row} for row in rows]


def lose_x(columns):
    """Makes the model's input go missing in half of the rows."""
    columns["seen"][::2] = np.nan


def flip(share):
    """Returns a change that inverts that share of the binary labels."""

    def change(columns):
        columns["flipped"][: round(share * len(columns["x"]))] = True

    return change


class Served(Driver):
    """A driver whose model has SETTINGS, and which makes its own traffic."""

    def __init__(self, folder, task="binary", seed=0, **settings):
        self.task, self.random = task, np.random.default_rng(seed)
        self.settings = TASKS[task] | SETTINGS | settings
        super().__init__(folder, self.settings, {"all": {}})

    @classmethod
    def learned(cls, folder, task="binary", *, length=LEARNING, serving=None, **settings):
        """Returns a model that has been through `serve(length, **serving)` and a restart.

        Each distinct history is served once in a process, and later calls copy its state. `checks` takes effect at the
        restart, so tests that differ only in `checks` share a history. Use `learn` or `serve` instead if the test
        patches the engine, or if it is about the learning itself.
        """
        shared = {key: value for key, value in settings.items() if key != "checks"}
        key = task, length, repr(shared), frozenset((serving or {}).items())
        if key not in _histories:
            with tempfile.TemporaryDirectory() as scratch:
                with cls(Path(scratch), task, **shared) as first:
                    first.serve(length, **serving or {})
                _histories[key] = Path(scratch, FILE_NAME).read_bytes(), first.now, first.notifications, first.random
        database, *rest = deepcopy(_histories[key])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / FILE_NAME).write_bytes(database)
        model = cls(folder, task, **settings)
        model.now, model.notifications, model.random = rest
        return model

    def serve(self, length, change=None, size=300, labelled=lambda outcome: True, **fields):
        """Sends `size` predictions with `fields` at each STEP, and those of their outcomes that are `labelled`."""
        for _ in range(length // STEP):
            predictions, outcomes = apart(events(self.random, size, self.task, change))
            self.feed([row | fields for row in predictions], [*filter(labelled, outcomes)])
            self.advance(self.now + STEP)

    def learn(self, **options):
        self.serve(LEARNING, **options)

    def alerts(self, name=None, firing=False):
        alerts = [alert for alert in self.report()["alerts"] if name in (None, alert["name"])]
        return [alert for alert in alerts if not (firing and alert["ended"])]

    def names(self, firing=False):
        return {alert["name"] for alert in self.alerts(firing=firing)}

    @property
    def notified(self):
        """Lists the highest severity of each notification so far, or "resolved" for a resolution."""
        return [min(a.severity for a in sent.alerts) if sent.is_firing else "resolved" for sent in self.notifications]


def at(minutes):
    """Returns the time that many minutes after START, as a report writes it."""
    return iso(START + minutes * MINUTE)
