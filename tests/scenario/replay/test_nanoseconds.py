"""Tests that a Parquet file's nanoseconds need no pandas, which the package does not depend on."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.driver import START
from tests.running import command


def test_nanoseconds_at_any_depth_are_read(tmp_path):
    instant, nanoseconds = pa.timestamp("ns", "UTC"), START * 1000 + 1234
    columns = {
        "score": [0.9],
        "label": [1],
        "request": pa.array([{"at": nanoseconds}], pa.struct({"at": instant})),
        "retries": pa.array([[nanoseconds]], pa.list_(instant)),
        "stages": pa.array([[("parse", 1234)]], pa.map_(pa.string(), pa.duration("ns"))),
        "time_of_day": pa.array([1234], pa.time64("ns")),
    }
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    (tmp_path / "monitor.yml").write_text("models: {m: {task: binary, fields: {ts: request.at}}}")
    (tmp_path / "pandas.py").write_text("raise ImportError")
    # `input` asks for a new interpreter. It finds that file first, in its working directory.
    done = command("replay", "monitor.yml", "rows.parquet", "--json", cwd=tmp_path, input="")
    assert json.loads(done.stdout)["models"]["m"]["clock"].startswith("2026-01-01T00:00:00")
