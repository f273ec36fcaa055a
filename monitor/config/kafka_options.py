"""Validates `kafka.options`, which go to the Kafka client that `kafka.client` names.

The libraries are imported only here, when there are options to check: a replay needs nothing else of them, and they
are slow to import.
"""

import re
from importlib.util import find_spec
from typing import Any

from pydantic import TypeAdapter

from monitor.config.base import Problem, raise_problems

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
SECURITY_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
"""These are validated here, because kafka-python silently treats any other word as PLAINTEXT."""
_RESERVED = "the daemon sets this option itself"


def is_secret_option(name: str) -> bool:
    return bool(_SECRET.search(name))


def kafka_python_options(options: dict[str, Any]) -> dict[str, Any]:
    """Refuse unknown and reserved options. Convert each number and flag, which YAML left as text, to its type."""
    from kafka import KafkaConsumer

    typed, problems = {}, list[Problem]()
    for name, value in options.items():
        default = KafkaConsumer.DEFAULT_CONFIG.get(name)
        if name not in KafkaConsumer.DEFAULT_CONFIG:
            hint = ". Names with dots are for `client: confluent`" if "." in name else ""
            problems.append(((name,), f"kafka-python has no such option; its names are like security_protocol{hint}"))
        elif name in OWN_KAFKA_PYTHON_OPTIONS or name == "bootstrap_servers":
            problems.append(((name,), _RESERVED))
        elif name == "security_protocol" and value not in SECURITY_PROTOCOLS:
            problems.append(((name,), f"should be one of {', '.join(SECURITY_PROTOCOLS)}"))
        elif isinstance(default, int | float):
            try:
                typed[name] = TypeAdapter(type(default)).validate_python(value)
            except ValueError:
                problems.append(((name,), f"should be of the same kind as its default, {default}"))
        else:
            typed[name] = value
    raise_problems(problems)
    return typed


def confluent_options(options: dict[str, Any]) -> dict[str, Any]:
    """Refuse reserved options, and those that the library refuses. It takes every value as text."""
    raise_problems(((name,), text) for name, value in options.items() if (text := _confluent_problem(name, value)))
    return options


def _confluent_problem(name: str, value: Any) -> str | None:
    # The library also accepts a topic's options with this prefix.
    if name.removeprefix("topic.") in _RESERVED_CONFLUENT_OPTIONS:
        return _RESERVED
    if _TAKES_A_FUNCTION.fullmatch(name):
        return "takes a Python object, which a configuration cannot give"
    if not isinstance(value, str | int | float):
        return "should be one text or number"
    if "_" in name and "." not in name and name != "log_level":
        return "confluent-kafka has no such option; its names are like security.protocol"
    # Without the extra, a replay of this configuration still works. Whatever reads Kafka asks for the extra.
    if not find_spec("confluent_kafka"):
        return None
    refusal = _confluent_refusal({name: value})
    return None if refusal == _confluent_refusal({}) else refusal


def _confluent_refusal(options: dict[str, Any]) -> str:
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
