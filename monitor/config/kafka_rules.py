"""Finds the settings under `kafka` that are each valid, but with which the client cannot connect.

Examples are a SASL mechanism without its user, and a certificate that is missing. Nothing here opens a socket.
Loading does not apply these rules, so that a replay can use the production file on a machine that lacks its secrets.
"""

import logging
import ssl
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from monitor.config.base import Problem
from monitor.config.kafka import KafkaSettings
from monitor.config.kafka_options import (
    CONFLUENT_DEFAULTS,
    KAFKA_PYTHON_DEFAULTS,
    KAFKA_PYTHON_NAMES,
    confluent_refusal,
)
from monitor.config.problems import error_list, format_key_path
from monitor.config.secrets import KNOWN_SECRETS
from monitor.core.errors import UserError

Options = Mapping[str, Any]

_WITH_PASSWORD = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_MECHANISMS = (*_WITH_PASSWORD, "OAUTHBEARER", "GSSAPI")
_FILES = ("ssl_cafile", "ssl_certfile", "ssl_keyfile", "ssl_crlfile")
_NO_TOKEN = "OAUTHBEARER has no way to get a token; add `kafka.oauth` or `kafka.msk_iam`"
_OIDC = "sasl.oauthbearer."


def require_connectable(settings: KafkaSettings) -> None:
    """Raise UserError, with every problem under its key, if the client could not connect from this machine."""
    problems = list[Problem]()
    if settings.options:
        login = "oauth" if settings.oauth else "msk_iam" if settings.msk_iam else None
        find_problems = _confluent_problems if settings.client == "confluent" else _kafka_python_problems
        problems += [(("kafka", "options", *at), text) for at, text in find_problems(settings.options, login)]
    ca_files = {"oauth": settings.oauth.ca_file if settings.oauth else None}
    if (registry := settings.schema_registry) and urlsplit(registry.url.get_secret_value()).scheme == "https":
        ca_files["schema_registry"] = registry.ca_file
    for section, path in ca_files.items():
        if path and (text := _ca_file_problem(path)):
            problems.append((("kafka", section, "ca_file"), text))
    if problems:
        lines = [f"{format_key_path(at, KNOWN_SECRETS)}: {KNOWN_SECRETS.hide(text)}" for at, text in problems]
        raise UserError(error_list("The configuration's `kafka`", lines, str))


def _ca_file_problem(path: Path) -> str | None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        return "holds no certificate in PEM format"
    except OSError as error:
        return f"cannot read the file: {error.strerror}"
    except ValueError:
        return "should be the path of a file"
    return None


def _kafka_python_problems(options: Options, login: str | None) -> Iterator[Problem]:
    """Check the options together. `login` is the key that gives tokens, `oauth` or `msk_iam`, if one is set."""
    from kafka import KafkaConsumer

    yield from _sasl_problems(options, login, {}, (*_MECHANISMS, "AWS_MSK_IAM"))
    protocol = options.get("security_protocol", "SASL_SSL" if login else "")
    if options.get("sasl_mechanism") == "OAUTHBEARER" and not login and _may_use_sasl(protocol):
        yield ("sasl_mechanism",), _NO_TOKEN
    if options.get("sasl_mechanism") == "AWS_MSK_IAM" and protocol == "SASL_PLAINTEXT":
        yield ("security_protocol",), "should be SASL_SSL for AWS_MSK_IAM"
    if protocol.endswith("SSL"):
        yield from list(_unreadable_files(options)) or _tls_problems(options)
    values = KafkaConsumer.DEFAULT_CONFIG | KAFKA_PYTHON_DEFAULTS | options
    names = ("fetch_max_wait_ms", "request_timeout_ms", "connections_max_idle_ms")
    if not values[names[0]] < values[names[1]] < values[names[2]]:
        yield (), f"each should be less than the next: {', '.join(f'{name} ({values[name]})' for name in names)}"


def _confluent_problems(options: Options, login: str | None) -> Iterator[Problem]:
    """Check confluent-kafka's options together. `login` is the key that gives tokens, if one is set."""
    # Where the library has two names for an option, a message uses the one that was written, or else the first.
    spellings = {ours: theirs for theirs, ours in reversed(KAFKA_PYTHON_NAMES.items())}
    spellings |= {ours: theirs for theirs, ours in KAFKA_PYTHON_NAMES.items() if theirs in options}
    renamed = {ours: str(options[theirs]) for ours, theirs in spellings.items() if theirs in options}
    protocol = renamed.get("security_protocol", "SASL_SSL" if login else "").strip().upper()
    renamed["security_protocol"] = protocol
    mechanism, has_library = renamed.get("sasl_mechanism", "GSSAPI"), find_spec("confluent_kafka")
    is_kerberos = not login and protocol.startswith("SASL") and mechanism == "GSSAPI"
    if is_kerberos and has_library and confluent_refusal({"builtin.features": "sasl_gssapi"}):
        yield (spellings["sasl_mechanism"],), "should be a mechanism other than GSSAPI, which this librdkafka lacks"
    elif not is_kerberos:
        yield from _sasl_problems(renamed, login, spellings, _MECHANISMS)
    if login:
        own = (name for name in options if "sasl.oauthbearer." in name)
        yield from (((name,), f"cannot be used with `kafka.{login}`, which gets the tokens") for name in own)
    elif mechanism == "OAUTHBEARER" and _may_use_sasl(protocol):
        yield from _oidc_problems(options, spellings["sasl_mechanism"])
    if has_library and (refusal := _trial_refusal(options, uses_tls=protocol.endswith("SSL"))):
        yield (), refusal


def _may_use_sasl(protocol: str) -> bool:
    """A mechanism is checked unless the protocol is set to one that ignores it."""
    return protocol not in ("PLAINTEXT", "SSL")


def _sasl_problems(
    options: Options, login: str | None, spellings: Mapping[str, str], mechanisms: tuple[str, ...]
) -> Iterator[Problem]:
    """Check options that have kafka-python's names. `spellings` has the names that the messages use instead."""

    def problem(name: str, text: str) -> Problem:
        return (spellings.get(name, name),), text

    protocol, mechanism = options.get("security_protocol", ""), options.get("sasl_mechanism")
    if login:
        if not _may_use_sasl(protocol):
            yield problem("security_protocol", f"has no login; leave it out, and `kafka.{login}` uses SASL_SSL")
        if mechanism not in (None, "OAUTHBEARER"):
            yield problem("sasl_mechanism", f"leave it out, and `kafka.{login}` uses OAUTHBEARER")
    elif protocol.startswith("SASL") or (mechanism and not protocol):
        if mechanism not in mechanisms:
            yield problem("sasl_mechanism", f"should be one of {', '.join(mechanisms)}")
        elif mechanism in _WITH_PASSWORD:
            missing = (name for name in ("sasl_plain_username", "sasl_plain_password") if not options.get(name))
            yield from (problem(name, f"required with the mechanism {mechanism}") for name in missing)


def _unreadable_files(options: Options) -> Iterator[Problem]:
    for name in filter(options.get, _FILES):
        try:
            Path(options[name]).open("rb").close()
        except OSError as error:
            yield (name,), f"cannot read the file: {error.strerror}"
        except ValueError:
            yield (name,), "should be the path of a file"


def _tls_problems(options: Options) -> Iterator[Problem]:
    """Have kafka-python load the TLS files one by one, as it does for each connection."""
    from kafka.net.transport import KafkaSSLTransport

    # Without a password, OpenSSL would ask for one at the terminal.
    loaded = KafkaSSLTransport.DEFAULT_CONFIG | {"ssl_password": options.get("ssl_password") or ""}
    loaded["ssl_keyfile"] = options.get("ssl_keyfile")
    for name, text in {
        "ssl_cafile": "holds no certificate in PEM format",
        "ssl_certfile": "should be in PEM format, with its key in it or in ssl_keyfile, and that key's ssl_password",
        "ssl_crlfile": "kafka-python cannot load it; `client: confluent` has ssl.crl.location",
    }.items():
        if options.get(name):
            loaded[name] = options[name]
            try:
                KafkaSSLTransport._build_ssl_context(loaded)
            except (OSError, TypeError, ValueError):
                yield (name,), text
                return


def _oidc_problems(options: Options, mechanism_name: str) -> Iterator[Problem]:
    """Check the options with which librdkafka gets tokens by itself. A trial would ask the identity provider."""
    if str(options.get("enable.sasl.oauthbearer.unsecure.jwt")).lower() in ("true", "t", "1"):
        return
    if str(options.get(f"{_OIDC}method")).lower() != "oidc":
        yield (mechanism_name,), _NO_TOKEN
    elif not any(name.startswith((f"{_OIDC}metadata.", f"{_OIDC}assertion.")) for name in options):
        aliases = {name.replace("client.credentials.", "") for name, value in options.items() if value}
        needed = (_OIDC + name for name in ("token.endpoint.url", "client.id", "client.secret"))
        yield from (((name,), "required with the method oidc") for name in needed if name not in aliases)


def _trial_refusal(options: Options, uses_tls: bool) -> str | None:
    """Return why librdkafka makes no consumer of the options. It loads the TLS files, and compares the timeouts.

    The trial has no brokers to connect to. It has no SASL options either, with which it would fetch a token or ticket.
    """
    from confluent_kafka import Consumer, KafkaException

    silent = logging.Logger("librdkafka")
    silent.addHandler(logging.NullHandler())
    kept = {name: value for name, value in options.items() if "sasl." not in name}
    own = {"group.id": "any", "security.protocol": "SSL" if uses_tls else "PLAINTEXT", "logger": silent}
    try:
        Consumer(CONFLUENT_DEFAULTS | kept | own).close()
    except KafkaException as error:
        return str(error.args[0].str()).removeprefix("Failed to create consumer: ")
    return None
