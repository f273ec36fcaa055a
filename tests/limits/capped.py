"""Caps on a child's memory and CPU time, over what it needed to start. Past one it fails or is killed."""

import os
import re
import resource
import subprocess
import sys
from pathlib import Path

MEGABYTES = 400
CPU_SECONDS = 30


def megabytes(pid, kind):
    """`kind` is as in /proc: VmData is what is reserved, VmRSS what is in use, and VmHWM the most that ever was."""
    return int(re.search(rf"{kind}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


def cap(pid, room=MEGABYTES):
    ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))
    resource.prlimit(pid, resource.RLIMIT_CPU, (ticks // os.sysconf("SC_CLK_TCK") + CPU_SECONDS,) * 2)
    resource.prlimit(pid, resource.RLIMIT_DATA, (megabytes(pid, "VmData") + room << 20,) * 2)


def capped_command(*arguments):
    return subprocess.run([sys.executable, __file__, *map(str, arguments)], capture_output=True, text=True, timeout=600)


if __name__ == "__main__":
    import pyarrow as pa

    from monitor.cli.app import create_app, main

    # Arrow reserves a gigabyte at its first use.
    pa.array([0])
    create_app(sys.argv)
    cap(os.getpid())
    main()
