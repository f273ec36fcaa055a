"""Holds the stored rows against a plain Python model of the join, and tests what deletes them."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from monitor.core.times import DAY, HOUR
from monitor.ingest.batch import NO_TIME, item_field_id
from monitor.rows import compaction
from monitor.rows.reader import CommittedRows, RowSelection
from monitor.rows.schema import last_positions
from monitor.store import rows as row_tables
from tests.driver import MODEL, START, Driver

QUIET = {"bucket": "1d", "check_every": "1000d"}
SETTINGS = {
    "task": "binary",
    "features": {"amount": "numeric", "device": "categorical"},
    "segments": {"country": {"max": 1}},
    **QUIET,
}


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a few hundred rows go through every kind of block."""
    monkeypatch.setattr(compaction, "MAX_LOG_BYTES", 9000)
    monkeypatch.setattr(compaction, "MIN_MERGED_IN_LOG", 3)
    monkeypatch.setattr(row_tables, "MIN_BYTES_BY_COLUMN", 3000)


def store(driver):
    return driver.engine.models[MODEL].rows


def listed(column):
    return [None if isinstance(x, float) and math.isnan(x) else x for x in column.tolist()]


def as_dict(rows, *columns):
    keys = list(zip(rows.id.tolist(), rows.version.tolist(), strict=True))
    assert len(set(keys)) == len(keys)
    return dict(zip(keys, zip(*map(listed, columns), strict=True), strict=True))


def labels(driver):
    rows = store(driver).read(details=True)
    return dict(zip(rows.id.tolist(), listed(rows.label), strict=True))


def stored_text(driver):
    """Returns every value in the stored blocks, whether or not a reader would be given it."""
    tables = row_tables.RowTables(driver.database.connection, 0, MODEL)
    return repr([tables.read(header, header.columns).to_pydict() for header in tables.headers()])


def expected_row(prediction, outcomes, wait):
    label, tip, label_ts, tip_ts, weight = None, None, None, None, prediction["w"]
    for outcome in sorted(outcomes, key=lambda outcome: outcome["ts"]):
        if outcome["ts"] > prediction["ts"] + wait:
            continue
        if outcome.get("retract"):
            label, tip, label_ts, tip_ts, weight = None, None, None, None, prediction["w"]
        elif "label" in outcome:
            label, label_ts, weight = outcome["label"], outcome["ts"], outcome.get("w", weight)
        else:
            tip, tip_ts = (tip or 0) + outcome["tip"], outcome["ts"]
    if prediction["action"] == "block":
        label, label_ts = None, None
    inputs = (prediction[name] for name in ("ts", "score", "amount", "device", "country", "w"))
    return (*inputs, prediction["action"] == "allow", label, weight, tip, label_ts or tip_ts or NO_TIME)


@pytest.mark.parametrize("seed", range(2))
def test_rows_equal_a_plain_model_in_any_order_with_duplicates_and_restarts(tmp_path, small_blocks, seed):
    random, wait = np.random.default_rng(seed), 2 * DAY
    settings = SETTINGS | {"weight": "w", "values": {"tip": {"combine": "sum"}}}
    settings["labels"] = {"wait": "2d", "grace": "9d", "possible_where": {"action": "allow"}}
    events = []
    for number in range(150):
        ts = START - int(random.integers(3 * DAY, 6 * DAY))
        for version in ("a", "b")[: random.integers(1, 3)]:
            for _ in range(random.integers(1, 3)):  # A repeat has other features, and must not replace the first.
                inputs = {"amount": random.choice([None, random.normal()]), "device": f"d{random.integers(3)}"}
                inputs |= {"country": f"c{random.integers(5)}", "w": int(random.integers(1, 4))}
                inputs["action"] = "allow" if random.random() < 0.9 else "block"
                events.append({"id": f"p{number}", "version": version, "ts": ts, "score": random.random(), **inputs})
        for _ in range(random.integers(5)):
            label = {"label": int(random.integers(2))}
            content = random.choice([label, label | {"w": 7}, {"tip": int(random.integers(9))}, {"retract": True}])
            events += [{"id": f"p{number}", "ts": ts + int(random.integers(3 * DAY)), **content}] * random.integers(
                1, 3
            )
    random.shuffle(events)

    with Driver(tmp_path, settings) as driver:
        predictions, outcomes = {}, {}
        for step, batch in enumerate(np.array_split(np.array(events), 40)):
            scored, known = [e for e in batch if "score" in e], [e for e in batch if "score" not in e]
            if step % 9 == 4:
                driver.feed(scored, known, commit=False)
                driver.restart()
            driver.feed(scored, known, at=START + step * HOUR, commit=step % 9 != 1)
            for event in scored:
                predictions.setdefault((event["id"], event["version"]), event)
            for event in known:
                outcomes.setdefault(event["id"], {})[event["ts"]] = event
            if step % 3 == 1 or step == 39:
                rows = store(driver).read(details=True)
                inputs = rows.ts, rows.output[:, 0], *rows.features.values(), rows.segments["country"], rows.weight
                outputs = rows.labellable, rows.label, rows.label_weight, rows.values["tip"], rows.outcome_ts
                assert as_dict(rows, *inputs, *outputs) == {
                    key: expected_row(event, outcomes.get(key[0], {}).values(), wait)
                    for key, event in predictions.items()
                }
        assert (rows.sampled, set(rows.inverse_rate), rows.unrecorded) == (False, {1}, {})
        assert driver.model()["stored_rows"] == len(predictions)
        start, end = sorted(rows.ts[[3, 90]].tolist())
        part = store(driver).read(start, end, fields=["device"])
        assert sorted(part.ts) == sorted(e["ts"] for e in predictions.values() if start <= e["ts"] < end)
        assert (list(part.features), part.segments, part.id) == (["device"], {}, None)


def test_a_later_prediction_takes_the_outcome_of_its_unit(tmp_path):
    settings = {"task": "regression", "labels": {"join_on": "unit", "applies_to": "latest", "wait": "2d"}, **QUIET}
    with Driver(tmp_path, settings) as driver:
        driver.feed(
            [{"id": "early", "unit": "u", "ts": START - 3 * HOUR, "prediction": 1}],
            [{"unit": "u", "ts": START - HOUR, "label": 5}],
        )
        assert labels(driver) == {"early": 5}
        driver.feed([{"id": "late", "unit": "u", "ts": START - 2 * HOUR, "prediction": 2}])
        assert labels(driver) == {"early": None, "late": 5}
        assert len(set(store(driver).read().unit) - {0}) == 1


def test_a_ranking_keeps_its_lists_and_grades_when_k_changes(tmp_path):
    with Driver(tmp_path, {"task": "ranking", "k": [1], **QUIET}) as driver:
        driver.feed([{"id": "short", "items": ["x", "y"]}, {"id": "unjudged", "items": ["z"]}])
        driver.feed(outcomes=[{"id": "short", "item": "x"}, {"id": "short", "item": "y", "grade": 3}])
        driver.restart({"task": "ranking", "k": [2], **QUIET})
        driver.feed([{"id": "long", "items": ["y", "x"], "relevance": {"x": 2}}])
        rows = store(driver).read(details=True)
    rows = rows.take(np.argsort(rows.id.tolist()))
    x, y, z = map(item_field_id, "xyz")
    assert (rows.output.tolist(), rows.depth.tolist()) == ([[y, x], [x, 0], [z, 0]], [2, 1, 1])
    assert set(zip(*map(listed, rows.grades), strict=True)) == {(0, x, 2), (1, x, 1), (1, y, 3)}
    assert np.isnan(rows.label).tolist() == [False, False, True]


def test_the_search_for_keys_equals_a_dict():
    random = np.random.default_rng(0)
    hashes = random.integers(2**64, size=5000, dtype=np.uint64)
    hashes[:500] >>= np.uint64(40)  # These all want the same slot.
    among = random.choice(hashes, 6000)
    last = {key: at for at, key in enumerate(among.tolist())}
    assert last_positions(hashes, among).tolist() == [last.get(key, -1) for key in hashes.tolist()]


def traffic(numbers, **more):
    return [{"id": f"id-{n}.", "score": 0.3, "amount": n, "device": "phone", "country": "BR", **more} for n in numbers]


def test_another_thread_reads_the_last_commit(tmp_path):
    with Driver(tmp_path, SETTINGS) as driver, ThreadPoolExecutor() as threads:
        committed = CommittedRows(driver.database, MODEL, store(driver).settings)
        assert len(threads.submit(committed.read, details=True).result()) == 0
        driver.feed(traffic(range(3), label=1))
        driver.feed(traffic([3]), [{"id": "id-0.", "ts": START + 1, "label": 0}], commit=False)
        driver.engine.save()
        assert threads.submit(committed.read).result().label.tolist() == [1, 1, 1]
        driver.database.commit()
        assert listed(threads.submit(committed.read).result().label) == [0, 1, 1, None]


def test_a_removed_field_is_deleted_and_an_added_one_is_unrecorded(tmp_path):
    with Driver(tmp_path, SETTINGS) as driver:
        driver.feed(traffic([0], secret="hidden", plan="gold"))
        assert "phone" in stored_text(driver)
        assert "hidden" not in stored_text(driver)
        features = {"amount": "categorical", "plan": "categorical"}
        driver.restart(SETTINGS | {"features": features, "values": ["tip"]})
        driver.feed(traffic([1], plan="gold"), [{"id": f"id-{n}.", "tip": 2} for n in (0, 1)])
        rows = store(driver).read()
        assert "phone" not in stored_text(driver)
    assert {name: column.tolist() for name, column in rows.features.items()} == {
        "amount": ["__missing__", "1"],
        "plan": ["__missing__", "gold"],
    }
    assert listed(rows.values["tip"]) == [None, 2]
    assert {name: list(marks) for name, marks in rows.unrecorded.items()} == {
        name: [True, False] for name in ("amount", "plan", "tip")
    }


def test_turning_rows_off_deletes_them(tmp_path):
    with Driver(tmp_path, SETTINGS) as driver:
        driver.feed(traffic(range(3)))
        driver.restart(SETTINGS | {"rows": "off"})
        driver.feed(traffic([4], label=1))
        assert stored_text(driver) == "[]"
        driver.restart(SETTINGS)
        driver.feed(outcomes=[{"id": "id-1.", "label": 1}])
        assert (labels(driver), driver.model()["stored_rows"]) == ({}, 0)


@pytest.mark.parametrize("edited", [SETTINGS | {"rows": {"keep": "1h"}}, {"models": {"other": SETTINGS}}])
@pytest.mark.parametrize(("hours", "left"), [(23, 3), (25, 0)])
def test_a_shorter_keep_or_a_removed_model_can_be_undone_for_a_day(tmp_path, edited, hours, left):
    with Driver(tmp_path, SETTINGS) as driver:
        driver.feed(traffic(range(3)))
        driver.advance(START + 2 * DAY)
        driver.restart(edited)
        for hour in (0, hours, hours):
            driver.advance(START + 2 * DAY + hour * HOUR)
            driver.restart()
        driver.restart(SETTINGS)
        assert driver.model()["stored_rows"] == left


def test_a_day_is_deleted_once_it_is_older_than_keep(tmp_path):
    with Driver(tmp_path, SETTINGS | {"rows": {"keep": "1d"}}) as driver:
        driver.feed([*traffic([0], ts=START - HOUR), *traffic([1]), *traffic([2], ts=START - 9 * DAY)])
        driver.advance(START + DAY - 1)
        assert set(labels(driver)) == {"id-0.", "id-1."}
        driver.advance(START + DAY)
        assert set(labels(driver)) == {"id-1."}
        assert "id-0." not in stored_text(driver)


@pytest.mark.parametrize(
    ("selection", "forgotten"),
    [
        (RowSelection(), range(6)),
        (RowSelection(START - 2 * DAY, START - DAY + 1), [2, 3, 4]),
        (RowSelection(version="2.0"), [1, 3, 5]),
        (RowSelection(ids=["id-4.", "unknown"]), [4]),
    ],
)
def test_forgotten_rows_are_gone_and_no_late_label_brings_them_back(tmp_path, selection, forgotten):
    with Driver(tmp_path, SETTINGS) as driver:
        for n in range(6):
            own = {"version": 1 + n % 2, "ts": START - 3 * DAY + n * 12 * HOUR, "device": f"id-{n}.", "label": 0}
            driver.feed(traffic([n], **own), commit=n < 4)
        assert store(driver).count(selection) == store(driver).forget(selection) == len(forgotten)
        driver.feed(outcomes=[{"id": f"id-{n}.", "label": 1} for n in range(6)])
        driver.restart()
        assert labels(driver) == {f"id-{n}.": 1 for n in range(6) if n not in forgotten}
        assert driver.model()["stored_rows"] == 6 - len(forgotten)
        assert not [n for n in forgotten if f"id-{n}." in stored_text(driver)]
