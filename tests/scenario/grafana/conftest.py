from contextlib import ExitStack, closing

import pytest

from tests.scenario.grafana.stand_in import StandIn


@pytest.fixture
def start_grafana(monkeypatch):
    monkeypatch.delenv("GRAFANA_TOKEN", raising=False)
    with ExitStack() as started:
        yield lambda **options: started.enter_context(closing(StandIn(**options)))


@pytest.fixture
def grafana(start_grafana):
    return start_grafana()
