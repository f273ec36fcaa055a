"""Builds the addresses that a notification links to: the incident's page, and the alert's entry in the runbook."""

import socket
from dataclasses import dataclass
from typing import Self

from monitor.alerting.alert import Alert
from monitor.config.base import DEFAULT_ADDRESS, Address
from monitor.config.settings import Settings

_EVERY_INTERFACE = ("0.0.0.0", "::")


@dataclass(frozen=True)
class Links:
    url: str  # where people reach the daemon, with no slash at the end

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Take `url`, or else `listen`. The machine's name replaces a host such as 0.0.0.0, which leads nowhere."""
        host, port = settings.listen
        address = Address(socket.gethostname() if host in _EVERY_INTERFACE else host, port)
        return cls(settings.url or f"http://{address}")

    def incident(self, alert: Alert) -> str:
        """Return the page of an alert's incident. A test alert has no incident, and gets the front page."""
        return f"{self.url}/?incident={alert.incident}" if alert.incident else f"{self.url}/"

    def runbook(self, alert: Alert) -> str:
        return f"{self.url}/runbook#{alert.key.name.lower()}"


DEFAULT_LINKS = Links(f"http://{DEFAULT_ADDRESS}")
