"""Sets up every test run: the plugins, seeded Hypothesis, and how pytest-xdist shares out the tests."""

import gc
import os

import pytest
from hypothesis import settings

# The workers and their child processes already fill the cores, so further BLAS threads only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest_plugins = ["tests.services.marker", "tests.services.fixtures", "tests.running"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARING_A_FIXTURE = ("dashboards",)
"""The folders whose files share a slow fixture. Each such folder is one xdist group, as is every other file."""
LONGEST_GROUPS = (
    "dashboards",
    "cluster.test_faults",
    "cluster.test_cluster",
    "upgrade.test_upgrade",
    "daemon.test_kafka",
    "daemon.test_quiet",
    "deploy.test_wheel",
    "faults.test_soak",
    "page.test_live",
    "daemon.test_stack",
    "replay.test_backtest",
    "checks.test_drops",
    "checks.test_cycles",
    "join.test_against_reference",
    "checks.test_baseline",
    "checks.test_arrivals",
    "config.test_reload",
    "cli.test_commands",
    "checks.test_drift",
    "replay.test_real_data",
    "metrics.test_intervals",
    "ingest.test_fuzz",
    "windows.test_buckets",
)
"""The groups that take longest. They start first, so that no worker is left with a long group at the end of the run."""


def _group(item):
    folder = item.path.parent.name
    return folder if folder in SHARING_A_FIXTURE else f"{folder}.{item.path.stem}"


def pytest_itemcollected(item):
    """Sends the tests of one group to one worker, so that the fixtures that they share are made once."""
    item.add_marker(pytest.mark.xdist_group(_group(item)))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ranks = {group: rank for rank, group in enumerate(LONGEST_GROUPS)}
    items.sort(key=lambda item: ranks.get(_group(item), len(ranks)))


def pytest_collection_finish():
    """Keep the garbage collector from searching the imported libraries again and again."""
    gc.freeze()
    gc.set_threshold(50_000)
