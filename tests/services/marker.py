"""The pytest plugin that marks a test `system` if it needs an outside service.

`make test-system` runs the marked tests, and `make test` runs the others. The marker follows from the fixtures that a
test uses, directly or through other fixtures. A test that calls `request.getfixturevalue` must carry the marker itself.
"""

import pytest

SERVICE_FIXTURES = {
    "amtool",
    "chromium",
    "docker_compose",
    "grafana_library",
    "installed",
    "kafka",
    "kustomize",
    "own_kafka",
    "own_postgres",
    "postgres",
    "promtool",
    "s3",
    "secure_kafka",
    "start_alertmanager",
    "start_prometheus",
    "systemd_analyze",
}
"""The fixtures that run an outside program. `installed` is the wheel, which pip installs from a package index."""

_running: list[pytest.Item] = []


def pytest_configure(config):
    config.addinivalue_line("markers", "system: needs an outside service, and runs in `make test-system`")


def pytest_itemcollected(item):
    if SERVICE_FIXTURES.intersection(item.fixturenames):
        item.add_marker(pytest.mark.system)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    _running.append(item)
    try:
        return (yield)
    finally:
        _running.pop()


def fail_unless_marked(service: str) -> None:
    """Fail the running test if it lacks the marker, so that `make test` never fetches or starts a service."""
    if _running and not _running[-1].get_closest_marker("system"):
        advice = "add pytest.mark.system to it, or add its fixture to SERVICE_FIXTURES in tests/services/marker.py"
        pytest.fail(f"this test needs {service}: {advice}", pytrace=False)
