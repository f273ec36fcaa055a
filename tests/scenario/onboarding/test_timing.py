"""The periods and the wait that `init` drafts for traffic of different paces."""

import numpy as np
import pytest
import yaml

from monitor.core.times import DAY, HOUR, MINUTE, SECOND, iso
from monitor.onboarding.infer import infer_configuration
from tests.driver import START


def drafted(times, delays=None, until=None, **columns):
    """Returns the model's settings and the text. Outcomes come after `delays`, and are cut off at `until`."""
    rows = [
        {"id": f"p{at}", "ts": iso(START + int(time)), "score": at % 97 / 97}
        | {name: values[at] for name, values in columns.items()}
        for at, time in enumerate(times)
    ]
    outcomes = None
    if delays is not None:
        known = [(at, int(time)) for at, time in enumerate(times + delays) if until is None or time < until]
        outcomes = [{"id": f"p{at}", "ts": iso(START + time), "label": at % 2} for at, time in known]
    text = infer_configuration(rows, outcomes, "m").text
    return yaml.safe_load(text)["models"]["m"], text


def steady(per_day, span):
    return np.arange(per_day * span // DAY) * (DAY // per_day)


def batches(count, every, size=1000, lasting=10 * MINUTE):
    return np.concatenate([at * every + np.arange(size) * (lasting // size) for at in range(count)])


PACES = {
    "a minute of heavy traffic": (steady(1_000_000, MINUTE), None, None),
    "days of moderate traffic": (steady(1000, 3 * DAY), None, None),
    "office hours": (batches(3, DAY, lasting=8 * HOUR), None, None),
    "hourly batches": (batches(12, HOUR, 200, MINUTE), None, None),
    "two samples a month apart": (batches(2, 30 * DAY), None, None),
    "one batch with one time": (np.zeros(300, int), None, None),
    "stray times": (np.append(steady(2000, DAY), [-900 * DAY, -400 * DAY, 700 * DAY]), None, None),
    "four weeks of 24 a day": (steady(24, 28 * DAY), ["24h", "7d"], None),
    "half a day of 24 a day": (steady(24, 12 * HOUR), ["24h", "7d"], None),
    "10 a day": (steady(10, 28 * DAY), ["24h", "7d", "30d"], "21d"),
    "1 a day": (steady(1, 90 * DAY), ["24h", "7d", "30d"], "84d"),
    "nightly batches": (batches(3, DAY), ["24h", "7d"], None),
    "dates without a time of day": (batches(2, DAY, lasting=0), ["24h", "7d"], None),
    "weekly batches": (batches(3, 7 * DAY), ["7d", "30d"], "28d"),
    "monthly batches": (batches(3, 31 * DAY), ["30d"], "84d"),
}


@pytest.mark.parametrize(("times", "windows", "baseline"), PACES.values(), ids=PACES)
def test_periods_follow_the_pace_and_not_the_length_of_the_sample(times, windows, baseline):
    model, text = drafted(times)
    assert (model.get("bucket"), model.get("windows"), model.get("baseline")) == (None, windows, baseline), text


@pytest.mark.parametrize(
    ("per_day", "one_in", "windows", "baseline"),
    [
        (1000, 20, None, None),
        (1000, 250, ["15m", "1h", "6h", "24h", "7d", "30d"], "42d"),
        (200, 10, ["24h", "7d"], None),
        (200, 40, ["24h", "7d", "30d"], "35d"),
    ],
)
def test_a_rare_class_needs_longer_periods(per_day, one_in, windows, baseline):
    times = steady(per_day, 4 * DAY)
    model, text = drafted(times, label=[int(at % one_in == 0) for at in range(len(times))])
    assert (model.get("windows"), model.get("baseline")) == (windows, baseline), text


@pytest.mark.parametrize(
    ("span", "slowest", "is_cut_off", "wait", "is_question"),
    [
        (60 * DAY, 10 * HOUR, True, "1d", False),
        (60 * DAY, 130 * DAY, True, "120d", True),
        (60 * DAY, 130 * DAY, False, "180d", False),
        (10 * MINUTE, HOUR, True, "7d", True),
        (10 * MINUTE, 20 * SECOND, True, "1h", False),
    ],
)
def test_the_wait_is_a_question_if_the_sample_ends_before_the_labels_do(span, slowest, is_cut_off, wait, is_question):
    times, delays = np.arange(2000) * (span // 2000), np.random.default_rng(0).integers(slowest, size=2000)
    model, text = drafted(times, delays, span if is_cut_off else None)
    assert (model["labels"]["wait"], f"wait: {wait}  # CHECK" in text) == (wait, is_question), text


def test_a_field_that_follows_the_calendar_is_no_feature():
    times = steady(24, 60 * DAY)
    days = (times // DAY).tolist()
    prices = np.random.default_rng(0).random(60).tolist()
    model, text = drafted(
        times,
        month=[("Dec", "Jan", "Feb")[(day + 10) // 31] for day in days],
        day_of_year=[(day + 344) % 365 for day in days],
        weekday=[day % 7 for day in days],
        holiday=[day == 14 for day in days],
        daily_price=[prices[day] for day in days],
    )
    assert [*model["features"]] == ["weekday", "holiday", "daily_price"]
    assert "month is left out: it follows the calendar" in text


def test_a_few_days_do_not_show_that_the_weekday_returns():
    times = steady(24, 5 * DAY)
    assert [*drafted(times, weekday=(times // DAY).tolist())[0]["features"]] == ["weekday"]
