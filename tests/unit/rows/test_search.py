"""Tests the search for slices on simulated losses, where the faulty rows are known."""

import numpy as np
import pytest
from scipy.special import expit

from monitor.rows.conditions import of_categories, of_numbers
from monitor.rows.search import find_slices
from monitor.stats.concentration import LossChange

COUNTRIES, DEVICES = ["BR", "DE", "IN", "US"], ["ios", "android", "web"]


class Table:
    """Rows of two periods with an error rate of 10%. `x0` drifts, and `x1` says how hard a case is."""

    def __init__(self, seed, now=1500, past=4000, units=None):
        self.random = random = np.random.default_rng(seed)
        size = now + past
        self.is_now = np.arange(size) >= past
        self.unit = None if units is None else units(size)
        # A unit keeps its features and its luck.
        self.draw = np.arange(size) if units is None else self.unit
        self.x = random.normal(size=(8, size))[:, self.draw]
        self.x[0] += self.is_now
        self.country, self.device = random.integers(4, size=size)[self.draw], random.integers(3, size=size)[self.draw]
        self.chance = expit(-2.5 + self.x[1])
        self.weight = np.ones(size)

    def fail(self, rows, chance=0.6):
        self.chance = np.where(rows & self.is_now, chance, self.chance)
        return self

    def search(self):
        loss = (self.random.random(len(self.chance))[self.draw] < self.chance).astype(float)
        fields = [of_numbers(f"x{at}", values, self.is_now) for at, values in enumerate(self.x)]
        fields.append(of_categories("country", self.country, COUNTRIES, self.is_now))
        fields.append(of_categories("device", self.device, DEVICES, self.is_now))
        return find_slices(LossChange(loss, self.weight, self.is_now.astype(int), self.unit, (0, 1)), fields)


def wheres(found):
    return [each.where for each in found]


@pytest.mark.parametrize("seed", range(3))
def test_a_fault_in_two_fields_is_the_only_slice(seed):
    table = Table(seed)
    faulty = (table.country == 0) & (table.device == 0)
    (found,) = table.fail(faulty).search()
    assert found.where == {"country": "BR", "device": "ios"}
    assert (found.rows == faulty).all()
    assert 0.7 < found.share <= 1


@pytest.mark.parametrize("seed", range(3))
def test_a_fault_in_one_field_gets_no_second(seed):
    table = Table(seed, now=6000)
    assert wheres(table.fail(table.country == 0).search()) == [{"country": "BR"}]


def test_a_range_is_found_with_its_category():
    table = Table(0, now=4000)
    faulty = (table.device == 2) & (table.x[5] >= 1)
    (found,) = table.fail(faulty).search()
    low, words = found.where["x5"].split(" ", 1)
    assert (float(low), words, found.where["device"]) == (pytest.approx(1, abs=0.1), "or more", "web")
    assert (found.rows == (table.device == 2) & (table.x[5] >= float(low))).all()


@pytest.mark.parametrize(("value", "text"), [(np.nan, "__missing__"), (-999, "under -")])
def test_values_that_the_past_never_had_are_a_slice(value, text):
    table = Table(0)
    broken = table.is_now & (table.random.random(len(table.chance)) < 0.12)
    table.x[3, broken] = value
    (found,) = table.fail(broken).search()
    assert list(found.where) == ["x3"]
    assert found.where["x3"].startswith(text)
    assert (found.rows == broken)[table.is_now].all()


def test_two_faults_share_the_added_loss():
    table = Table(0, now=8000)
    first, second = (table.country == 0) & (table.device == 0), (table.country == 1) & (table.device == 1)
    found = table.fail(first, 0.7).fail(second, 0.4).search()
    assert wheres(found) == [{"country": "BR", "device": "ios"}, {"country": "DE", "device": "android"}]
    assert [each.share for each in found] == pytest.approx([2 / 3, 1 / 3], abs=0.08)


EVEN = {
    "healthy": lambda chance: chance,
    "added": lambda chance: chance + 0.1,
    "multiplied": lambda chance: 2 * chance,
    "flipped": lambda chance: 0.8 * chance + 0.2 * (1 - chance),
}


@pytest.mark.parametrize("fault", EVEN)
def test_an_even_fault_has_no_slice(fault):
    for seed, now in enumerate([100, 300, 1000, 3000, 20_000]):
        table = Table(seed, now)
        assert not table.fail(True, EVEN[fault](table.chance)).search()


def test_a_few_heavy_rows_are_no_slice():
    for seed in range(5):
        table = Table(seed)
        table.weight = np.where(table.random.random(len(table.chance)) < 0.02, 200.0, 1)
        assert not table.fail(True, table.chance + 0.1).search()


def test_weights_decide_which_slice_is_the_worst():
    table = Table(0, now=8000)
    table.weight = np.where(table.country == 1, 30.0, 1)
    table.fail((table.country == 0) & (table.device == 0), 0.9).fail((table.country == 1) & (table.device == 1), 0.4)
    assert table.search()[0].where["device"] == "android"


def test_a_few_unlucky_units_are_no_slice():
    def claims(knows_units):
        tables = [Table(seed, 3000, 6000, lambda size: np.arange(size) // 30) for seed in range(8)]
        for table in tables:
            table.unit = table.unit if knows_units else None
        return sum(bool(table.fail(True, table.chance + 0.1).search()) for table in tables)

    assert claims(knows_units=False) > 4
    assert claims(knows_units=True) == 0


def test_units_that_keep_to_their_own_past_hide_no_fault():
    table = Table(0, 3000, 6000, lambda size: np.arange(size) % 40)
    table.draw = np.arange(len(table.unit))
    assert wheres(table.fail(table.country == 0).search()) == [{"country": "BR"}]


@pytest.mark.parametrize("values", [np.nan, 0, np.inf, [1e-300, 1e300], [-1.7e308, 1.7e308], [0.1, 0.1 + 2e-17]])
def test_odd_numbers_have_conditions_that_say_what_they_hold(values):
    values = np.resize(np.array(values, float), 200)
    conditions = of_numbers("x", values, np.ones(200, bool))
    for at in range(1, len(conditions)):
        text = conditions.text(at).replace("under", "-inf to").replace("or more", "to inf")
        low, high = map(float, text.split(" to "))
        assert (conditions.holds(at) == (low <= values) & (values < high)).all()


def test_a_drift_among_hard_cases_is_no_slice():
    """Hard cases with a high `x0` have become commoner, but only at the cost of the hard cases with a low `x0`."""
    table = Table(0, 10_000, 10_000)
    table.chance = np.where(table.country == 0, 0.6, 0.02)
    assert not table.search()


def test_a_model_that_guesses_everywhere_has_no_slice():
    table = Table(0, 5000)
    table.chance = np.where(table.country == 0, 0.02, 0.5)
    assert not table.fail(True, 0.5).search()


def test_a_hard_slice_that_has_grown_is_named():
    table = Table(0, 5000)
    table.country[table.is_now & (table.random.random(len(table.chance)) < 0.25)] = 0
    table.chance = np.where(table.country == 0, 0.6, 0.02)
    assert wheres(table.search()) == [{"country": "BR"}]
