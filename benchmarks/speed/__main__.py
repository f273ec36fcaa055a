"""Runs each benchmark in a process of its own, so that its memory is not counted in the next one's."""

import argparse
import subprocess
import sys

PARTS = (
    "engine",
    "decoding",
    "start",
    "join",
    "rows",
    "broker",
    "cluster",
    "checks",
    "growth",
    "replay",
    "revision",
    "months",
    "slices",
    "fleet",
    "latency",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
parser.add_argument(
    "--against", metavar="REVISION", help="the git revision for `revision`; by default the last release"
)
options = parser.parse_args()
for part in options.parts or PARTS:
    arguments = ["--against", options.against] if options.against and part == "revision" else []
    print(f"\n== {part}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.speed.{part}", *arguments], check=True)
