"""Defines `Settings`, the root of the configuration, and its section for the cluster.

The validators here check the rules that span sections, such as that an experiment's model exists.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote, urlsplit

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    HttpUrl,
    PrivateAttr,
    SecretStr,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)
from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from monitor.config.base import (
    DEFAULT_ADDRESS,
    Address,
    Duration,
    FilePath,
    HostAndPort,
    Name,
    Problem,
    Section,
    as_list,
    as_mapping,
    is_http,
    raise_problems,
)
from monitor.config.experiment import ExperimentSettings, model_problems, with_covariate_fields
from monitor.config.kafka import KafkaSettings
from monitor.config.kafka_options import is_secret_option
from monitor.config.last_good import FileStatus
from monitor.config.match import named_models, no_such_model, unknown_labels
from monitor.config.model import ModelSettings
from monitor.config.receivers import GrafanaSettings, Receiver, receiver_names
from monitor.config.sections import RowSettings
from monitor.core.times import MINUTE, SECOND

MAX_SHARDS = 1024
MIN_ROWS_DISK = 10**6

MAX_MODELS = 1000
MAX_EXPERIMENTS = 1000
MAX_RECEIVERS = 1000

FilePatterns = Annotated[
    tuple[Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=1000)], ...], BeforeValidator(as_list)
]

_FOLDER: TypeAdapter[Path] = TypeAdapter(FilePath)
_UNESCAPED = re.compile(r"^[^@/?]*[@/?].*@|%(?![0-9a-fA-F]{2})", re.DOTALL)
"""Matches a URL, without its scheme, that has an unescaped @, /, ? or % in the wrong place.

Part of the password could then be mistaken for the host, and be shown.
"""


class ClusterSettings(Section):
    shards: int = Field(16, ge=1, le=MAX_SHARDS)
    """The number of shards that ids are divided into. At most this many workers can share the join. It cannot be
    changed after the first start."""
    topic: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """The topic that carries events between the workers, with one partition for each shard. By default `kafka.group`
    followed by `-shards`."""
    advertise: HostAndPort | None = None
    """The `host:port` at which the other workers reach this one. By default `listen`, with the machine's own address in
    place of `0.0.0.0` or `::`."""
    session_timeout: Duration = 30 * SECOND
    """How long a worker may be silent before the others take over its work. From `6s` to `15m`."""

    @field_validator("session_timeout")
    @classmethod
    def _validate_session_timeout(cls, timeout: int) -> int:
        if not 6 * SECOND <= timeout <= 15 * MINUTE:
            raise ValueError("should be from 6s to 15m, which is what a broker allows by default")
        return timeout


class Settings(Section):
    # A file's models and experiments are validated one by one, so the rest has the context `without_models`.
    _files: FileStatus = PrivateAttr(default_factory=FileStatus)

    listen: HostAndPort = DEFAULT_ADDRESS
    """The `host:port` on which the daemon serves HTTP."""
    kserve_listen: HostAndPort | None = None
    """A second `host:port` for [KServe's logger](platforms.md#kserve), which cannot send the token. Anyone who can
    reach this port can send KServe events to it. It serves nothing else. By default it is off."""
    url: str | None = None
    """The URL at which people reach the daemon, such as `https://monitor.example.com`. Notifications link to it, and
    requests may name it as their `Host` and `Origin`. By default `listen`."""
    state: FilePath | SecretStr = Field(Path("state"), validate_default=True)
    """The folder for the database, or a `postgresql://` URL."""
    rows_disk: int = Field("10GB", validate_default=True)
    """The maximum disk space for the stored rows of all models, such as `500MB`. Beyond it, the oldest rows are
    deleted."""
    token: SecretStr | None = None
    """A bearer token. It is required for sending events, making changes and reading the contents of events."""
    token_guards: Literal["changes", "everything"] = "changes"
    """What the token protects: `changes` or `everything`. With `everything`, reading metrics and reports requires the
    token too."""
    kafka: KafkaSettings | None = None
    """The connection to Kafka. Without it, events come over HTTP only."""
    include: FilePatterns = ()
    """More files, each with `models` and `experiments`: a list of paths or patterns, such as `[models/*.yml]`."""
    defaults: dict[str, Any] = Field({}, repr=False)
    """Default settings for every model. Mappings are merged, and a model's own value takes precedence."""
    models: Annotated[dict[Name, ModelSettings], BeforeValidator(as_mapping)] = Field(
        {}, max_length=MAX_MODELS, validate_default=True
    )
    """Each model's settings, by its name. There must be at least one, here or in an included file."""
    experiments: Annotated[dict[Name, ExperimentSettings], BeforeValidator(as_mapping)] = Field(
        {}, max_length=MAX_EXPERIMENTS
    )
    """Each experiment's settings, by its name."""
    notify: tuple[Receiver, ...] = Field((), max_length=MAX_RECEIVERS)
    """The receivers of notifications. Each has exactly one of `webhook`, `alertmanager` and `apprise`."""
    grafana: GrafanaSettings | None = None
    """A Grafana to write annotations to."""
    cluster: ClusterSettings | None = None
    """Shares the work among several daemons. Write `{}` for a cluster with default settings. Omit it for a single
    daemon."""

    @property
    def files(self) -> FileStatus:
        """Which included files are wrong, and the definitions that these settings were made of."""
        return self._files

    def with_files(self, files: FileStatus) -> Self:
        settings = self.model_copy()
        settings._files = files
        return settings

    def experiments_of(self, model: str) -> dict[str, ExperimentSettings]:
        return {name: experiment for name, experiment in self.experiments.items() if experiment.model == model}

    @property
    def is_open(self) -> bool:
        """Whether the daemon listens beyond loopback with no token."""
        return not self.token and not self.listen.is_loopback

    @property
    def reads_kserve(self) -> bool:
        return any(model.predictions.format == "kserve" for model in self.models.values())

    @property
    def daemon_models(self) -> dict[str, ModelSettings]:
        """The models as a daemon runs them. If it `is_open`, a model that does not set `rows` keeps none."""
        off = {"rows": RowSettings(per_day=0)}
        return {
            name: model.model_copy(update=off) if self.is_open and "rows" not in model.model_fields_set else model
            for name, model in self.models.items()
        }

    @property
    def topics(self) -> dict[str, Literal["prediction", "outcome"] | None]:
        """The topics to read, each with the kind of event that it carries for models that name no topics of their own.

        The kind is None for a topic that is named only under a model's `predictions` or `outcomes`.
        """
        sources = [(model.predictions, model.outcomes) for model in self.models.values()]
        topics: dict[str, Literal["prediction", "outcome"] | None] = {}
        topics |= {topic: None for both in sources for source in both for topic in source.topics}
        if self.kafka and not all(predictions.topics for predictions, _ in sources):
            topics |= dict.fromkeys(self.kafka.predictions, "prediction")
        if self.kafka and not all(outcomes.topics for _, outcomes in sources):
            topics |= dict.fromkeys(self.kafka.outcomes, "outcome")
        return topics

    @property
    def receivers(self) -> dict[str, Receiver]:
        """The receivers by name. A name is safe to show, whereas a URL may hold a secret."""
        return dict(zip(receiver_names(self.notify), self.notify, strict=True))

    @property
    def secrets(self) -> Iterator[str]:
        """The tokens, passwords and receiver URLs, which no message may show."""
        registry, grafana = self.kafka and self.kafka.schema_registry, self.grafana
        yield from (token.get_secret_value() for token in (self.token, grafana and grafana.token) if token)
        if self.kafka and self.kafka.oauth:
            yield self.kafka.oauth.client_secret.get_secret_value()
        options = self.kafka.options if self.kafka else {}
        yield from (str(value) for name, value in options.items() if value and is_secret_option(name))
        yield from (receiver.url for receiver in self.notify)
        urls = [service.url.get_secret_value() for service in (registry, grafana) if service]
        if isinstance(self.state, SecretStr):
            database = make_url(self.state.get_secret_value())
            yield database.password or ""
            yield from (
                text for name in ("password", "sslpassword") for text in database.normalized_query.get(name, ())
            )
        for url in [*urls, *(receiver.url for receiver in self.notify if receiver.kind != "apprise")]:
            password = urlsplit(url).password or ""
            yield from (password, unquote(password))

    @field_validator("kserve_listen")
    @classmethod
    def _require_own_port(cls, address: Address | None, info: ValidationInfo) -> Address | None:
        if address and "listen" in info.data and address.port in (0, info.data["listen"].port):
            raise ValueError("should have a fixed port, other than that of `listen`")
        return address

    @field_validator("url")
    @classmethod
    def _normalize_url(cls, url: str | None) -> str | None:
        """Write the URL as a browser would, with the host's case and encoding normalized and no default port.

        The result can be compared with a request's `Host` and `Origin` headers.
        """
        if url is None:
            return None
        if not is_http(url) or re.search("[@?#]", url):
            raise ValueError("should be like https://HOST[:PORT][/SUB-PATH], with no user, ? or #")
        return str(HttpUrl(url)).rstrip("/")

    @field_validator("rows_disk", mode="plain", json_schema_input_type=str | int)
    @classmethod
    def _parse_size(cls, value: object) -> int:
        with suppress(ValueError, OverflowError):
            if (size := int(TypeAdapter(ByteSize).validate_python(value))) >= MIN_ROWS_DISK:
                return size
        raise ValueError("should be a size of at least 1MB, such as 500MB or 10GB. To keep no rows, set `rows: off`")

    @field_validator("token")
    @classmethod
    def _validate_token(cls, token: SecretStr | None) -> SecretStr:
        """Strip the token, and refuse one that is empty or has control characters.

        YAML reads `token: #abc` and `token: &abc` as null, which would leave the daemon open.
        """
        text = token.get_secret_value().strip() if token else ""
        if not text:
            raise ValueError("is empty; put it in quotes if it starts with # or &, or leave the key out to have none")
        if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", text):
            raise ValueError("should be one line of text, or no request could carry it")
        return SecretStr(text)

    @field_validator("token_guards")
    @classmethod
    def _require_token(cls, guards: str, info: ValidationInfo) -> str:
        # An invalid token is absent from `info.data`, and already has an error of its own.
        if guards == "everything" and info.data.get("token", True) is None:
            raise ValueError("`everything` needs a `token`; set one")
        return guards

    @model_validator(mode="before")
    @classmethod
    def _pass_covariates_to_models(cls, document: Any) -> Any:
        if not isinstance(document, dict) or "models" not in document:
            return document
        return document | {"models": with_covariate_fields(document["models"], document.get("experiments"))}

    @field_validator("include", "defaults")
    @classmethod
    def _require_file(cls, value: object, info: ValidationInfo) -> object:
        if value and not (info.context or {}).get("without_models"):
            raise ValueError("can be given only in a configuration file")
        return value

    @field_validator("models")
    @classmethod
    def _require_models(cls, models: dict[str, ModelSettings], info: ValidationInfo) -> dict[str, ModelSettings]:
        if not models and not (info.context or {}).get("without_models"):
            raise ValueError("required")
        return models

    @field_validator("experiments")
    @classmethod
    def _validate_experiments(
        cls, experiments: dict[str, ExperimentSettings], info: ValidationInfo
    ) -> dict[str, ExperimentSettings]:
        problems: list[Problem] = []
        models = info.data.get("models")
        if not models:  # the models are invalid, and their errors are reported instead
            return experiments
        for name, experiment in experiments.items():
            if experiment.model not in models:
                problems.append(((name, "model"), no_such_model(models)))
            else:
                problems += [((name, *at), text) for at, text in model_problems(experiment, models[experiment.model])]
        raise_problems(problems)
        return experiments

    @field_validator("notify")
    @classmethod
    def _validate_receivers(cls, receivers: tuple[Receiver, ...], info: ValidationInfo) -> tuple[Receiver, ...]:
        problems: list[Problem] = []
        models, names = info.data.get("models"), receiver_names(receivers)
        for at, (name, receiver) in enumerate(zip(names, receivers, strict=True)):
            if models:
                tag_names = {tag for model in models.values() for tag in model.tags}
                problems += [((at, "match", *keys), text) for keys, text in unknown_labels(receiver.match, tag_names)]
                if not models.keys() >= {*named_models(receiver.match)}:
                    problems.append(((at, "match", "model"), no_such_model(models)))
            if (first := names.index(name)) < at:
                problems.append(((at,), f"has the same name as notify[{first}]; give each a `name` of its own"))
        raise_problems(problems)
        return receivers

    @field_validator("state", mode="plain", json_schema_input_type=str)
    @classmethod
    def _parse_state(cls, state: object, info: ValidationInfo) -> object:
        if "://" not in str(state) and not str(state).startswith(("postgresql:", "postgres:")):
            return _FOLDER.validate_python(state, context=info.context)
        if _UNESCAPED.search(str(state).partition("://")[2]):
            raise ValueError("in a URL's user, password and parameters, write @ as %40, / as %2F, ? as %3F, % as %25")
        try:
            if make_url(str(state)).drivername in ("postgresql", "postgres"):
                return SecretStr(str(state))
        except (ArgumentError, ValueError):
            pass
        raise ValueError("should be a folder, or a URL like postgresql://host:5432/database")

    @field_validator("cluster")
    @classmethod
    def _validate_cluster(cls, cluster: ClusterSettings | None, info: ValidationInfo) -> ClusterSettings | None:
        if cluster is None:
            return None
        problems = []
        # An invalid `kafka` is absent from `info.data`, and already has an error of its own.
        if info.data.get("kafka", True) is None:
            problems.append("needs `kafka`, which distributes the work among the workers")
        if (kafka := info.data.get("kafka")) and kafka.client == "confluent":
            problems.append("cannot run with `kafka.client: confluent`, which is for a single daemon; remove that line")
        if isinstance(info.data.get("state"), Path):
            problems.append("needs a postgresql:// URL as `state`, which all the workers use")
        if "listen" in info.data and not (cluster.advertise or info.data["listen"].port):
            problems.append("needs a fixed port in `listen`, where the other workers can reach this one")
        for name, experiment in info.data.get("experiments", {}).items():
            if text := arms_problem(name, experiment):
                problems.append(text)
        for name, model in info.data.get("models", {}).items():
            if text := halves_problem(name, model):
                problems.append(text)
        raise_problems(((), text) for text in problems)
        return cluster


def halves_problem(name: str, model: ModelSettings) -> str | None:
    """Say why a cluster cannot read a model's format, if it cannot."""
    if not model.predictions.has_halves:
        return None
    return (
        f"cannot run the model {name}, which has `format: kserve`: a request and its response may reach different "
        "workers, and the features would be lost. Run that model in a single daemon"
    )


def arms_problem(name: str, experiment: ExperimentSettings) -> str | None:
    """Say what a cluster lacks to run an experiment, if anything."""
    return None if experiment.named_arms else f"needs the arms of the experiment {name} named, by `split` or `arms`"
