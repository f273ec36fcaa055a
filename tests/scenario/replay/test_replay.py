"""Tests how a replay handles order, missing times and the end of its files."""

import json
import random
from itertools import count

import pytest

from monitor.config.model import ModelSettings
from monitor.core.times import DAY, HOUR, MINUTE, iso
from monitor.runtime.replay import spool
from monitor.runtime.replay.run import ReplayCallbacks, replay
from tests.driver import START, alike, values, version_of

BINARY = {"task": "binary", "bucket": "10m", "windows": ["1h", "6h"]}


@pytest.fixture
def run(tmp_path):
    """Replays lists of events, each of which is a file."""
    numbers = count()

    def write(events):
        path = tmp_path / f"{next(numbers)}.jsonl"
        path.write_text("\n".join(map(json.dumps, events)))
        return path

    def run(settings, predictions, outcomes=(), callbacks=None):
        models = {name: ModelSettings.model_validate(s) for name, s in settings.get("models", {"m": settings}).items()}
        return replay(models, [*map(write, predictions)], [*map(write, outcomes)], callbacks)

    return run


def traffic(size=1500):
    """Returns events a minute apart. The model fails in the middle third, and some outcomes are repeated or late."""
    rng, predictions, outcomes = random.Random(0), [], []
    for at in range(size):
        ts, label = START + at * MINUTE, rng.randrange(2)
        score = rng.random() / 2 + (0 if size // 3 < at < 2 * size // 3 else label / 2)
        predictions.append({"id": at, "ts": ts, "score": score, "country": rng.choice("abc")})
        outcome = {"id": at, "ts": ts + rng.randrange(20 * MINUTE), "label": label, "values": {"tip": at % 7}}
        outcomes += [outcome] * (1 + (at % 10 == 0))
        if at % 13 == 0:
            outcomes.append({"id": at, "ts": ts + rng.choice([HOUR, 5 * HOUR]), "label": 1 - label})
    return predictions, outcomes


def test_the_order_of_rows_and_files_and_the_size_of_parts_do_not_matter(run, monkeypatch):
    limit = {"metric": "recall", "below": 0.5, "window": "1h", "min_n": 10}
    settings = BINARY | {"segments": "country", "values": "tip", "labels": {"wait": "2h"}, "alerts": [limit]}
    predictions, outcomes = traffic()
    ordered = run(settings, [predictions], [outcomes])
    assert [alert["ending"] for alert in ordered["alerts"]] == ["recovered"]
    assert min(ordered["events"][status] for status in ("duplicate", "late")) > 0

    random.Random(1).shuffle(predictions)
    random.Random(2).shuffle(outcomes)
    monkeypatch.setattr(spool, "ROW_BATCH_SIZE", 101)
    shuffled = run(settings, [predictions[:400], predictions[400:]], [outcomes[900:], outcomes[:900]])

    assert shuffled == alike(ordered)


def test_the_segments_that_get_a_place_do_not_depend_on_the_size_of_parts(run, monkeypatch):
    rows = [{"ts": START + at * MINUTE, "score": 0.5, "label": 1, "shop": f"s{at % 5}"} for at in range(50)]
    settings = BINARY | {"segments": {"shop": {"max": 3}}}
    whole = run(settings, [rows])
    monkeypatch.setattr(spool, "ROW_BATCH_SIZE", 2)

    assert list(version_of(whole)["segments"]["shop"]) == ["__other__", "s0", "s1", "s2"]
    assert run(settings, [rows[::-1]]) == alike(whole)


def test_everything_is_mature_if_every_prediction_has_its_outcome(run):
    rows = [{"ts": START + at * MINUTE, "score": 0.9, "label": 1} for at in range(90)]
    window = version_of(run(BINARY, [rows]))["windows"]["1h"]
    assert (window["start"], window["end"]) == (iso(START + 30 * MINUTE), iso(START + 90 * MINUTE))
    assert window["labelled"] == 60


def test_the_tail_of_a_fresh_export_stays_provisional(run):
    predictions = [{"id": at, "ts": START + at * MINUTE, "score": 0.9} for at in range(301)]
    outcomes = [{"id": at, "ts": START + (at + 60) * MINUTE, "label": 1} for at in range(241)]
    report = run(BINARY | {"labels": {"mature_after": "1h"}}, [predictions], [outcomes])

    assert report["models"]["m"]["mature_until"] <= iso(START + 4 * HOUR)
    assert version_of(report)["windows"]["1h"]["labelled"] == 60
    assert version_of(report)["provisional"]["1h"]["labelled"] == 0


def test_without_times_there_are_totals_and_segments_only(run):
    predictions = [{"id": at, "score": 0.9, "country": "BR"} for at in range(4)]
    report = run(BINARY | {"segments": "country"}, [predictions], [[{"id": at, "label": at % 2} for at in range(3)]])
    version = version_of(report)

    assert version["windows"] == version["provisional"] == {}
    assert values(version["segments"]["country"]["BR"]["total"])["accuracy"] == pytest.approx(1 / 3)
    assert "have no ts" in report["notes"][0]


def test_an_outcome_without_a_time_takes_its_predictions(run):
    predictions = [{"id": at, "ts": START + 30 * at * DAY, "score": 0.9} for at in range(3)]
    report = run(BINARY, [predictions], [[{"id": at, "label": 1} for at in range(4)]])
    assert version_of(report)["total"]["labelled"] == 3
    assert (report["events"]["late"], report["models"]["m"]["waiting_outcomes"]) == (0, 1)


def test_rejects_are_reported_with_their_file_and_line(run):
    rejects = []
    rows = [{"ts": START, "score": 0.9, "label": 1}, {"ts": START, "score": 7, "label": 1}, {"score": 0.1, "label": 1}]
    report = run(BINARY, [rows], callbacks=ReplayCallbacks(rejected=rejects.append))

    assert [(reject.reason, reject.origin.rpartition("/")[2]) for reject in rejects] == [
        ("bad_score", "0.jsonl, line 2"),
        ("missing_ts", "0.jsonl, line 3"),
    ]
    assert (report["events"]["read"], report["events"]["rejected"]) == (3, 2)
    assert version_of(report)["total"]["labelled"] == 1


@pytest.mark.parametrize(("step", "windows"), [(MINUTE // 60, ["15m"]), (MINUTE, ["6h", "24h"])])
def test_windows_are_chosen_to_suit_data_of_under_a_week(run, step, windows):
    report = run({"task": "binary"}, [[{"ts": START + at * step, "score": 0.9, "label": 1} for at in range(6000)]])
    assert list(version_of(report)["windows"]) == windows
    assert "chose buckets of" in report["notes"][0]
    assert "A daemon would not use these" in report["notes"][0]


@pytest.mark.parametrize("step", [HOUR, DAY])
def test_a_week_of_data_is_replayed_with_the_daemons_periods(run, step):
    rows = [{"ts": START + at * HOUR // step * step, "score": 0.9, "label": 1} for at in range(7 * 24)]
    report = run({"task": "binary"}, [rows])
    assert list(version_of(report)["windows"]) == ["15m", "1h", "6h", "24h"]
    assert report == alike(run({"task": "binary", "baseline": "7d"}, [rows]))


def test_each_model_runs_on_its_own_time(run):
    rows = [{"model": "m", "ts": START, "score": 0.9, "label": 1}]
    rows += [{"model": "later", "ts": START + 400 * DAY, "score": 0.9, "label": 1}]
    report = run({"models": {"m": BINARY, "later": BINARY, "absent": BINARY}}, [rows])

    assert version_of(report)["windows"]["1h"]["labelled"] == 1
    assert report["models"]["later"]["clock"] == iso(START + 400 * DAY)
    assert report["models"]["absent"]["versions"] == {}
    assert report["notes"] == ["absent: the files hold no prediction of this model."]


def test_outcomes_alone_are_waiting(run):
    report = run(BINARY, [[]], [[{"id": 1, "ts": START, "label": 1}, {"id": 2, "label": 0}]])
    assert report["events"]["accepted"] == 2
    assert (report["models"]["m"]["waiting_outcomes"], report["models"]["m"]["unmatched_outcomes"]) == (2, 0)
