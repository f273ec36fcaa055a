"""Writes a small state of the current format to `states/`, with the figures that it must hold. Run `make fixture`.

The state of a released format is never written again, since it stands for the states of that release's users.
"""

import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from monitor.store.sqlite import FILE_NAME
from tests.driver import Driver
from tests.scenario.checks.serving import SETTINGS, STEP, apart, events, flip

STATES = Path(__file__).parent / "states"
VERSIONS = ("v1", "v2")
MODEL = SETTINGS | {
    "task": "binary",
    "labels": {"mature_after": "0", "wait": "20m", "grace": "10m"},
    "experiments": {"e": {"control": "v1", "metrics": ["accuracy"]}},
}
RECEIVERS = {"pager": {}}
HEALTHY_STEPS, BROKEN_STEPS, SIZE = 30, 4, 100


def held(driver):
    """Returns the figures that a later release must still have from this state, whatever else it reports."""
    report, pipeline = driver.report(), driver.engine.models["m"]
    model, experiment = report["models"]["m"], report["experiments"]["e"]
    view, cells = pipeline.view(), pipeline.aggregator.baselines.outcomes.whole()[1].overall()
    baseline = view.stats_by_group(cells)
    names = (view.codebook.versions[code].text for code in baseline.versions.tolist())
    accuracies = dict(zip(names, view.metrics["accuracy"].estimate(baseline).value.tolist(), strict=True))
    versions = {
        name: {
            "predictions": version["total"]["predictions"],
            "confusion": version["total"]["confusion"]["counts"],
            "auc": version["total"]["metrics"]["auc"]["value"],
            "usual accuracy": accuracies[name],
            "usual x": [part["baseline"] for part in version["drift"]["x"]["bins"]],
            "countries": {key: part["total"]["labelled"] for key, part in version["segments"]["country"].items()},
        }
        for name, version in model["versions"].items()
    }
    return {
        "events": report["events"],
        "join": {key: model[key] for key in ("clock", "stored_ids", "waiting_outcomes")},
        "baseline": model["baseline"],
        "versions": versions,
        "firing": [[alert["id"], alert["name"], alert["started"]] for alert in report["alerts"] if not alert["ended"]],
        "experiment": {key: experiment["arms"]["v2"]["accuracy"][key] for key in ("control", "value", "n")},
    }


def serve(driver, random, change=None):
    rows = [row | {"version": VERSIONS[at % 2]} for at, row in enumerate(events(random, SIZE, change=change))]
    driver.feed(*apart([row | {"id": f"{driver.now}-{at}"} for at, row in enumerate(rows)]))
    driver.advance(driver.now + STEP)


def main():
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        with Driver(Path(scratch), MODEL, RECEIVERS) as driver:
            for step in range(HEALTHY_STEPS + BROKEN_STEPS):
                serve(driver, random, flip(0.5) if step >= HEALTHY_STEPS else None)
            driver.feed([{"id": "unlabelled", "version": "v2", "score": 0.9}, b"{"], [{"id": "early", "label": 0}])
            expected = {"settings": MODEL, "now": driver.now, "held": held(driver)}
        with closing(sqlite3.connect(Path(scratch, FILE_NAME))) as connection:
            (number,) = connection.execute("SELECT version_num FROM alembic_version").fetchone()
            (folder := STATES / f"format_{number}").mkdir(exist_ok=True)
            (folder / FILE_NAME).unlink(missing_ok=True)
            connection.execute("VACUUM INTO ?", (str(folder / FILE_NAME),))
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
