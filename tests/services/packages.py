"""Unpacks Debian and conda-forge packages under `.services/`, without changing the system."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]
SERVICES = ROOT / ".services"

CONDA_CLIENTS = ("micromamba", "mamba", "conda")
COMMAND_SECONDS = 900
ERROR_LINES = 5


class Unavailable(Exception):
    """A program is not installed and cannot be fetched on this machine."""


def run(*command, cwd: Path | None = None, env: dict[str, str] | None = None) -> None:
    """Run one step of a download; `env` adds to the environment."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=COMMAND_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"{name} did not run: {error}") from error
    if done.returncode:
        last_lines = (done.stdout + done.stderr).strip().splitlines()[-ERROR_LINES:]
        raise Unavailable(f"{name} failed: " + " / ".join(last_lines))


@contextmanager
def fetching(name: str) -> Iterator[Path | None]:
    """Yield the folder `.services/NAME` to be filled, or None if that is done. An interrupted fetch starts afresh."""
    folder = SERVICES / name
    complete = folder / ".complete"
    SERVICES.mkdir(exist_ok=True)
    with FileLock(SERVICES / f"{name}.lock"):
        if complete.exists():
            yield None
            return
        shutil.rmtree(folder, ignore_errors=True)
        yield folder
        complete.touch()


def from_debian(package: str) -> Path:
    """Unpack a Debian package and return its `bin` folder. Dependencies are left out, which suits Go programs."""
    with fetching(f"debian-{package}") as folder:
        if folder:
            if not shutil.which("apt-get"):
                raise Unavailable("there is no apt-get")
            with tempfile.TemporaryDirectory() as scratch:
                run("dpkg-deb", "--extract", _download_deb(package, Path(scratch)), folder)
    return SERVICES / f"debian-{package}" / "usr" / "bin"


def _download_deb(package: str, scratch: Path) -> Path:
    try:
        run("apt-get", "download", package, cwd=scratch)
    except Unavailable:
        # The system's package lists may be absent or stale. A private copy of them needs no root.
        (scratch / "lists" / "partial").mkdir(parents=True)
        private = ("-o", f"Dir::State::Lists={scratch / 'lists'}", "-o", f"Dir::Cache={scratch}")
        run("apt-get", *private, "update")
        run("apt-get", *private, "download", package, cwd=scratch)
    return next(scratch.glob("*.deb"))


def from_conda_forge(package: str, version: str = "") -> Path:
    """Install a conda-forge package with its dependencies, and return the environment's `bin` folder."""
    with fetching(f"conda-{package}") as folder:
        if folder:
            client = next(filter(None, map(shutil.which, CONDA_CLIENTS)), None)
            if not client:
                raise Unavailable(f"there is none of {', '.join(CONDA_CLIENTS)}")
            channel = ("--override-channels", "--channel", "conda-forge")
            run(client, "create", "--yes", "--quiet", "--prefix", folder, *channel, package + version)
    return SERVICES / f"conda-{package}" / "bin"
