"""Measures CPU time, memory and disk for the speed benchmarks. This reads /proc, and so needs Linux."""

import os
import pickle
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from monitor.engine.engine import Engine
from monitor.ingest.batch import Batch, Records
from monitor.ingest.decoder import Decoder
from monitor.store import sqlite
from tests.index_damage import index_files

PEERS = [Path(__file__).parents[2] / ".venv-peers/bin/python", "-P", Path(__file__).with_name("peers.py")]
MEGABYTE = 1e6


@contextmanager
def peers() -> Iterator[Callable[..., Any]]:
    """Starts `peers.py` in the other tools' environment, and yields a function that calls its functions by name."""
    with subprocess.Popen(PEERS, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(*name_and_arguments: Any) -> Any:
            pickle.dump(name_and_arguments, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield call


def decoded(decoder: Decoder, parts: list[Records]) -> Batch:
    batch = Batch()
    for records in parts:
        batch.extend(decoder.decode(records))
    return batch


def ingest_and_commit(engine: Engine, decoder: Decoder, parts: list[Records], watermark: int) -> None:
    engine.ingest(decoded(decoder, parts), watermark)
    engine.commit()


def memory(field: str, pid: int | str = "self") -> float:
    """Returns a process's memory in MB.

    `field` is RssAnon (the heap), VmRSS (with mapped files) or VmHWM (its peak).
    """
    return int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / MEGABYTE


def cpu_with_children(pid: int) -> float:
    """Returns the CPU-seconds of a process and its children, living or ended."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            ticks += sum(map(int, fields[11:15])) if str(pid) in (path.parent.name, fields[1]) else 0
    return ticks / os.sysconf("SC_CLK_TCK")


def disk(folder: Path) -> tuple[int, int]:
    """Returns the bytes of a state folder's database, and those of its index files."""
    return sqlite.bytes_used(folder), sum(path.stat().st_size for path in index_files(folder))
