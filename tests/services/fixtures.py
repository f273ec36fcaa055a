"""The pytest plugin that starts the real services, fetching them on first use.

A test whose service cannot be had is skipped, or fails under `MONITOR_REQUIRE_SERVICES=1`.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from pydantic import SecretStr

from tests.services import programs
from tests.services.alertmanager import Alertmanager
from tests.services.broker import Broker, SecureBroker, shared_broker
from tests.services.grafana_data import grafana_data
from tests.services.marker import fail_unless_marked
from tests.services.packages import Unavailable
from tests.services.postgres import Postgres
from tests.services.prometheus import Prometheus
from tests.services.s3 import S3


@cache
def _fetch_once(program: Callable[[], Path]) -> Path | Unavailable:
    try:
        return program()
    except Unavailable as error:
        return error


def require(program: Callable[[], Path]) -> Path:
    fail_unless_marked(program.__name__)
    found = _fetch_once(program)
    if isinstance(found, Unavailable):
        reason = f"{program.__name__} is missing: {found}"
        if os.environ.get("MONITOR_REQUIRE_SERVICES") == "1":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    return found


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """A broker shared by all tests on all workers. Take topics from `.topic()`, and leave it running."""
    require(programs.kafka_jars)
    # The folders of the pytest-xdist workers lie in one folder for the whole run.
    folder = tmp_path_factory.getbasetemp()
    with shared_broker(folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) as broker:
        yield broker


@pytest.fixture
def own_kafka(tmp_path_factory):
    """A running broker that the test may `.stop()` and `.start()`."""
    require(programs.kafka_jars)
    with Broker(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


@pytest.fixture(scope="module")
def secure_kafka(tmp_path_factory):
    """A broker that also has `.secure_address` and the `.client_options` for it."""
    require(programs.kafka_jars)
    with SecureBroker(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    """A server shared by all tests. Take URLs from `.database()`, and leave it running."""
    require(programs.postgres)
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture
def own_postgres(tmp_path_factory):
    """A running server that the test may `.stop()`, and start again."""
    require(programs.postgres)
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """An S3 server. Take buckets from `.bucket()`, and give each client its `.environment`."""
    require(programs.seaweedfs)
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.system)])
def state(request, tmp_path):
    """An empty location for a `Database`. The test runs once with SQLite and once with PostgreSQL."""
    return tmp_path if request.param == "sqlite" else SecretStr(request.getfixturevalue("postgres").database())


@pytest.fixture(scope="session")
def promtool():
    return require(programs.promtool)


@pytest.fixture(scope="session")
def amtool():
    return require(programs.amtool)


@pytest.fixture(scope="session")
def docker_compose():
    return require(programs.docker_compose)


@pytest.fixture(scope="session")
def chromium():
    return require(programs.chromium)


@pytest.fixture(scope="session")
def grafana_library():
    """The `node_modules` folder that holds `@grafana/data`."""
    return require(grafana_data)


@pytest.fixture
def start_alertmanager(tmp_path_factory):
    """`start_alertmanager(webhook_url)` gives a running Alertmanager."""
    require(programs.alertmanager)
    yield from _starter(Alertmanager, tmp_path_factory)


@pytest.fixture
def start_prometheus(tmp_path_factory):
    """`start_prometheus(target, alertmanager=None)` gives a running Prometheus, whose first scrape is yet to come."""
    require(programs.prometheus)
    yield from _starter(Prometheus, tmp_path_factory)


def _starter(kind, tmp_path_factory):
    with ExitStack() as started:

        def start(*args, **kwargs):
            server = kind(tmp_path_factory.mktemp(kind.__name__.lower()), *args, **kwargs)
            server.process.start()
            started.callback(server.process.kill)
            return server

        yield start
