"""Tests the rules of a join by unit, one example each: several outcomes, expiry, bad events, edits and the limits."""

from dataclasses import replace

import pytest
from pydantic import ValidationError

from monitor.config.model import ModelSettings
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR
from monitor.ingest.decoder import Decoder
from monitor.join import unit_limits
from monitor.store.state import StateStore
from tests.driver import START, Driver, column, records, values


def model(task="binary", **labels):
    return {"task": task, "bucket": "1d", "labels": {"wait": "30d", "join_on": "unit"} | labels}


def scored(day, unit="ann", **fields):
    return {"id": f"{unit} {day}", "unit": unit, "ts": START + round(day * DAY), "score": 0.9} | fields


def forecast(day, prediction):
    return {"id": day, "unit": "ann", "ts": START + round(day * DAY), "prediction": prediction}


def outcome(day, label=1, unit="ann", **fields):
    return {"unit": unit, "ts": START + round(day * DAY), "label": label} | fields


def positives(driver):
    return sum(driver.total()["confusion"]["counts"][1])


def test_an_outcome_applies_to_the_wait_before_it_with_both_ends(tmp_path):
    with Driver(tmp_path, model()) as driver:
        driver.feed([*map(scored, (0, 1, 31, 32)), scored(20, "bob")], [outcome(31)], at=START + 32 * DAY)
        assert (driver.total()["predictions"], driver.total()["labelled"]) == (5, 2)


def test_a_later_label_is_a_correction_and_the_report_says_so(tmp_path):
    with Driver(tmp_path, model()) as driver:
        driver.feed(map(scored, (0, 10, 20)), [outcome(5, 0), outcome(25, 1)], at=START + 25 * DAY)
        assert (positives(driver), driver.model()["irregular"]) == (3, {})
        driver.feed([], [outcome(35, 0)], at=START + 30 * DAY)
        assert (positives(driver), driver.model()["irregular"]) == (1, {"replaced_labels": 2})
        assert any("2 predictions had their label replaced" in note for note in driver.report()["notes"])


def test_daily_actuals_go_to_their_own_forecasts_and_are_corrected_by_their_time(tmp_path):
    with Driver(tmp_path, model("regression", applies_to="latest")) as driver:
        driver.feed([forecast(0, 10), forecast(2, 30)], [outcome(0.9, 11), outcome(1.9, 22)], at=START + 3 * DAY)
        driver.feed([forecast(1, 20)], [outcome(2.9, 33)])
        assert values(driver.total())["mae"] == pytest.approx(2)
        driver.feed([], [outcome(0.9, 14)])
        assert values(driver.total())["mae"] == pytest.approx(3)


def test_a_span_stays_cut_after_its_successor_has_expired(tmp_path):
    with Driver(tmp_path, model("regression", wait="4d", applies_to="latest")) as driver:
        driver.feed([forecast(2, 20)], at=START + 2 * DAY)
        driver.feed([forecast(1, 10)], [outcome(3, 21)], at=START + 6 * DAY)
        driver.advance(START + 8 * DAY)
        driver.restart()
        assert driver.model()["stored_ids"] == 1
        driver.feed([], [outcome(1.5, 13)])
        assert (driver.total()["labelled"], values(driver.total())["mae"]) == (2, pytest.approx(2))


def test_a_prediction_keeps_the_wait_that_it_was_read_under(tmp_path):
    with Driver(tmp_path, model(wait="2d", grace="9d")) as driver:
        driver.feed([scored(0)])
        driver.restart(model(wait="9d"))
        driver.feed([scored(1)], [outcome(5)], at=START + 5 * DAY)
        assert driver.total()["labelled"] == 1


@pytest.mark.parametrize("edit", [{"join_on": "id"}, {"applies_to": "latest"}])
def test_the_way_of_joining_cannot_change_under_stored_sums(tmp_path, edit):
    with Driver(tmp_path, model()) as driver:
        driver.feed([scored(0)])
        with pytest.raises(UserError, match=f"`labels.{next(iter(edit))}` was"):
            driver.restart(model(**edit))


def test_a_state_from_before_these_settings_was_joined_by_id(tmp_path):
    with Driver(tmp_path, model(join_on="id")) as driver:
        driver.feed([scored(0)])
        schema = driver.engine.models["m"].codebook.documents["shape"]
        del schema.fixed["labels.join_on"], schema.fixed["labels.applies_to"]
        StateStore(driver.database, "m").save({"shape": schema})
        driver.database.commit()
        driver.restart()
        driver.feed([], [{"id": "ann 0", "label": 1}])
        assert driver.total()["labelled"] == 1
        with pytest.raises(UserError, match="was id and is now unit"):
            driver.restart(model())


def test_latest_needs_a_join_by_unit():
    with pytest.raises(ValidationError, match="needs `join_on: unit`"):
        ModelSettings.model_validate(model(join_on="id", applies_to="latest"))


def test_a_unit_may_be_made_of_several_fields(tmp_path):
    with Driver(tmp_path, model() | {"fields": {"unit": ["shop", "sku"]}}) as driver:
        predictions = [scored(0, id=1, shop=1, sku=23), scored(0, id=2, shop=12, sku=3), scored(0, id=3, shop=1)]
        assert driver.feed(predictions, [outcome(0, shop="1", sku="23")]) == {"accepted": 3, "rejected": 1}
        assert driver.total()["labelled"] == 1


def test_events_that_cannot_be_placed_are_rejected_or_counted(tmp_path):
    decoder = Decoder({"m": ModelSettings.model_validate(model())})
    untimed = {"unit": "ann", "label": 1}
    for source in (records("outcome", [untimed], None), replace(records("outcome", [untimed], 1), is_history=True)):
        assert [reject.reason for reject in decoder.decode(source).rejects] == ["missing_ts"]
    for kind, event in {"prediction": scored(0, None), "outcome": outcome(0, unit=None, id=1)}.items():
        [reject] = decoder.decode(records(kind, [event], START)).rejects
        assert (reject.reason, reject.detail) == (
            "missing_unit",
            f"the {kind} has no unit, which `join_on: unit` needs",
        )
    # A row of a file that has its own label needs nothing to be joined by.
    assert len(column(decoder.decode(records("prediction", [{"score": 0.9, "label": 1}], None)), "ts")) == 1
    with Driver(tmp_path, model()) as driver:
        driver.feed([scored(0)], [untimed], at=START + HOUR)
        assert (driver.total()["labelled"], driver.model()["irregular"]) == (1, {"untimed_outcomes": 1})


def test_a_reference_file_joins_each_row_with_its_own_label(tmp_path):
    (tmp_path / "holdout.csv").write_text("unit,score,label\nann,0.9,1\nann,0.8,0\n,0.1,0\nbob,0.2,\n")
    with Driver(tmp_path / "state", model() | {"reference": str(tmp_path / "holdout.csv")}) as driver:
        [reference] = driver.engine.models["m"].view().references.values()
        assert (reference.predictions, reference.labelled, reference.rejects) == (4, 3, [])
        assert reference.whole["accuracy"].value == pytest.approx([2 / 3])


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(unit_limits, "MAX_RECORDS", 10)
    monkeypatch.setattr(unit_limits, "MAX_PAIRS", 40)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_busy_unit_is_cut_off_counted_and_let_in_again(tmp_path, small_limits, restarts):
    steps = [
        ([*(scored(n / 100, label=0) for n in range(12)), scored(0, "bob")], [], {"accepted": 11, "skipped": 2}),
        (
            [scored(0.0), scored(0.11)],
            [outcome(1 + n / 100) for n in range(5)],
            {"accepted": 4, "duplicate": 1, "skipped": 2},
        ),
        ([], [outcome(1, unit="bob"), outcome(2)], {"accepted": 1, "skipped": 1}),
    ]
    with Driver(tmp_path, model()) as driver:
        for predictions, outcomes, statuses in steps:
            assert driver.feed(predictions, outcomes, at=START + 2 * DAY) == statuses
            if restarts:
                driver.restart()
        assert (driver.total()["predictions"], positives(driver)) == (11, 11)
        # The outcomes are the two inline labels of the skipped predictions, and two that came by unit.
        assert driver.model()["irregular"] == {"busy_unit_predictions": 3, "busy_unit_outcomes": 4}
        assert any("4 outcomes were skipped" in note for note in driver.report()["notes"])
        driver.advance(START + 40 * DAY)
        assert driver.feed([scored(40)], [outcome(40)]) == {"accepted": 2}


@pytest.mark.parametrize(
    ("applies_to", "days", "taken"), [("all", range(6), 4), ("latest", range(6), 6), ("latest", [0] * 6, 4)]
)
def test_predictions_give_way_before_outcomes_do(tmp_path, small_limits, applies_to, days, taken):
    with Driver(tmp_path, model(applies_to=applies_to)) as driver:
        driver.feed([], [outcome(6 + n) for n in range(5)], at=START + 20 * DAY)
        assert driver.feed([scored(day, id=n) for n, day in enumerate(days)])["accepted"] == taken
        assert driver.feed([], [outcome(11 + n) for n in range(5)]) == {"accepted": 5}


def test_a_join_by_unit_has_no_default_wait():
    with pytest.raises(ValidationError, match="`join_on: unit` needs `wait`"):
        ModelSettings.model_validate({"task": "binary", "labels": {"join_on": "unit"}})


def test_a_whole_number_is_one_unit_with_or_without_a_decimal_point(tmp_path):
    with Driver(tmp_path, model()) as driver:
        predictions = [scored(0, unit) for unit in (7, "8.0", "a", "9")]
        driver.feed(predictions, [outcome(1, unit=unit) for unit in ("7.0", 8, "a.0", "09")], at=START + DAY)
        assert (positives(driver), driver.model()["waiting_outcomes"]) == (2, 2)


@pytest.mark.parametrize(("delivered", "labelled", "counted"), [(10, 11, 0), (11, 11, 0), (14, 8, 1)])
def test_an_outcome_that_misses_forgotten_predictions_is_counted(tmp_path, delivered, labelled, counted):
    with Driver(tmp_path, model(wait="10d", grace="1d")) as driver:
        for day in range(delivered + 1):
            driver.feed([scored(day)], [outcome(10)] if day == delivered else [], at=START + day * DAY)
        assert (positives(driver), driver.model()["irregular"].get("outcomes_past_grace", 0)) == (labelled, counted)


def test_old_outcomes_that_are_sent_with_their_history_miss_nothing(tmp_path):
    with Driver(tmp_path, model(wait="10d")) as driver:
        driver.feed(map(scored, range(40)), [outcome(10)], at=START + 40 * DAY)
        assert (positives(driver), driver.model()["irregular"]) == (11, {})


@pytest.mark.parametrize(("slow", "is_noted"), [(15, False), (50, True)])
def test_a_wait_that_many_outcomes_miss_gets_a_note(tmp_path, slow, is_noted):
    with Driver(tmp_path, model(wait="2d")) as driver:
        driver.feed([scored(0, unit) for unit in range(200)], at=START)
        driver.feed([], [outcome(2.5 if unit < slow else 2, unit=unit) for unit in range(200)], at=START + 60 * HOUR)
        assert any(f"{slow} outcomes found no prediction" in note for note in driver.report()["notes"]) == is_noted
