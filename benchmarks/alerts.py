"""Measures the quality of alerts on real and on simulated streams, and prints Markdown tables.

On real streams:
- healthy: the incidents of each stream as it is, and the dates of bike's and Census's pages.
- faults: how many injected severe faults page within their week.
- features: how many injected broken features alert within their week.

On simulated streams:
- quiet: the incidents of healthy streams.
- detection: how soon an injected incident raises an alert.
- causes: how often a receiver is told which feature broke, and where.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor

from benchmarks import incidents, quiet
from benchmarks.real import run as real

SIMULATED_PARTS = {"quiet": quiet.run, "detection": incidents.detection, "causes": incidents.causes}
PARTS = (*real.PARTS, *SIMULATED_PARTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    for module in (real, quiet, incidents):
        module.add_arguments(parser)
    options = parser.parse_args()
    chosen = options.parts or PARTS
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}; choose from {', '.join(PARTS)}")
    with ProcessPoolExecutor(options.processes) as pool:
        if real_parts := [name for name in real.PARTS if name in chosen]:
            real.run(pool, real_parts, options)
        for name, part in SIMULATED_PARTS.items():
            if name in chosen:
                part(pool, options)


if __name__ == "__main__":
    main()
