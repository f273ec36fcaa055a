"""After `forget`, and after the corrected batch, a model must equal one that never had the bad batch."""

import numpy as np
import pytest

from monitor.join.scope import Scope
from tests.driver import Driver, alike
from tests.scenario.forget.batches import (
    BASE,
    EXPERIMENTS,
    JOINS,
    LABELS,
    figures,
    forget,
    hour_of_traffic,
    hours,
    is_in,
)

SCOPES = {"period": (1.5, 3.25, None), "version": (None, None, "v2"), "control in a period": (1, 2.5, "v1")}


def spoiled(random, prediction):
    """Returns a prediction as a broken producer sent it."""
    wrong = {"score": random.random(), "country": "??", "w": 7, "arm": "ab"[random.integers(2)]}
    return prediction | wrong


def both_equal(forgetful, clean):
    assert figures(forgetful) == alike(figures(clean))


@pytest.mark.parametrize(
    ("join", "scope"),
    [
        ("id", "period"),
        ("id", "control in a period"),
        ("unit", "version"),
        ("latest", "period"),
        ("latest", "control in a period"),
    ],
)
def test_a_batch_that_is_forgotten_and_sent_again_leaves_no_trace(tmp_path, join, scope):
    seed = 3 * [*JOINS].index(join) + [*SCOPES].index(scope)
    random, (start, end, version) = np.random.default_rng(seed), SCOPES[scope]
    bad = Scope(version=version) if start is None else Scope(hours(start), hours(end), version)
    labels = LABELS | JOINS[join] | {"absent": "negative" if start == 1 else "unknown"}
    settings = BASE | {"labels": labels, "experiments": EXPERIMENTS}
    if join == "id":
        settings["metrics"] = {"own": {"mean": "label + spend", "where": "country != 'BR'", "weight": "score"}}
    with Driver(tmp_path / "forgetful", settings) as forgetful, Driver(tmp_path / "clean", settings) as clean:
        corrected, all_outcomes = [], []
        for hour in range(4):
            predictions, outcomes = hour_of_traffic(random, hour, join)
            corrected += [each for each in predictions if is_in(bad, each)]
            all_outcomes += outcomes
            sent = [spoiled(random, each) if is_in(bad, each) else each for each in predictions]
            forgetful.feed(sent, outcomes, at=hours(hour + 1))
            clean.feed([each for each in predictions if not is_in(bad, each)], outcomes, at=hours(hour + 1))

        forgotten = forget(forgetful, start, end, version)
        assert sum(forgotten.predictions.values()) == forgotten.remembered == forgotten.rows == len(corrected)
        if seed % 2:
            forgetful.restart()
        # Some corrections come while the predictions are gone, and must find nothing to subtract.
        corrections = [each | {"label": 1 - each["label"], "ts": each["ts"] + 1} for each in all_outcomes[::5]]
        for driver in (forgetful, clean):
            driver.feed(outcomes=corrections, at=hours(4.5))
            driver.advance(hours(5))
        both_equal(forgetful, clean)

        for driver in (forgetful, clean):
            assert driver.feed(corrected) == {"accepted": len(corrected)}
            driver.feed(outcomes=[each | {"spend": 1, "ts": each["ts"] + 2} for each in all_outcomes[::7]])
            driver.advance(hours(6))
        forgetful.restart()
        clean.restart()
        both_equal(forgetful, clean)


@pytest.mark.parametrize(("join", "scope"), [("id", "period"), ("latest", "version")])
def test_a_batch_whose_ids_have_expired_counts_when_it_is_sent_again(tmp_path, join, scope):
    """Part of the scope has expired, so the join cannot say what its cells were."""
    random, (start, end, version) = np.random.default_rng(0), (1, 9, None) if scope == "period" else SCOPES[scope]
    bad = Scope(version=version) if start is None else Scope(hours(start), hours(end), version)
    experiments = {"shadow": EXPERIMENTS["shadow"]} | ({} if version else {"ab": EXPERIMENTS["ab"]})
    settings = BASE | {"labels": LABELS | JOINS[join], "experiments": experiments}
    with Driver(tmp_path / "forgetful", settings) as forgetful, Driver(tmp_path / "clean", settings) as clean:
        corrected = []
        for hour in (0, 1, 2, 8, 9):
            predictions, _ = hour_of_traffic(random, hour, join)
            # Each hour has units of its own, and each prediction brings its label.
            predictions = [
                each | {"unit": each["unit"] + 30 * hour, "label": each["unit"] % 3 % 2} for each in predictions
            ]
            corrected += [each for each in predictions if is_in(bad, each)]
            sent = [each | {"score": 0.5, "country": "??"} if is_in(bad, each) else each for each in predictions]
            forgetful.feed(sent, at=hours(hour + 1))
            clean.feed([each for each in predictions if not is_in(bad, each)], at=hours(hour + 1))
        statuses = forgetful.feed(corrected)
        assert statuses.keys() == {"late", "duplicate"}

        forgotten = forget(forgetful, start, end, version)
        assert (sum(forgotten.predictions.values()), forgotten.remembered) == (len(corrected), statuses["duplicate"])
        forgetful.restart()
        for driver in (forgetful, clean):
            driver.advance(hours(11))
        both_equal(forgetful, clean)
        for driver in (forgetful, clean):
            assert driver.feed(corrected) == {"accepted": len(corrected)}
            driver.advance(hours(12))
        both_equal(forgetful, clean)
