"""Runs Prometheus on loopback, with the configuration and rules of `deploy/`."""

from pathlib import Path

import requests
import yaml

from tests.services import programs
from tests.services.alertmanager import Alertmanager
from tests.services.packages import ROOT
from tests.services.process import Process, answers
from tests.services.waiting import free_port

CONFIG = ROOT / "deploy" / "prometheus" / "prometheus.yml"


class Prometheus:
    """A Prometheus that scrapes `target` and evaluates the rules every second.

    An address is `host:port` or `http://host:port`.
    """

    def __init__(self, folder: Path, target: str, alertmanager: Alertmanager | str | None = None):
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"

        config = yaml.safe_load(CONFIG.read_text())
        config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(CONFIG.parent / pattern) for pattern in config["rule_files"]]
        (scrape,) = config["scrape_configs"]
        del scrape["dns_sd_configs"]
        scrape |= _only(target)
        if isinstance(alertmanager, Alertmanager):
            alertmanager = alertmanager.address
        config["alerting"]["alertmanagers"] = [_only(alertmanager)] if alertmanager else []
        (folder / CONFIG.name).write_text(yaml.safe_dump(config))

        command = [
            programs.prometheus(),
            f"--config.file={folder / CONFIG.name}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={self.address}",
            # An alert that fires before Alertmanager is discovered would otherwise wait a minute.
            "--rules.alert.resend-delay=1s",
        ]
        self.process = Process("prometheus", command, folder, lambda: answers(f"{self.url}/-/ready"))

    def query(self, expr: str) -> list:
        """Return the series of an instant query, each as `{"metric": {label: text}, "value": [time, text]}`."""
        reply = requests.post(f"{self.url}/api/v1/query", data={"query": expr}, timeout=30).json()
        if reply["status"] != "success":
            raise ValueError(f"Prometheus refuses {expr}: {reply['error']}")
        return reply["data"]["result"]


def _only(address: str) -> dict:
    return {"static_configs": [{"targets": [address.removeprefix("http://").rstrip("/")]}]}
