"""A wheel built from what the Dockerfile copies, in an environment that has nothing else, away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import venv
from contextlib import closing

import pytest
import requests

from tests.scenario.grafana.stand_in import TOKEN, StandIn
from tests.services.packages import ROOT
from tests.services.process import Process, answers
from tests.services.waiting import free_port

INSTALL_SECONDS = 900


def _copy_as_the_dockerfile_does(source):
    admitted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for paths, target in re.findall(r"^COPY (?!--from)(.*) (\S+)$", (ROOT / "deploy/Dockerfile").read_text(), re.M):
        for path in paths.split():
            assert path in admitted
            if (ROOT / path).is_dir():
                shutil.copytree(ROOT / path, source / target, symlinks=True)
            else:
                (source / target).parent.mkdir(exist_ok=True)
                shutil.copy(ROOT / path, source / target)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment's `bin`."""
    source, wheels, environment = (tmp_path_factory.mktemp(name) for name in ("source", "wheels", "environment"))
    _copy_as_the_dockerfile_does(source)
    venv.create(environment, with_pip=True)

    def pip(*arguments):
        subprocess.run([environment / "bin/pip", "--quiet", *arguments], check=True, timeout=INSTALL_SECONDS)

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        pip("wheel", "--no-deps", "--wheel-dir", wheels, source)
        shutil.rmtree(source)
        pip("install", "--no-compile", "--constraint", ROOT / "constraints.txt", *wheels.iterdir())
        yield environment / "bin"
    shutil.rmtree(environment)


@pytest.fixture
def run(installed, tmp_path):
    def run(line, status=0, **variables):
        command = [installed / "model-monitor", *line.split()]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def test_replay_writes_its_page(run, tmp_path):
    run("simulate --out . --duration 1m --seed 0")
    done = run("replay monitor.yml predictions.jsonl --outcomes outcomes.jsonl --json --html report.html")
    lines = sum(len(path.read_bytes().splitlines()) for path in tmp_path.glob("*.jsonl"))
    assert json.loads(done.stdout)["events"]["accepted"] == lines
    assert all(word in (tmp_path / "report.html").read_text() for word in ("picks-v2", "const Charts"))


def test_the_demo_serves_its_page_and_series(installed, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    url, command = f"http://{address}", [installed / "model-monitor", "demo", "--listen", address]
    demo = Process("demo", command, tmp_path, lambda: answers(f"{url}/-/ready"), cwd=tmp_path)
    demo.start()
    try:
        assets = re.findall(r'(?:src|href)="(assets/[^"]+)"', requests.get(url, timeout=60).text)
        assert {requests.get(f"{url}/{asset}", timeout=60).status_code for asset in assets} == {200}
        assert 'model_monitor_auc{basis="mature",model="fraud"' in requests.get(f"{url}/metrics", timeout=60).text
        assert 'id="metricdrop"' in requests.get(f"{url}/runbook", timeout=60).text
    finally:
        demo.stop()
    assert demo.exit_status == 0


def test_push_has_every_dashboard(run):
    with closing(StandIn()) as grafana:
        run(f"grafana push --url {grafana.url}", GRAFANA_TOKEN=TOKEN)
        assert len(grafana.dashboards) == len([*(ROOT / "dashboards/json").glob("*.json")]) > 0


@pytest.mark.parametrize(
    ("extra", "setting"),
    [
        ("postgres", "state: postgresql://127.0.0.1:{port}/monitor"),
        ("avro", "kafka: {{bootstrap_servers: '127.0.0.1:{port}', schema_registry: 'http://127.0.0.1:{port}'}}"),
    ],
)
def test_a_missing_extra_is_named(run, tmp_path, extra, setting):
    port = free_port()
    (tmp_path / "monitor.yml").write_text(f"listen: {free_port()}\nmodels: [m]\n{setting.format(port=port)}")
    assert f"needs the extra `{extra}`" in run("run monitor.yml", status=2).stderr
