from tests.scenario.faults.conftest import start_inside  # noqa: F401
