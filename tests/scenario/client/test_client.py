"""The client, against a daemon, a broker, and neither."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import requests

from monitor import Client, UserError, evaluate
from tests.running import Daemon
from tests.services.process import Process
from tests.services.waiting import free_port, wait_for

SERVICE, NOTEBOOK = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/http.md").read_text(), re.DOTALL
)
CHURN = {"models": {"churn": {"task": "binary", "features": {"age": "numeric"}}}}


def total(daemon, model="churn", version="v1"):
    return daemon.report()["models"][model]["versions"].get(version, {}).get("total", {"labelled": 0})


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=120)


def test_the_manuals_service_answers_while_the_daemon_is_down_and_loses_nothing(tmp_path):
    daemon, port = Daemon(tmp_path, CHURN, fork=True), free_port()

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def serve(age):
        answer = requests.post(f"http://127.0.0.1:{port}/predict", json={"age": age, "spend": 0}, timeout=10).json()
        outcome = {"id": answer["id"], "churned": bool(answer["score"] >= 0.5)}
        requests.post(f"http://127.0.0.1:{port}/outcome", json=outcome, timeout=10).raise_for_status()

    service = Process("service", [sys.executable, "-c", SERVICE, str(port), daemon.url], tmp_path, listens)
    try:
        service.start()
        for age in range(-5, 5):
            serve(age)
        wait_for(lambda: "will try again" in service.log.read_text(), "a failed attempt")
        daemon.process.start()
        serve(9)
        wait_for(lambda: total(daemon)["labelled"] == 11, "every event")
        assert total(daemon)["metrics"]["accuracy"]["value"] == 1
    finally:
        service.kill()
        daemon.process.kill()


def test_odd_values_are_sent_or_counted_and_never_raised(start_daemon):
    model = {"task": "multiclass", "classes": [0, 1, 2], "segments": ["n"]}
    daemon, loop = start_daemon({"models": {"m": model}}), []
    loop.append(loop)
    with Client(daemon.url, version="v1") as client:
        chances = np.array([0.1, 0.7, 0.2], np.float32)
        client.log_prediction(
            np.int64(1), probabilities=chances, features=pd.Series({"n": 3}), ts=np.datetime64("2026-01-01")
        )
        chances[:] = 0
        client.log_prediction(2, probabilities=dict(zip(np.arange(3), [1, 0, 0], strict=True)), features={"n": pd.NA})
        client.log_outcome(1, np.int8(1), ts=pd.Timestamp("2026-01-02"))
        client.log_outcome(2, np.float64(0))
        client.log_outcome(3, "no class")
        client.log_prediction()
        for unwritable in (object(), loop, "x" * (2 << 20)):
            client.log_prediction(4, features={"n": unwritable})
        assert client.flush(30)
    client.log_outcome(5, 1)
    assert client.counts == {"queued": 0, "sent": 4, "rejected": 2, "dropped": 4}
    wait_for(lambda: total(daemon, "m")["labelled"] == 2, "the report")
    assert total(daemon, "m")["metrics"]["accuracy"]["value"] == 1


def test_a_daemon_that_never_answers_costs_bounded_memory_and_each_event_is_accounted_for():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        client = Client(f"127.0.0.1:{deaf.getsockname()[1]}", max_bytes=100_000, send_every=0.01)
        for at in range(5000):
            client.log_prediction(at, score=0.5)
        queued = client.counts["queued"]
        assert (100 < queued < 1000, client.counts["dropped"]) == (True, 5000 - queued)
        client.close(timeout=0)
        assert client.counts == {"queued": 0, "sent": 0, "rejected": 0, "dropped": 5000}


def test_it_imports_little_and_flushes_at_exit_also_in_a_forked_worker(start_daemon):
    daemon = start_daemon(CHURN)
    code = """
import json, os, sys
before = set(sys.modules)
from monitor import Client
client = Client(sys.argv[1], version="v1", send_every=3600)
client.log_prediction("before", score=0.9, label=1)
if child := os.fork():
    os.waitpid(child, 0)
    print(json.dumps(sorted({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)))
client.log_prediction(os.getpid(), score=0.9, label=1)
"""
    assert json.loads(python(code, daemon.url).stdout) == ["monitor"]
    events = daemon.wait_until_read(3)["events"]
    assert (events["accepted"], events["duplicate"]) == (3, 0)


def test_through_kafka(kafka, start_daemon):
    topics = {"predictions": kafka.topic(2), "outcomes": kafka.topic(1)}
    daemon = start_daemon(CHURN | {"kafka": {"bootstrap_servers": kafka.address, **topics}})
    with Client(
        kafka=kafka.address, version="v1", **{f"{kind}_topic": name for kind, name in topics.items()}
    ) as client:
        for at in range(50):
            client.log_prediction(at, score=0.9)
            client.log_outcome(at, True)
        assert client.flush(60)
    wait_for(lambda: total(daemon)["labelled"] == 50, "every event")


def test_the_manuals_notebook_example_shows_as_the_page():
    names = {}
    exec(NOTEBOOK, names)
    assert "<iframe" in names["report"]._repr_html_()
    assert "BR" in names["report"].html
    assert json.loads(json.dumps(names["report"]))["events"]["accepted"] == 4


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_evaluate_joins_tables_of_each_library(table):
    times = pd.date_range("2026-01-01", periods=3, freq="h").to_pydatetime().tolist()
    served = table({"key": [1, 2, 3], "ts": times, "prediction": [10.0, 20.0, None]})
    with pytest.warns(UserWarning, match="1 rows were rejected, such as predictions, row 3"):
        report = evaluate(served, table({"key": [2, 1], "label": [24, 12]}), task="regression", fields={"id": "key"})
    assert report["models"]["model"]["versions"]["default"]["total"]["metrics"]["mae"]["value"] == 3


def test_evaluate_explains_a_wrong_call():
    with pytest.raises(UserError, match="did you mean segments"):
        evaluate(pa.table({"score": [1]}), task="binary", segmnts=["a"])
    with pytest.raises(UserError, match=r"No row was accepted.*no score"):
        evaluate(pa.table({"p": [1], "label": [1]}), task="binary")
