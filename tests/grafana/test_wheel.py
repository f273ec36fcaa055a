"""A wheel built from what the Dockerfile copies, and used away from the checkout."""

import os
import re
import shutil
import subprocess
import sys

from tests.deploy.tools import check
from tests.grafana.stand_in import TOKEN
from tests.running import command
from tests.services.packages import ROOT


def test_the_wheel_has_every_dashboard(grafana, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    admitted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for paths, target in re.findall(r"^COPY (?!--from)(.*) (\S+)$", (ROOT / "deploy/Dockerfile").read_text(), re.M):
        for path in paths.split():
            assert path in admitted
            if (ROOT / path).is_dir():
                shutil.copytree(ROOT / path, source / target, symlinks=True)
            else:
                shutil.copy(ROOT / path, source / target)
    check(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, source)
    shutil.rmtree(source)

    away = {"cwd": site, "env": os.environ | {"GRAFANA_TOKEN": TOKEN}}
    where = subprocess.check_output([sys.executable, "-c", "import monitor; print(monitor.__file__)"], **away)
    assert where.decode().startswith(str(site))
    ran = command("grafana", "push", "--url", grafana.url, **away)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert len(grafana.dashboards) == len([*(ROOT / "dashboards/json").glob("*.json")]) > 0
