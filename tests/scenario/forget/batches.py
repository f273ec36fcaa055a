"""Makes seeded traffic for the tests of `forget`, and picks the parts of a report that a removal must get right."""

import numpy as np

from monitor.core.times import HOUR, MINUTE
from monitor.engine import commands
from monitor.engine.forget.request import ForgetRequest
from monitor.join.scope import Scope
from tests.driver import MODEL, START

LABELS = {"wait": "4h", "grace": "2h", "mature_after": "1h"}
JOINS = {
    "id": {},
    "unit": {"join_on": "unit"},
    "latest": {"join_on": "unit", "applies_to": "latest"},
}
BASE = {
    "task": "binary",
    "weight": "w",
    "segments": ["country"],
    "values": {"spend": {"combine": "sum"}},
    "bucket": "5m",
    "windows": ["1h", "6h"],
    "check_every": "30m",
}
EXPERIMENTS = {
    "ab": {
        "control": "a",
        "split": {"a": 1, "b": 1},
        "metrics": ["accuracy", "spend"],
        "covariates": {"spend": "earlier_spend"},
        "start": "2026-01-01T00:00:00Z",
    },
    "shadow": {"control": "v1", "paired": True, "metrics": ["accuracy"]},
}


def hours(count):
    return START + round(count * HOUR)


def hour_of_traffic(random, hour, join, size=40):
    """Returns the predictions and outcomes of an hour. Two versions score most ids, a few minutes apart."""
    predictions, outcomes = [], []
    for number in range(size):
        identity, unit, ts = (
            f"{hour}-{number}",
            int(random.integers(30)),
            hours(hour) + int(random.integers(55 * MINUTE)),
        )
        shared = {"id": identity, "unit": unit, "arm": "ab"[unit % 2], "country": str(random.choice(["BR", "DE"]))}
        shared["earlier_spend"] = unit % 7 if unit % 5 else None
        for version, delay in (("v1", 0), ("v2", 4 * MINUTE)):
            if random.random() < 0.9:
                own = {"version": version, "ts": ts + delay, "score": random.random(), "w": int(random.integers(1, 4))}
                predictions.append(shared | own)
        key = {"id": identity} if join == "id" else {"unit": unit}
        for _ in range(random.integers(3)):
            outcome = {
                "label": int(random.integers(2)),
                "spend": int(random.integers(9)),
                "w": int(random.integers(1, 3)),
            }
            outcomes.append(key | outcome | {"ts": ts + int(random.integers(5 * MINUTE))})
    return predictions, outcomes


def is_in(scope, prediction):
    return scope.start <= prediction["ts"] < scope.end and scope.version in (None, prediction["version"])


def forget(driver, start=None, end=None, version=None, confirm=True, commit=True, **options):
    """Forgets a period that is given in hours, or a version, and returns what that took."""
    scope = Scope(version=version) if start is None else Scope(hours(start), hours(end), version)
    return carry_out(driver, ForgetRequest(MODEL, scope, **options), confirm, commit)


def carry_out(driver, request, confirm=True, commit=True):
    forgotten = commands.forget(driver.engine, request, confirm)
    if commit:
        driver.engine.commit()
    return forgotten


def steady(count, ts, prefix="", **fields):
    """Returns predictions at one time, with inline labels of which three in four are right."""
    rows = ({"id": f"{prefix}{ts}-{at}", "ts": ts, "score": 0.9, "label": int(at % 4 > 0)} for at in range(count))
    return [row | fields for row in rows]


def figures(driver):
    """Returns all that the report and the rows say of the data, without what depends on when events arrived."""
    report = driver.report()
    model = report["models"][MODEL]
    assert not model["failing_checks"]
    versions = {
        name: {key: version[key] for key in ("total", "windows", "provisional", "segments", "mature")}
        for name, version in model["versions"].items()
    }
    experiments = {name: without_history(result) for name, result in report["experiments"].items()}
    rows = driver.engine.models[MODEL].rows.read(details=True)
    labelled = sorted(
        zip(rows.id.to_pylist(), rows.ts.tolist(), np.nan_to_num(rows.label, nan=-1).tolist(), strict=True)
    )
    return {"versions": versions, "experiments": experiments, "stored_ids": model["stored_ids"], "rows": labelled}


def without_history(result):
    """Leaves out the p-values, which are the smallest of all the analyses so far."""
    if isinstance(result, dict):
        return {key: without_history(value) for key, value in result.items() if key not in ("p", "p_value")}
    return [without_history(each) for each in result] if isinstance(result, list) else result
