"""The unit, by systemd's own checker, and its commands by hand. No systemd runs it."""

import re
import subprocess
import sys
from pathlib import Path

import yaml

from monitor.config.load import load
from tests.services.packages import ROOT
from tests.services.waiting import wait_for
from tests.system.deploy.tools import check

FOLDER = ROOT / "deploy/systemd"
UNIT = (
    (FOLDER / "model-monitor.service").read_text().replace("/opt/model-monitor/bin", str(Path(sys.executable).parent))
)
MAX_EXPOSURE = 20
"""Of 100, by `systemd-analyze security`. A unit with no hardening has over 90."""


def setting(key):
    return re.findall(f"^{key}=(.*)", UNIT, re.MULTILINE)


def test_systemd_accepts_it_and_finds_it_hardened(systemd_analyze, tmp_path):
    unit = tmp_path / "model-monitor.service"
    unit.write_text(UNIT)
    # An unknown key or a wrong value is only a warning.
    verified = subprocess.run([systemd_analyze, "verify", unit], capture_output=True, text=True)
    assert (verified.returncode, unit.name in verified.stderr) == (0, False), verified.stderr
    check(systemd_analyze, "security", "--offline=true", f"--threshold={MAX_EXPOSURE}", unit)


def test_a_tls_key_that_only_root_reads_reaches_the_daemon_and_may_be_absent(tmp_path, monkeypatch):
    ((name, source),) = (each.split(":") for each in setting("LoadCredential"))
    assert Path(source).parent == Path(setting("ExecStart")[0].split()[-1]).parent
    assert [each.partition(":")[0] for each in setting("SetCredential")] == [name]
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    (tmp_path / "monitor.yml").write_text(re.sub("(?m)^# (?=kafka:|  )", "", (FOLDER / "monitor.yml").read_text()))
    assert load(tmp_path / "monitor.yml").kafka.options["ssl_keyfile"] == str(tmp_path / name)


def test_a_reload_applies_a_good_file_and_fails_on_a_wrong_one(start_daemon):
    settings = yaml.safe_load((FOLDER / "monitor.yml").read_text())
    assert [settings.pop("state")] == [f"/var/lib/{name}" for name in setting("StateDirectory")]
    _, verb, config = setting("ExecStart")[0].split()
    assert verb == "run"
    daemon = start_daemon(settings)

    def reload(models):
        daemon.configure(settings | {"models": models})
        commands = " && ".join(setting("ExecReload")).replace(config, str(daemon.config))
        return subprocess.run(commands, shell=True, env={"MAINPID": str(daemon.process._child.pid)}).returncode

    assert reload({"fraud": {"task": "binray"}}) == 2
    assert reload(["fraud", "churn"]) == 0
    wait_for(lambda: "churn" in daemon.report()["models"], "the new model")
