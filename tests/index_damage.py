"""Damages the files of the join's index. Run as a program, this is `model-monitor` with an index that spills early."""

import os

from monitor.cli import app
from monitor.join import index

FAULTS = ("flipped", "truncated", "deleted", "swapped")


def index_files(folder):
    """Returns the index files in or under a folder, oldest first."""
    return sorted(folder.rglob("*.run"), key=lambda path: (path.stat().st_mtime_ns, path.name))


def flip(path, at):
    path.chmod(0o644)
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)


def damage(path, fault, random, older=b""):
    """Changes a file in place, so that a process that has it open is hit too. `older` is another file's content."""
    size = path.stat().st_size
    path.chmod(0o644)
    if fault == "flipped":
        for at in random.sample(range(size), min(size, 8)):
            flip(path, at)
    elif fault == "truncated":
        os.truncate(path, random.randrange(size // 2 + 1))
    elif fault == "swapped":
        path.write_bytes(older)
    else:
        path.unlink()


def main():
    index.SPILL_BYTES, index.SEAL_BYTES = 16 << 10, 256 << 10
    app.main()


if __name__ == "__main__":
    main()
