"""Runs Alertmanager on loopback, with the routing of `deploy/`."""

from pathlib import Path

import requests
import yaml

from tests.services import programs
from tests.services.packages import ROOT
from tests.services.process import Process, answers
from tests.services.waiting import free_port

CONFIG = ROOT / "deploy" / "alertmanager" / "alertmanager.yml"
RESOLVE_TIMEOUT_SECONDS = 2


class Alertmanager:
    """An Alertmanager that notifies `webhook_url` within about a second. `only` limits it to alerts of one name."""

    def __init__(self, folder: Path, webhook_url: str, only: str | None = None):
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"

        config = yaml.safe_load(CONFIG.read_text())
        config["route"] |= {"group_wait": "1s", "group_interval": "1s"}
        config["global"] = {"resolve_timeout": f"{RESOLVE_TIMEOUT_SECONDS}s"}
        for receiver in config["receivers"]:
            for webhook in receiver["webhook_configs"]:
                webhook["url"] = webhook_url
        if only:
            config["receivers"].append({"name": "nobody"})
            config["route"]["routes"] = [{"receiver": "nobody", "matchers": [f'alertname != "{only}"']}]
        (folder / CONFIG.name).write_text(yaml.safe_dump(config))

        program = programs.alertmanager()
        command = [
            program,
            f"--config.file={folder / CONFIG.name}",
            f"--storage.path={folder / 'data'}",
            f"--web.listen-address={self.address}",
            "--cluster.listen-address=",
        ]
        self.process = Process("alertmanager", command, folder, lambda: answers(f"{self.url}/-/ready"), program.parent)

    def alerts(self) -> list:
        """Returns the alerts that are firing."""
        return requests.get(f"{self.url}/api/v2/alerts", timeout=30).json()
