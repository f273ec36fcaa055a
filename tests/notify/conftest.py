from tests.faults.conftest import start_inside  # noqa: F401
