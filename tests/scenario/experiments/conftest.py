from contextlib import ExitStack
from itertools import count

import numpy as np
import pytest

from tests.scenario.experiments import trials
from tests.scenario.experiments.trials import Trial


@pytest.fixture(autouse=True)
def _same_ids(monkeypatch):
    """An id's hash decides its row's group, so a test's ids must not depend on the tests that ran before it."""
    monkeypatch.setattr(trials, "_ids", count())


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def start(tmp_path_factory):
    """Gives a function that starts a Trial: `start(model_settings, **experiment_settings)`."""
    with ExitStack() as opened:
        yield lambda *model, **given: opened.enter_context(Trial(tmp_path_factory.mktemp("state"), *model, **given))
