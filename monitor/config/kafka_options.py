"""Validates each of `kafka.options`, which go to the Kafka client that `kafka.client` names.

The libraries are imported only here, when there are options to check: a replay needs nothing else of them, and they
are slow to import.
"""

import re
from importlib.util import find_spec
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from monitor.config.base import Problem, raise_problems

KAFKA_PYTHON_DEFAULTS = {
    "client_id": "model-monitor",
    "isolation_level": "read_committed",
    "bootstrap_timeout_ms": 5000,
    "request_timeout_ms": 15_000,
    "reconnect_backoff_max_ms": 1000,
    "max_partition_fetch_bytes": 4 << 20,
    "metrics_enabled": False,
}
CONFLUENT_DEFAULTS: dict[str, Any] = {
    "client.id": "model-monitor",
    "isolation.level": "read_committed",
    "check.crcs": True,
    "reconnect.backoff.max.ms": 1000,
    "queued.max.messages.kbytes": 32 << 10,
    # By default, a full queue stops fetching for a second, and a resumed partition waits half a second for its turn.
    "fetch.queue.backoff.ms": 20,
    "fetch.wait.max.ms": 200,
}
OWN_KAFKA_PYTHON_OPTIONS = {
    "enable_auto_commit": False,
    "auto_offset_reset": "none",
    "allow_auto_create_topics": False,
    "key_deserializer": None,
    "value_deserializer": None,
    "group_id": None,
}
"""The options that counting each event exactly once depends on. `kafka.options` cannot change them."""
OWN_CONFLUENT_OPTIONS = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",
    "allow.auto.create.topics": False,
    "enable.partition.eof": True,
}
"""The same for confluent-kafka."""
_RESERVED_CONFLUENT_OPTIONS = {
    *OWN_CONFLUENT_OPTIONS,
    "bootstrap.servers",
    "group.id",
    # Other ways to set the options above.
    "auto.commit.enable",
    "default.topic.config",
    "metadata.broker.list",
    "test.mock.num.brokers",
}
_TAKES_A_FUNCTION = re.compile(r".*_cb|logger|on_commit|on_delivery")
_SECRET = re.compile(r"(password|passphrase|secret|key\.pem|oauthbearer\.config)$")
KAFKA_PYTHON_NAMES = {
    "security.protocol": "security_protocol",
    "sasl.mechanism": "sasl_mechanism",
    "sasl.mechanisms": "sasl_mechanism",
    "sasl.username": "sasl_plain_username",
    "sasl.password": "sasl_plain_password",
    "ssl.ca.location": "ssl_cafile",
    "ssl.certificate.location": "ssl_certfile",
    "ssl.key.location": "ssl_keyfile",
    "ssl.key.password": "ssl_password",
}
"""kafka-python's names for the options of confluent-kafka that both have for TLS and SASL."""
_CHOICES = {
    # kafka-python silently treats any other protocol as PLAINTEXT.
    "security_protocol": ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"),
    "client_dns_lookup": ("use_all_dns_ips", "resolve_canonical_bootstrap_servers_only"),
}
_TYPES: dict[str, tuple[Any, str]] = {
    "receive_buffer_bytes": (int | None, "a whole number"),
    "send_buffer_bytes": (int | None, "a whole number"),
    "socket_options": (list[tuple[int, int, int]], "a list of [level, option, value], as numbers"),
}
"""The type of each option of kafka-python whose default does not show it, and its description. Others are text."""
_OBJECTS = (
    "default_offset_commit_callback",
    "kafka_client",
    "metric_reporters",
    "partition_assignment_strategy",
    "sasl_oauth_token_provider",
    "selector",
    "ssl_context",
)
_RESERVED = "the daemon sets this option itself"
_TAKES_AN_OBJECT = "takes a Python object, which a configuration cannot give"


def is_secret_option(name: str) -> bool:
    return bool(_SECRET.search(name))


def kafka_python_options(options: dict[str, Any]) -> dict[str, Any]:
    """Refuse unknown and reserved options. Convert each number and flag, which YAML left as text, to its type."""
    typed, problems = {}, list[Problem]()
    for name, value in options.items():
        try:
            typed[name] = _kafka_python_value(name, value)
        except ValueError as error:
            problems.append(((name,), str(error)))
    raise_problems(problems)
    return typed


def _kafka_python_value(name: str, value: Any) -> Any:
    """Return an option's value as the library needs it. Raises ValueError, which never quotes the value."""
    from kafka import KafkaConsumer

    if name not in KafkaConsumer.DEFAULT_CONFIG:
        hint = ". Names with dots are for `client: confluent`" if "." in name else ""
        raise ValueError(f"kafka-python has no such option; its names are like security_protocol{hint}")
    if name in OWN_KAFKA_PYTHON_OPTIONS or name in ("bootstrap_servers", "group_instance_id"):
        raise ValueError(_RESERVED)
    if name in _OBJECTS:
        raise ValueError(_TAKES_AN_OBJECT + ("; use `kafka.oauth` or `kafka.msk_iam`" if "oauth" in name else ""))
    if name in _CHOICES and value not in _CHOICES[name]:
        raise ValueError(f"should be one of {', '.join(_CHOICES[name])}")
    if name == "isolation_level" and not re.fullmatch(r"(?i)\s*read[_-](un)?committed\s*", str(value)):
        raise ValueError("should be one of read_committed, read_uncommitted")
    if name == "api_version" and value is not None:
        return _broker_version(value)
    default = KafkaConsumer.DEFAULT_CONFIG[name]
    if isinstance(default, int | float):
        kind, description = type(default), f"of the same kind as its default, {default}"
    else:
        kind, description = _TYPES.get(name, (str | None, "text"))
    try:
        return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True)).validate_python(value)
    except ValueError:
        raise ValueError(f"should be {description}") from None


def _broker_version(value: Any) -> tuple[int, ...]:
    from kafka.errors import KafkaError
    from kafka.protocol.broker_version_data import BrokerVersionData

    try:
        version = tuple(map(int, value if isinstance(value, list | tuple) else str(value).split(".")))
        BrokerVersionData(version)
    except (KafkaError, TypeError, ValueError):
        raise ValueError("should be a version of Kafka that kafka-python knows, such as 3.9") from None
    return version


def confluent_options(options: dict[str, Any]) -> dict[str, Any]:
    """Refuse reserved options, and those that the library refuses. It takes every value as text."""
    raise_problems(((name,), text) for name, value in options.items() if (text := _confluent_problem(name, value)))
    return options


def _confluent_problem(name: str, value: Any) -> str | None:
    # The library also accepts a topic's options with this prefix.
    if name.removeprefix("topic.") in _RESERVED_CONFLUENT_OPTIONS:
        return _RESERVED
    if _TAKES_A_FUNCTION.fullmatch(name):
        return _TAKES_AN_OBJECT
    if not isinstance(value, str | int | float):
        return "should be one text or number"
    if "_" in name and "." not in name and name != "log_level":
        return "confluent-kafka has no such option; its names are like security.protocol"
    # Without the extra, a replay of this configuration still works. Whatever reads Kafka asks for the extra.
    if not find_spec("confluent_kafka"):
        return None
    return confluent_refusal({name: value})


def confluent_refusal(options: dict[str, Any]) -> str | None:
    """Return why confluent-kafka refuses one of these options, taken alone, or None if it refuses none."""
    refusal = _first_refusal(options)
    return None if refusal == _first_refusal({}) else refusal


def _first_refusal(options: dict[str, Any]) -> str:
    """Return why confluent-kafka makes no consumer of these options.

    The library has no call that only validates. It checks the options in order, so an unknown one at the end makes it
    refuse before it has started a thread or opened a socket.
    """
    from confluent_kafka import Consumer, KafkaException

    try:
        Consumer({"group.id": "any", **options, "end of the options": ""}).close()
    except KafkaException as error:
        return str(error.args[0].str())
    except (TypeError, ValueError) as error:
        return str(error)
    return ""
