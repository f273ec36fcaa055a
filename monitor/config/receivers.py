"""The entries of `notify`. Their URLs are secrets, so no message here quotes one.

Where Grafana is, and how to sign in. The URL may hold a password, so no message here quotes it.
"""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self, get_args
from urllib.parse import unquote, urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from monitor.config.base import FilePath, Section, refuse
from monitor.config.limits import AlertSeverity
from monitor.config.sections import Automatic

if TYPE_CHECKING:
    from apprise import NotifyBase

ALERT_NAMES = ("MetricThreshold", *get_args(Automatic), "LowDiskSpace", "SampleRatioMismatch", "ExperimentDecided")
DIGITS_IN_A_NAME = 6
"""Enough to tell receivers apart, and too few to give a URL away."""

Kind = Literal["webhook", "alertmanager", "apprise"]
Label = Literal["model", "severity", "alert", "version", "metric", "feature", "segment", "value", "experiment"]


class GrafanaSettings(Section):
    kind: ClassVar[str] = "grafana"

    url: SecretStr
    """Grafana's root, with its sub-path if it has one. May hold `USER:PASSWORD@`."""
    token: SecretStr | None = None
    """The token of a service account with the Editor role."""
    ca_file: FilePath | None = None
    """A private CA's certificate, in PEM."""

    @property
    def address(self) -> str:
        """The URL without its user and password, which is safe to show."""
        parts = urlsplit(self.url.get_secret_value())
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    @property
    def login(self) -> tuple[str, str] | None:
        parts = urlsplit(self.url.get_secret_value())
        return None if parts.username is None else (unquote(parts.username), unquote(parts.password or ""))

    @field_validator("url")
    @classmethod
    def _is_a_root(cls, url: SecretStr) -> SecretStr:
        text = url.get_secret_value().strip()
        # After a bare / in a password, the rest of it would pass for the path, and be shown.
        if not is_http(text) or re.search("[?#]", text) or "@" in urlsplit(text).path:
            raise ValueError(
                "should be like https://HOST[:PORT][/SUB-PATH], with no ? or #; "
                "in a password, write / ? # as %2F %3F %23"
            )
        return SecretStr(text)

    @field_validator("token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        """A token that was read from a file often ends in a newline."""
        if token is None:
            return None
        text = token.get_secret_value().strip()
        if not re.fullmatch("[!-~]+", text):
            raise ValueError("should be a service account's token alone: ASCII, with no spaces")
        return SecretStr(text)

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if self.token and self.login:
            raise ValueError("give a token or a user in the URL, not both")
        return self


class Receiver(Section):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")] | None = None
    """Letters, digits, `_`, `.` and `-`. By default the kind and a short hash of the URL, such as `webhook-3fa9c1`."""
    webhook: SecretStr | None = None
    """A URL that gets the body that Alertmanager would send (version 4)."""
    alertmanager: SecretStr | None = None
    """The URL of an Alertmanager. For a cluster of them, give each member an entry."""
    apprise: SecretStr | None = None
    """An Apprise URL: Slack, Teams, e-mail, PagerDuty and more. `apprise --details` lists their forms."""
    match: dict[Label, str] = Field({})
    """Labels that an alert must all have: `model`, `severity`, `alert`, `version`, `metric`, `feature`, `experiment`,
    `segment` (the field) and `value`. By default it gets every alert."""

    @property
    def kind(self) -> Kind:
        return "webhook" if self.webhook else "alertmanager" if self.alertmanager else "apprise"

    @property
    def url(self) -> str:
        secret: SecretStr = getattr(self, self.kind)
        return secret.get_secret_value()

    @property
    def labels(self) -> dict[str, str]:
        """Those that its alerts must have."""
        return {str(label): text for label, text in self.match.items()}

    @field_validator("match")
    @classmethod
    def _can_match(cls, match: dict[str, str]) -> dict[str, str]:
        problems = {}
        if match.get("severity", "critical") not in get_args(AlertSeverity):
            problems["severity"] = "should be info, warning or critical"
        if match.get("alert", ALERT_NAMES[0]) not in ALERT_NAMES:
            problems["alert"] = f"no such alert; the alerts are {', '.join(ALERT_NAMES)}"
        if "=" in match.get("segment", ""):
            problems["segment"] = "should be the field alone, as in {segment: country, value: BR}"
        refuse(((label,), text) for label, text in problems.items())
        return match

    @field_validator("webhook", "alertmanager")
    @classmethod
    def _is_http(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not is_http(url.get_secret_value()):
            raise ValueError("should be a URL that starts with http:// or https://")
        return url

    @field_validator("apprise")
    @classmethod
    def _is_for_apprise(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None:
            apprise_service(url.get_secret_value())
        return url

    @model_validator(mode="after")
    def _of_one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in get_args(Kind)) != 1:
            raise ValueError("give exactly one of `webhook`, `alertmanager` and `apprise`")
        return self


def names_of(receivers: Sequence[Receiver]) -> list[str]:
    """The outbox knows a receiver by its name, so that must not depend on its place in the list."""
    uses = Counter((receiver.kind, receiver.url) for receiver in receivers if not receiver.name)

    def derived(receiver: Receiver) -> str:
        shared = uses[receiver.kind, receiver.url] > 1
        identity = repr((receiver.url, sorted(receiver.match.items()) if shared else []))
        return f"{receiver.kind}-{hashlib.sha256(identity.encode()).hexdigest()[:DIGITS_IN_A_NAME]}"

    return [receiver.name or derived(receiver) for receiver in receivers]


def apprise_service(url: str) -> "NotifyBase":
    """Raises ValueError if Apprise cannot use the URL."""
    # Loading Apprise and its services takes half a second, which most commands can do without.
    from apprise import Apprise, AppriseAsset

    # Its log lines quote parts of URLs.
    logging.getLogger("apprise").propagate = False
    # A service timeout would move the call to a small shared pool, where receivers that hang hold up the others.
    # A redirect would turn a POST into a GET, and the 200 of that would pass for a delivery.
    asset = AppriseAsset(service_timeout=0, http_redirects=False)
    try:
        service = Apprise.instantiate(url, asset)
    except Exception:
        service = None
    if service is None:
        raise ValueError("not a URL that Apprise can use; `apprise --details` lists each service's forms")
    return service


def is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
