"""Runs each benchmark in a process of its own, so that its memory is not counted in the next one's."""

import argparse
import subprocess
import sys

PARTS = ("engine", "broker", "cluster", "checks", "replay", "months")

parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
for part in parser.parse_args().parts or PARTS:
    print(f"\n== {part}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.speed.{part}"], check=True)
