"""Tests a worker within the test's process, by handing requests straight to its forwarder."""

import threading

import pytest

from monitor.config.load import validated
from monitor.runtime.cluster.worker import Worker
from monitor.runtime.daemon.commands import Unavailable
from tests.driver import records
from tests.services.waiting import wait_for
from tests.system.cluster.workers import TIMEOUT, clustered


def test_a_request_that_raises_leaves_none_behind_it_unanswered(kafka, postgres):
    settings = clustered(kafka, postgres.database(), (kafka.topic(), kafka.topic()), models={"m": {"task": "binary"}})
    is_held, may_go_on = threading.Event(), threading.Event()

    def sound(post):
        return post(records("prediction", [{"id": 1, "score": 0.9}], None))

    def slow(post):
        is_held.set()
        may_go_on.wait(TIMEOUT)
        return sound(post)

    with Worker(lambda: validated(settings, "the test")) as worker:
        wait_for(lambda: not worker.why_not_ready, "the worker to be ready", TIMEOUT)
        worker.accept(slow)
        assert is_held.wait(TIMEOUT)
        taken_together = worker.accept(lambda post: 1 / 0), worker.accept(sound)
        may_go_on.set()
        for answer in taken_together:
            with pytest.raises(Unavailable, match="ZeroDivisionError"):
                answer.result(30)
