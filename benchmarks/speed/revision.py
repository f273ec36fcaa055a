"""Times `replay` in this tree and in an earlier git revision, in turns and with the same command line."""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tests import data
from tests.driver import START
from tests.system.docs import jobs

ROOT = Path(__file__).parents[2]
RELEASE = "00fd193"
PERIODS: dict[str, dict[str, Any]] = {
    "default": {"bucket": "1m", "windows": ["15m", "1h", "6h", "24h"], "baseline": "7d"},
    "daily": {"bucket": "1h", "windows": ["24h", "7d"], "baseline": "14d"},
    "unset": {},
}
"""`default` spells out the daemon's periods. With `unset`, each revision chooses its own, so their work may differ."""


class Case(NamedTuple):
    model: dict[str, Any]
    files: list[Path]
    outcomes: Path | None = None
    experiments: dict[str, Any] | None = None


def _features(numeric: str, categorical: str) -> dict[str, str]:
    return dict.fromkeys(numeric.split(), "numeric") | dict.fromkeys(categorical.split(), "categorical")


def cases(folder: Path) -> dict[str, Case]:
    """Returns the public data sets, with the features that `init` finds, and the recommender of docs/examples.md."""
    bike = _features("hr temp atemp hum windspeed", "mnth holiday weekday workingday weathersit")
    census = _features("AGEP SCHL", "MAR RELP DIS ESP CIT MIG MIL ANC NATIVITY DEAR DEYE DREM SEX RAC1P")
    flights = _features("dep_delay hour distance", "carrier origin dest")
    slate = {"id": "request_id", "ts": "served_at", "unit": "user_id", "items": "slate[*].sku"}
    recommender = {
        "task": "ranking",
        "k": [5],
        "values": {"revenue": {"combine": "sum"}},
        "predictions": {"fields": slate | {"arm": "variant", "version": "variant"}},
        "outcomes": {"fields": {"id": "request_id", "ts": "clicked_at", "item": "sku"}},
        "labels": {"wait": "1h", "absent": "negative"},
    }
    experiment = {"model": "m", "control": "control", "metrics": ["ndcg_at_5", "revenue"]}
    jobs.recommender(folder, np.random.default_rng(0), START)
    return {
        "bike": Case({"task": "regression", "features": bike}, [data.FOLDER / "bike.csv.gz"]),
        "census": Case(
            {"task": "binary", "fields": {"score": "score_strong"}, "features": census},
            [data.FOLDER / name for name in data.CENSUS],
        ),
        "flights": Case(
            {"task": "binary", "features": flights, "segments": ["origin", "carrier"], "labels": {"wait": "1d"}},
            [data.FOLDER / "streams/flights.csv.gz"],
        ),
        "recommender": Case(recommender, [folder / "slates.jsonl"], folder / "clicks.jsonl", {"test": experiment}),
    }


def unpack(revision: str, folder: Path, *more: str) -> Path:
    """Writes a revision's package, and any `more` paths, into a new folder. It runs on this environment's libraries."""
    command = ["git", "archive", revision, "monitor", *more]
    archive = subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    # Otherwise the first replay would pay for compiling the package.
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return folder


def cpu_seconds(tree: Path, config: Path, case: Case) -> tuple[float, int]:
    """Replays with the package in `tree`. Returns the CPU time, and the number of accepted events."""
    command = [sys.executable, "-m", "monitor", "replay", config, *case.files, "--json"]
    if case.outcomes:
        command += ["--outcomes", case.outcomes]
    environment = os.environ | {"PYTHONPATH": str(tree), "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(command, cwd=tree, env=environment, stdout=output)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        assert child.returncode == 0, f"the replay failed in {tree}"
        output.seek(0)
        return usage.ru_utime + usage.ru_stime, json.load(output)["events"]["accepted"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.revision", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="bike, census, flights, recommender; by default all")
    parser.add_argument("--against", default=RELEASE, metavar="REVISION", help="by default the last release")
    parser.add_argument("--periods", choices=PERIODS, default="default")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        earlier, config, known = unpack(options.against, folder / "earlier"), folder / "monitor.yml", cases(folder)
        if unknown := set(options.cases) - known.keys():
            parser.error(f"there is no case {', '.join(sorted(unknown))}")
        print(f"{'CPU-seconds':12} {options.against:>10} {'this tree':>10} {'ratio':>6}")
        for name in options.cases or known:
            case = known[name]
            if missing := [str(path) for path in case.files if not path.is_file()]:
                print(f"{name:12} is skipped for lack of {', '.join(missing)}")
                continue
            model = case.model | PERIODS[options.periods]
            config.write_text(json.dumps({"models": {"m": model}, "experiments": case.experiments or {}}))
            (before, accepted_before), (now, accepted) = (cpu_seconds(tree, config, case) for tree in (earlier, ROOT))
            assert accepted == accepted_before
            print(f"{name:12} {before:10.1f} {now:10.1f} {now / before:6.2f}", flush=True)


if __name__ == "__main__":
    main()
