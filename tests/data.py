"""Finds and reads the public data sets, which are kept outside the repository.

A test whose file is absent is skipped, or fails under `MONITOR_REQUIRE_SERVICES=1`.
"""

import json
import os
from functools import cache
from pathlib import Path

import pyarrow.csv
import pytest

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "data"
CENSUS = tuple(f"census_{year}.csv.gz" for year in range(2015, 2019))


def path(name):
    if not (FOLDER / name).is_file():
        reason = f"the data file {name} is missing from {FOLDER}"
        if os.environ.get("MONITOR_REQUIRE_SERVICES") == "1":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    return FOLDER / name


def expected():
    """Returns the reference values, which scikit-learn and trec_eval computed in one batch."""
    return json.loads(path("expected.json").read_text())


@cache
def table(*names):
    """Returns the rows of the named files as one Arrow table, read without the project's own reader."""
    return pyarrow.concat_tables(pyarrow.csv.read_csv(path(name)) for name in names)
