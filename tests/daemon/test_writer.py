"""The thread that writes, as the routes see it."""

import pytest

from monitor.config.settings import Settings
from monitor.daemon.service import Service
from monitor.daemon.tasks import Unavailable


def test_a_task_that_comes_after_the_stop_is_refused(tmp_path):
    """A worker that is no longer the evaluator stops its writer, and goes on serving the requests under way."""
    with Service(lambda: Settings.model_validate({"state": tmp_path, "models": ["m"]})) as service:
        assert service.writer.submit(lambda session: "done").result(30) == "done"
    with pytest.raises(Unavailable, match="stopping"):
        service.writer.submit(lambda session: "done").result(5)
