"""Times `replay` on a file, and on a file with ten times the rows at the same rate."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks import workload
from tests.running import COMMAND


def replay(folder: Path, count: int) -> float:
    """Returns the CPU-seconds that the replay took."""
    config, predictions, outcomes = (folder / name for name in ("monitor.yml", "predictions.jsonl", "outcomes.jsonl"))
    config.write_text(json.dumps({"models": {"m": workload.MODEL | {"bucket": "1m"}}}))
    with predictions.open("wb") as first, outcomes.open("wb") as second:
        for parts, _ in workload.steady(count, 10_000, 20_000, apart=10_000):
            for file, records in zip((first, second), parts, strict=False):
                file.write(b"\n".join([*records.payloads, b""]))
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            [*COMMAND, "replay", config, predictions, "--outcomes", outcomes, "--json"], stdout=output
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
        output.seek(0)
        events = json.load(output)["events"]
    assert events["accepted"] == 2 * count - 20_000
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{events['read']:12,} rows: {seconds:6.1f} CPU-seconds, {usage.ru_maxrss / 1000:5.0f} MB resident at most")
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--predictions", type=int, default=500_000, help="in the smaller file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (replay(Path(scratch), options.predictions * times) for times in (1, 10))
    print(f"Ten times the rows take {large / small:.1f} times as long")
