"""Measures intervals and alerts where units repeat, and prints Markdown tables.

- churn: how often the intervals of a churn model hold the truth.
- tasks: the same for every task, with few units, a dominant unit, rows without a unit, and weights.
- healthy: the incidents of healthy churn models.
- faults: how many faults of a churn model page, and how soon.
- cost: the cells and the CPU time that units add to a busy model.
"""

import argparse
from typing import get_args

from benchmarks.units import alerts, cost, intervals
from benchmarks.units.churn import Outcomes

PARTS = "churn", "tasks", "healthy", "faults", "cost"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--customers", type=int, default=1000, help="for the parts healthy and faults")
    parser.add_argument(
        "--every-check", action="store_true", help="run the checks that never page too, on hourly buckets"
    )
    parser.add_argument("--outcomes", nargs="+", choices=get_args(Outcomes), default=get_args(Outcomes))
    options = parser.parse_args()
    chosen = options.parts or PARTS
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}; choose from {', '.join(PARTS)}")
    if "churn" in chosen:
        intervals.of_churn(options.runs, options.seed)
    if "tasks" in chosen:
        intervals.of_tasks(options.runs, options.seed)
    if "healthy" in chosen:
        alerts.healthy(options.outcomes, options.customers, not options.every_check, options.runs, options.seed)
    if "faults" in chosen:
        alerts.faults(options.outcomes, options.customers, not options.every_check, options.runs, options.seed)
    if "cost" in chosen:
        cost.measure(options.seed)


if __name__ == "__main__":
    main()
