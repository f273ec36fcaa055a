"""Defines the settings of the destinations for alerts: the receivers under `notify`, and Grafana.

Their URLs may hold secrets, so no message here quotes one.
"""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self, get_args
from urllib.parse import unquote, urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from monitor.config.base import FilePath, SecretUrl, Section, is_http
from monitor.config.match import Match

if TYPE_CHECKING:
    from apprise import NotifyBase

NAME_HASH_DIGITS = 6
"""A receiver's default name has this many digits of its URL's hash: enough to tell receivers apart, and too few to
reveal the URL."""

Kind = Literal["webhook", "alertmanager", "apprise"]


class GrafanaSettings(Section):
    kind: ClassVar[str] = "grafana"

    url: SecretStr
    """Grafana's root URL, with its sub-path if it has one. It may include `USER:PASSWORD@`."""
    token: SecretStr | None = None
    """The token of a service account with the Editor role."""
    ca_file: FilePath | None = None
    """The file with a private CA's certificate, in PEM format."""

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
    def _validate_url(cls, url: SecretStr) -> SecretStr:
        text = url.get_secret_value().strip()
        # After an unescaped / in a password, the rest of the password would be mistaken for the path, and be shown.
        if not is_http(text) or re.search("[?#]", text) or "@" in urlsplit(text).path:
            raise ValueError(
                "should be like https://HOST[:PORT][/SUB-PATH], with no ? or #; "
                "in a password, write / ? # as %2F %3F %23"
            )
        return SecretStr(text)

    @field_validator("token")
    @classmethod
    def _validate_token(cls, token: SecretStr | None) -> SecretStr | None:
        """Strip the token, and require it to be valid in an HTTP header.

        A token that came from a file often ends in a newline.
        """
        if token is None:
            return None
        text = token.get_secret_value().strip()
        if not re.fullmatch("[!-~]+", text):
            raise ValueError("should be a service account's token alone: ASCII, with no spaces")
        return SecretStr(text)

    @model_validator(mode="after")
    def _require_one_credential(self) -> Self:
        if self.token and self.login:
            raise ValueError("give a token or a user in the URL, not both")
        return self


class Receiver(Section):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")] | None = None
    """The receiver's name, in letters, digits, `_`, `.` and `-`. By default its kind and a short hash of its URL, such
    as `webhook-3fa9c1`."""
    webhook: SecretUrl | None = None
    """A URL to post notifications to, in the format of Alertmanager's webhooks (version 4)."""
    alertmanager: SecretUrl | None = None
    """The URL of an Alertmanager. For a cluster of Alertmanagers, give each member an entry."""
    apprise: SecretStr | None = None
    """An Apprise URL, for Slack, Teams, e-mail, PagerDuty and more. `apprise --details` lists the forms of these
    URLs."""
    match: Match = Field({})
    """Sends this receiver only the alerts that match all of these labels, such as `{team: risk}`. The labels are a
    model's tags, `model`, `severity`, `alert`, `version`, `metric`, `feature`, `experiment`, `file`, `segment` (the
    field) and `value`. A list matches any of its entries, and `*` is a wildcard. By default the receiver gets every
    alert."""

    @property
    def kind(self) -> Kind:
        return "webhook" if self.webhook else "alertmanager" if self.alertmanager else "apprise"

    @property
    def url(self) -> str:
        secret: SecretStr = getattr(self, self.kind)
        return secret.get_secret_value()

    @property
    def labels(self) -> dict[str, str | tuple[str, ...]]:
        """The receiver's `match`. A list of one pattern is given as that pattern, as default names have it."""
        return {label: patterns[0] if len(patterns) == 1 else patterns for label, patterns in self.match.items()}

    @field_validator("apprise")
    @classmethod
    def _validate_apprise_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None:
            apprise_service(url.get_secret_value())
        return url

    @model_validator(mode="after")
    def _require_one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in get_args(Kind)) != 1:
            raise ValueError("give exactly one of `webhook`, `alertmanager` and `apprise`")
        return self


def receiver_names(receivers: Sequence[Receiver]) -> list[str]:
    """Return each receiver's name, deriving one from the URL where none is given.

    The outbox stores notifications by receiver name, so a derived name must not depend on the order of the list.
    Receivers that share a URL are told apart by their `match`.
    """
    uses = Counter((receiver.kind, receiver.url) for receiver in receivers if not receiver.name)

    def default_name(receiver: Receiver) -> str:
        shared = uses[receiver.kind, receiver.url] > 1
        identity = repr((receiver.url, sorted(receiver.labels.items()) if shared else []))
        return f"{receiver.kind}-{hashlib.sha256(identity.encode()).hexdigest()[:NAME_HASH_DIGITS]}"

    return [receiver.name or default_name(receiver) for receiver in receivers]


def apprise_service(url: str) -> "NotifyBase":
    """Return Apprise's sender for a URL. Raises ValueError if Apprise cannot use the URL."""
    # Loading Apprise and its services takes half a second, which most commands can do without.
    from apprise import Apprise, AppriseAsset

    # Apprise's log lines quote parts of URLs.
    logging.getLogger("apprise").propagate = False
    # A service timeout would move the call to a small shared pool, where receivers that hang hold up the others.
    # A redirect would turn a POST into a GET, and that GET's status 200 would be mistaken for a delivery.
    asset = AppriseAsset(service_timeout=0, http_redirects=False)
    try:
        service = Apprise.instantiate(url, asset)
    except Exception:
        service = None
    if service is None:
        raise ValueError("not a URL that Apprise can use; `apprise --details` lists each service's forms")
    return service
