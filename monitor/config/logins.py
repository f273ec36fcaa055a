"""Defines the settings of the two logins that give Kafka a token: OAuth client credentials, and Amazon MSK's IAM."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field, SecretStr, field_validator

from monitor.config.base import FilePath, Name, Section, as_list, is_http, protects_secrets, raise_problems

_Text = Annotated[str, Field(min_length=1, max_length=2000)]


class OAuthSettings(Section):
    token_url: str
    """The identity provider's token endpoint. It must be `https://`, unless it is on loopback."""
    client_id: Name
    """The id of the client that the identity provider has registered."""
    client_secret: SecretStr
    """The client's secret."""
    scope: Annotated[tuple[_Text, ...], BeforeValidator(as_list)] = ()
    """The scope to ask for, or a list of scopes."""
    audience: _Text | None = None
    """The audience to ask for, which some providers need."""
    extensions: dict[str, str] = Field({})
    """SASL extensions, which go to the brokers with the token, such as Confluent Cloud's `logicalCluster` and
    `identityPoolId`."""
    ca_file: FilePath | None = None
    """The file with the certificate of the identity provider's private CA, in PEM format."""

    def __hash__(self) -> int:
        """Leave out `extensions`, since a dict has no hash."""
        return hash((self.token_url, self.client_id))

    @field_validator("token_url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        if not is_http(url := url.strip()) or re.search(r"[@#\\\s]", url):
            raise ValueError("should be like https://HOST[:PORT]/PATH, with no user or password")
        if not protects_secrets(url):
            raise ValueError("should start with https://, or the secret would cross the network in the clear")
        return url

    @field_validator("client_secret")
    @classmethod
    def _validate_secret(cls, secret: SecretStr) -> SecretStr:
        """Strip the secret, since one that came from a file often ends in a newline."""
        text = secret.get_secret_value().strip()
        if not text or not text.isprintable():
            raise ValueError("should be one line of text")
        return SecretStr(text)

    @field_validator("extensions")
    @classmethod
    def _validate_extensions(cls, extensions: dict[str, str]) -> dict[str, str]:
        """Apply the grammar of RFC 7628, by which a broker parses the login."""
        for name, value in extensions.items():
            if not re.fullmatch("[A-Za-z]+", name) or name == "auth":
                raise_problems([((name,), "a name has only letters, as in logicalCluster, and is not `auth`")])
            if not re.fullmatch("[!-~][ -~]*", value):
                raise_problems([((name,), "should be one line of ASCII text")])
        return extensions


class MskIamSettings(Section):
    region: str
    """The AWS region of the brokers, such as `eu-west-1`."""

    @field_validator("region")
    @classmethod
    def _validate_region(cls, region: str) -> str:
        if not re.fullmatch(r"[a-z]+(-[a-z]+)+-[0-9]+", region):
            raise ValueError("should be an AWS region, such as eu-west-1")
        return region
