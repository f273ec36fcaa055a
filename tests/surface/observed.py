"""Lists the public names that show only when the product runs. Each function yields (owner, name) pairs."""

import csv
import json
import pkgutil
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import yaml
from typer.testing import CliRunner

import monitor
from monitor.cli.app import create_app
from monitor.core.times import MINUTE
from monitor.export.prometheus.series import Family, expose
from monitor.ingest.batch import Batch
from monitor.simulate.traffic import CONFIGURATION, HISTORY, Traffic
from tests.driver import START, Driver
from tests.running import Daemon, parse_series, positives
from tests.series import report_series


def _keys(owner, document, depth=3):
    if isinstance(document, list):
        yield from (found for each in document for found in _keys(owner, each, depth))
    elif isinstance(document, dict) and depth:
        for key, inner in document.items():
            yield owner, key
            yield from _keys(f"{owner} {key}", inner, depth - 1)


def _families(exposition):
    for name, samples in parse_series(exposition).items():
        if not name.startswith("process_"):
            yield from ((name, label) for labels, _ in samples for label in ["", *labels])


def model_series():
    """Yields the series and labels of the demo's models during its incident, plus a reference and a shadow version."""
    settings = yaml.safe_load(CONFIGURATION.read_text())
    settings["experiments"]["picks-v2"].pop("min_duration")
    settings["experiments"]["shadow"] = {"model": "delivery", "control": "v1", "metrics": ["mae"], "paired": True}
    with TemporaryDirectory() as folder:
        held = Path(folder, "held.jsonl")
        held.write_text("\n".join(json.dumps({"score": at / 200, "label": at % 3 > 0}) for at in range(200)))
        settings["models"]["fraud"]["reference"] = str(held)
        with Driver(Path(folder), settings) as driver:
            predictions, outcomes = Traffic(START, 20, seed=0).records(START, end := START + HISTORY + 2 * MINUTE)
            again = [each | {"version": "v2"} if each["model"] == "delivery" else each for each in predictions.payloads]
            batch = Batch()
            for records in (predictions, replace(predictions, payloads=again), outcomes):
                batch.extend(driver.decoder.decode(records))
            driver.ingest(batch, end)
            views = {name: model.view() for name, model in driver.engine.models.items()}
            yield from _families(expose(report_series(driver.report(), views, driver.engine.alerts)).decode())


def declared_series():
    """Yields the name of every declared series, without labels. Some show only with a broker, a cluster or a fault."""
    for module in pkgutil.walk_packages(monitor.__path__, "monitor."):
        if module.name.split(".")[1] in ("export", "runtime", "api"):
            families = [each for each in vars(import_module(module.name)).values() if isinstance(each, Family)]
            yield from ((f"{each.name}_total" if each.kind == "counter" else each.name, "") for each in families)


def daemon_answers():
    """Yields a daemon's routes with their parameters, the keys of their responses, and the daemon's histograms."""
    with TemporaryDirectory() as folder:
        model = {"task": "binary", "features": {"x": "numeric"}, "segments": "c"}
        daemon = Daemon(Path(folder), {"models": {"m": model}}, fork=True)
        with ExitStack() as running:
            running.callback(daemon.process.kill)
            daemon.process.start()
            for path, methods in daemon.get("/openapi.json").json()["paths"].items():
                for method, route in methods.items():
                    names = [f"?{each['name']}" for each in route.get("parameters", []) if each["in"] == "query"]
                    yield from ((f"{method.upper()} {path}", name) for name in ["", *names])
            fresh = dict(_families(daemon.get("/metrics").text))
            yield from (("GET /metrics", name) for name in fresh if name.endswith(("_bucket", "_count", "_sum")))
            taken = daemon.post("/v1/predictions?history=true", [*positives(0.9, x=1, c="a"), {}])
            daemon.wait_until_read(41)
            covered = {"model": "m", "alert": "MetricDrop", "version": "default", "metric": "auc", "feature": "x"}
            silence = {"for": "1h", "segment": "c=a", "comment": "why", **covered}
            answers = {
                "POST /v1/predictions": taken,
                "POST /v1/silences": daemon.post("/v1/silences", silence),
                "GET /v1/silences": daemon.get("/v1/silences"),
                "GET /v1/history": daemon.get("/v1/history", model="m", metric="recall"),
                "GET /v1/rows": daemon.get("/v1/rows", model="m"),
                "GET /v1/slice": daemon.get("/v1/slice", model="m", by="c"),
                "GET /v1/rejects": daemon.get("/v1/rejects"),
                "POST /v1/forget": daemon.post("/v1/forget", {"model": "m", "ids": ["1"]}),
            }
            for route, answer in answers.items():
                answer.raise_for_status()
                yield from _keys(route, answer.json())


def printed_json():
    """Yields the keys that `plan` and `effect` print with `--json`."""
    random, runner, app = np.random.default_rng(0), CliRunner(), create_app()
    with TemporaryDirectory() as folder:
        with (path := Path(folder, "rows.csv")).open("w", newline="") as file:
            csv.writer(file).writerows(
                ["ytpx", *([random.normal(), at % 2, at // 2 % 2, random.normal()] for at in range(200))]
            )
        calls = {
            "plan": ["--rate", "0.2", "--effect", "5%", "--per-day", "100"],
            "effect did": [str(path), "--outcome", "y", "--treated", "t", "--post", "p"],
            "effect match": [str(path), "--outcome", "y", "--treated", "t", "--covariates", "x"],
        }
        for name, arguments in calls.items():
            yield from _keys(name, json.loads(runner.invoke(app, [*name.split(), *arguments, "--json"]).stdout))
