"""The shell examples of the manual, but for examples.md. All must parse, and those that need only a daemon are run."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.main import get_command

from monitor.cli.app import create_app
from monitor.cli.options import DEFAULT_URL
from tests.running import command
from tests.system.docs.pages import found_in_pages

BLOCKS = [block for page, block in found_in_pages(r"```sh\n(.*?)```") if page.name != "examples.md"]
LINES = [line for block in BLOCKS for line in block.replace("\\\n", "").splitlines()]
OURS = [line for line in dict.fromkeys(LINES) if line.startswith(("model-monitor ", "curl "))]
IN_STEPS = [line.strip() for line in dict.fromkeys(LINES) if re.match(" +model-monitor ", line)]
"""The commands of numbered steps. They depend on the steps before them, so they are only parsed."""
NEEDING_MORE = re.compile(
    r"model-monitor (run|demo|move|backup|grafana|silence remove|check .*--topics|.*(s3://|--follow)|init)"
)
SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?~{\[]")
SIZE = 400


@pytest.mark.parametrize("line", [line for line in OURS + IN_STEPS if not line.startswith("curl")])
def test_each_has_a_command_and_options_that_exist(line):
    name, *words = shlex.split(re.sub(r"\$\(.*?\)| > .*", "", line), comments=True)
    found = get_command(create_app())
    while hasattr(found, "commands"):
        found = found.commands[words.pop(0)]
    assert not found.make_context(name, words).args


def write_files(folder):
    random = np.random.default_rng(0)
    rows, coin = np.arange(SIZE), random.integers(2, size=SIZE)
    times = pd.date_range("2026-03-01", "2026-03-10", SIZE, tz="UTC")
    scores = pd.DataFrame({"id": rows, "ts": times, "score": random.random(SIZE), "country": "BR"})
    scores = scores.assign(amount=rows, device="iOS", version=np.where(rows % 2, "v1", "v2"))
    labels = pd.DataFrame({"id": rows, "ts": times, "label": coin})
    for frame, lines, table in [(scores, "predictions", "scores"), (labels, "outcomes", "labels")]:
        frame.to_json(folder / f"{lines}.jsonl", orient="records", lines=True, date_format="iso")
        frame.to_csv(folder / f"{table}.csv", index=False)
    scores.to_parquet(folder / "scores.parquet")
    noise = {name: random.normal(size=SIZE) for name in ("revenue", "spend", "age", "last_spend")}
    store, day = rows % 40, rows // 40
    panel = {"store": store, "day": day, "in_pilot": store % 2, "after_launch": day > 4}
    for name in ("sales.csv", "users.csv"):
        pd.DataFrame(noise | panel | {"opted_in": coin, "plan": rows % 3}).to_csv(folder / name, index=False)


def run_line(line, **options):
    """A line that needs no shell is forked, which saves the start of an interpreter."""
    name, *words = shlex.split(line, comments=True)
    if words[:1] == ["simulate"] and "--duration" not in words:
        # By default it writes nine minutes of traffic, which a later line replays.
        words += ["--duration", "30s"]
    if name == "model-monitor" and not SHELL_SYNTAX.search(" ".join(words)):
        return command(*words, **options)
    line = line.replace("curl ", "curl --fail-with-body ")
    return subprocess.run(line, shell=True, capture_output=True, text=True, **options)


def test_they_run(start_daemon, start_webhook):
    model = {"task": "binary", "segments": ["country"], "bucket": "1d", "windows": ["7d"], "labels": {"wait": "3650d"}}
    model["features"] = {"amount": "numeric", "device": "categorical"}
    daemon = start_daemon({"models": {"fraud": model}, "notify": [{"webhook": start_webhook().url}]})
    write_files(folder := daemon.config.parent)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env, failed = os.environ | {"PATH": path, "MONITOR_URL": daemon.url}, {}
    # Sending comes first, so that the rest has something to work on.
    for line in sorted(OURS, key=lambda line: not line.startswith("model-monitor send")):
        if not NEEDING_MORE.match(line):
            ran = run_line(line.replace(DEFAULT_URL, daemon.url), cwd=folder, env=env)
            failed |= {line: ran.stdout + ran.stderr} if ran.returncode else {}
    assert failed == {}
    assert daemon.report()["events"]["accepted"] > 2 * SIZE
