"""Fetches Grafana's own library for data frames, `@grafana/data`, and the Node that runs it."""

import hashlib
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from tests.services.packages import SERVICES, fetching, from_conda_forge, run

MIN_NODE_VERSION = 20
MANIFEST = Path(__file__).with_name("package.json")
# Rewrite it with: npm install --package-lock-only --omit-lockfile-registry-resolved
LOCK = MANIFEST.with_name("package-lock.json")


@cache
def node() -> Path:
    """Return a Node program that is recent enough and has npm beside it."""
    if installed := shutil.which("node"):
        banner = subprocess.run([installed, "--version"], capture_output=True, text=True).stdout
        major = re.match(r"v(\d+)", banner)
        if major and int(major[1]) >= MIN_NODE_VERSION and Path(installed).with_name("npm").exists():
            return Path(installed)
    return from_conda_forge("nodejs", f">={MIN_NODE_VERSION}") / "node"


def grafana_data() -> Path:
    """Return the `node_modules` folder that holds the library. A changed lock file gets a new folder."""
    name = f"grafana-data-{hashlib.sha256(LOCK.read_bytes()).hexdigest()[:8]}"
    programs = node().parent
    with fetching(name) as folder:
        if folder:
            folder.mkdir()
            for file in (MANIFEST, LOCK):
                shutil.copy(file, folder)
            path = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
            run(programs / "npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", cwd=folder, env=path)
    return SERVICES / name / "node_modules"
