"""The cells' layouts are part of the stored format, so they are pinned here against keys that are written by hand."""

import pkgutil
from importlib import import_module

import numpy as np

import monitor.tasks
from monitor.aggregates import keys, units
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import Stat
from monitor.stats import moments

# By code: each field's lowest bit, and the columns in order.
STORED = {
    0: ({}, ("with_class", "positive")),
    1: ({}, ()),
    2: ({"stream": 12, "bin": 0}, ()),
    3: ({"bin": 10, "served": 0}, ("probability",)),
    4: ({"bin": 2, "label": 1, "served": 0}, ("score", "log_loss", "squared_error")),
    5: ({"label": 10, "served": 0}, ()),
    6: ({"bin": 0}, ("log_loss",)),
    7: ({"rank": 0}, ()),
    8: ({"class_index": 13, "bin": 1, "is_label": 0}, ()),
    9: ({"bin": 0}, ("value", "squared")),
    10: ({"bin": 0}, ("value",)),
    11: ({"bin": 5, "error_magnitude": 0}, ("steps", "steps_squared", "squared_error")),
    12: ({"bin": 5, "error_magnitude": 0}, ("remainder", "remainder_squared", "steps_times_remainder")),
    13: ({"k": 4, "metric": 1, "is_positive": 0}, ("value", "squared")),
    14: ({"code": 16, "bin": 0}, ("value", "squared")),
    15: ({"feature": 16, "bin": 8, "unused": 0}, ("excess_weight", "excess_weight_squared")),
    16: ({"kind": 5, "magnitude": 0}, ("loss", "squared")),
    17: ({"feature": 16, "bin": 8, "kind": 5, "magnitude": 0}, ("loss", "squared")),
    18: ({"bin": 1, "is_right": 0}, ()),
    19: ({"served": 0}, ()),
    20: ({"band": 8, "label": 7, "bin": 1, "served": 0}, ()),
    21: ({"code": 17, "stratum": 10, "size": 1, "is_squared": 0}, ("one", "y", "y2")),
    22: ({"served": 13, "bin": 1, "is_label": 0}, ()),
    23: ({"served": 14, "bin": 5, "is_right": 4, "rank": 0}, ("log_loss",)),
    24: ({"kind": 10, "served": 0}, ("unseen_squares",)),
    25: (
        {"probe": 14, "stratum": 12, "is_reported": 11, "magnitude": 6, "unit_group": 0},
        ("value", "weighted_value", "weighted_square"),
    ),
    26: ({"level": 11, "bin": 1, "is_covered": 0}, ("value", "squared")),
    27: ({"kind": 22, "set": 10, "bin": 0}, ("value", "squared")),
    28: ({"bin": 0}, ("cases",)),
    62: ({"probe": 8, "stratum": 6, "unit_group": 0}, ("value", "weighted_value", "weighted_square")),
    63: ({"is_own": 20, "statistic": 14, "cell": 0}, ()),
}


def test_each_statistic_has_its_own_code_and_its_stored_layout():
    tasks = [import_module(module.name) for module in pkgutil.iter_modules(monitor.tasks.__path__, "monitor.tasks.")]
    declared = {
        each for owner in (Stat, moments, units, *tasks) for each in vars(owner).values() if isinstance(each, Statistic)
    }
    # The binary task declares the same cells again, with columns.
    declared.remove(Stat.PREDICTIONS)
    layouts = {
        each.code: ({name: each.pack(**{name: 1}).bit_length() - 1 for name in each.fields}, each.columns)
        for each in declared
    }
    assert (layouts, len(declared)) == (STORED, len(STORED))


def test_a_key_has_its_stored_bits():
    key = keys.in_segment(keys.pack(np.array([0xABCD]), Stat.DELAY, 0x123456, imputed=True), 0x7EEF)
    assert key.tolist() == [0x7EEF << 47 | 0xABCD << 31 | (64 + 2) << 24 | 0x123456]
    parts = keys.segment_of(key), keys.version_of(key), keys.statistic_of(keys.as_observed(key)), keys.cell_of(key)
    assert np.concatenate(parts).tolist() == [0x7EEF, 0xABCD, 2, 0x123456]
