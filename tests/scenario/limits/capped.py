"""Caps a child process's memory and CPU time, beyond what it needed to start. Past a cap it fails or is killed."""

import os
import re
import resource
import tempfile
from contextlib import suppress
from pathlib import Path
from subprocess import CompletedProcess

from tests.services import forkserver

MEGABYTES = 400
CPU_SECONDS = 30


def megabytes(pid, kind):
    """Return a process's memory. `kind` is as in /proc: VmData is reserved, VmRSS is in use, and VmHWM is the peak."""
    return int(re.search(rf"{kind}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


def cap(pid, room=MEGABYTES):
    ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))
    resource.prlimit(pid, resource.RLIMIT_CPU, (ticks // os.sysconf("SC_CLK_TCK") + CPU_SECONDS,) * 2)
    resource.prlimit(pid, resource.RLIMIT_DATA, (megabytes(pid, "VmData") + room << 20,) * 2)


def capped_command(*arguments):
    """Run a command under the caps, in a child that is forked after its imports. Both outputs come as `stderr`."""
    words = [*forkserver.COMMAND, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        child = forkserver.start(words, stdout=output, stderr=output)
        try:
            # A child that has ended already has no memory to look up.
            with suppress(TypeError):
                cap(child.pid)
            child.wait(600)
        finally:
            child.kill()
        output.seek(0)
        return CompletedProcess(words, child.returncode, "", output.read())
