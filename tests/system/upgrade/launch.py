"""Runs `model-monitor` under a shifted system clock: `python launch.py TIME ARGUMENT...`.

`TIME` is what the clock reads at the start, in microseconds since the Unix epoch. The package comes from `PYTHONPATH`,
so this script also runs an earlier release.
"""

import sys
import time

if __name__ == "__main__":
    real_time_ns = time.time_ns
    shift = int(sys.argv.pop(1)) * 1000 - real_time_ns()
    time.time_ns = lambda: real_time_ns() + shift
    time.time = lambda: time.time_ns() / 1e9

    from monitor.cli.app import main

    main()
