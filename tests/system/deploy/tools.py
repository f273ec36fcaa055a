"""Runs the configuration checkers that come with the stack's programs."""

import shutil
import subprocess
from pathlib import Path

from tests.services.packages import ROOT, Unavailable, from_conda_forge, from_debian


def check(*command, env=None) -> str:
    """Run a command in the repository's root, require success, and return its standard output."""
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def kustomize() -> Path:
    return Path(shutil.which("kustomize") or from_conda_forge("kustomize") / "kustomize")


def nginx() -> Path:
    return Path(shutil.which("nginx") or from_debian("nginx").with_name("sbin") / "nginx")


def systemd_analyze() -> Path:
    if found := shutil.which("systemd-analyze"):
        return Path(found)
    raise Unavailable("it comes with the system's package systemd")
