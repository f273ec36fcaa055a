"""Defines the section `kafka`: the brokers, the topics, the login, the client's options and the schema registry."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from monitor.config.base import (
    Duration,
    FilePath,
    Name,
    SecretUrl,
    Section,
    as_list,
    duration,
    protects_secrets,
    raise_problems,
)
from monitor.config.kafka_options import confluent_options, kafka_python_options
from monitor.config.logins import MskIamSettings, OAuthSettings
from monitor.config.source import Topics


class SchemaRegistry(Section):
    url: SecretUrl
    """The registry's URL. It may include `USER:PASSWORD@`."""
    ca_file: FilePath | None = None
    """The file with a private CA's certificate, in PEM format."""
    oauth: bool = False
    """Whether to send the registry the token of `kafka.oauth`."""
    logical_cluster: Annotated[str, Field(pattern=r"^[!-~]+$")] | None = None
    """With `oauth` on Confluent Cloud, the registry's own id, such as `lsrc-a1b2c3`."""

    @model_validator(mode="after")
    def _validate_login(self) -> Self:
        url = self.url.get_secret_value()
        if self.oauth and not protects_secrets(url):
            raise ValueError(
                "with `oauth`, the URL should start with https://, or the token would be sent in the clear"
            )
        if self.oauth and "@" in url:
            raise ValueError("give `oauth` or a user in the URL, not both")
        if self.logical_cluster and not self.oauth:
            raise ValueError("`logical_cluster` needs `oauth: true`")
        return self


class KafkaSettings(Section):
    bootstrap_servers: Annotated[tuple[Name, ...], BeforeValidator(as_list), Field(min_length=1)]
    """The brokers to connect to: one `host:port`, or a list."""
    predictions: Topics = ("predictions",)
    """The topic of predictions, or a list of topics, for the models that name no topics of their own."""
    outcomes: Topics = ("outcomes",)
    """The topic of outcomes, or a list of topics. A topic cannot be under both `predictions` and `outcomes`."""
    group: Name = "model-monitor"
    """The consumer group whose offsets the daemon sets, so that tools can show its lag."""
    start: Literal["earliest", "latest"] | int = "earliest"
    """Where to start reading a newly configured topic: `earliest`, `latest`, or a duration such as `6h` before now. A
    model that you add later starts there too, but goes back at most `wait` + `grace` + `baseline`."""
    client: Literal["kafka-python", "confluent"] = "kafka-python"
    """The library that reads Kafka: `kafka-python`, or `confluent`, which uses less CPU. `confluent` requires the extra
    `confluent`, and does not work in a cluster."""
    options: dict[str, Any] = Field({}, repr=False)
    """Options for the Kafka consumer, such as TLS and SASL settings. Use the option names of the chosen `client`."""
    oauth: OAuthSettings | None = None
    """Logs in with OAuth client credentials. It works with both clients."""
    msk_iam: MskIamSettings | None = None
    """Logs in to Amazon MSK with IAM. It works with both clients, and requires the extra `msk`."""
    schema_registry: SchemaRegistry | None = None
    """A Confluent Schema Registry, for Avro, Protobuf, or JSON with a schema. Give its URL, or a mapping of its
    settings."""

    @property
    def servers(self) -> list[str]:
        return [server.strip() for entry in self.bootstrap_servers for server in entry.split(",")]

    @field_validator("schema_registry", mode="before", json_schema_input_type=SchemaRegistry | str | None)
    @classmethod
    def _accept_bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value

    @field_validator("bootstrap_servers")
    @classmethod
    def _refuse_credentials(cls, servers: tuple[str, ...]) -> tuple[str, ...]:
        if any("@" in server for server in servers):
            raise ValueError("should be host:port; a user and a password go under `options`")
        return servers

    @field_validator("start", mode="before", json_schema_input_type=Literal["earliest", "latest"] | Duration)
    @classmethod
    def _parse_start(cls, value: object) -> object:
        try:
            return value if value in ("earliest", "latest") else duration(value)
        except ValueError:
            raise ValueError(f"{value!r} is not earliest, latest or a duration such as 6h") from None

    @field_validator("options")
    @classmethod
    def _validate_options(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if "client" not in info.data:  # the client is invalid, and its error is reported instead
            return options
        return confluent_options(options) if info.data["client"] == "confluent" else kafka_python_options(options)

    @model_validator(mode="after")
    def _validate_logins(self) -> Self:
        if self.oauth and self.msk_iam:
            raise ValueError("give `oauth` or `msk_iam`, not both")
        if self.schema_registry and self.schema_registry.oauth and not self.oauth:
            raise_problems([(("schema_registry", "oauth"), "there is no `kafka.oauth` to get the token from")])
        return self

    @model_validator(mode="after")
    def _require_separate_topics(self) -> Self:
        if shared := set(self.predictions) & set(self.outcomes):
            raise ValueError(f"the topic {min(shared)} is under both `predictions` and `outcomes`")
        return self
