import os

import pytest
from hypothesis import settings

# The workers and their child processes already fill the cores, so further BLAS threads only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest_plugins = ["tests.services.marker", "tests.services.fixtures", "tests.running"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARING_A_FIXTURE = ("dashboards", "page")
"""The folders whose files have a slow one in common."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that may share a fixture go to one worker, which makes it once."""
    for item in items:
        folder = item.path.parent.name
        item.add_marker(
            pytest.mark.xdist_group(folder if folder in SHARING_A_FIXTURE else f"{folder}.{item.path.stem}")
        )
