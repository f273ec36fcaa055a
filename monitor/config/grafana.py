"""Where Grafana is, and how to sign in. The URL may hold a password, so no message here quotes it."""

import re
from typing import ClassVar, Self
from urllib.parse import unquote, urlsplit

from pydantic import SecretStr, field_validator, model_validator

from monitor.config.base import FilePath, Section
from monitor.config.receivers import is_http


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
