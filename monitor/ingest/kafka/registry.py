"""Decodes Kafka messages whose schemas are in a Confluent Schema Registry, before they reach the decoder.

Such a message is a prefix and then Avro, Protobuf or JSON. The prefix is the byte 0 and a schema's id in four bytes, or
the byte 1 and its GUID in sixteen. For Protobuf it goes on with the message indexes. The prefix may be in a Kafka
header instead.

While the whole registry is down, reading waits, and no message is lost. When the registry works but cannot give one
schema, only the messages of that schema are rejected. To distinguish the two, a failed request is followed by a
*control request*, which asks for a schema that was fetched before.
"""

import base64
import io
import json
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import quote
from uuid import UUID

import requests
from urllib3.exceptions import HTTPError

from monitor.config.kafka import KafkaSettings, SchemaRegistry
from monitor.core.errors import UserError
from monitor.core.times import MIN_TIME, MINUTE, monotonic_us
from monitor.ingest.batch import Unreadable
from monitor.ingest.json import excerpt, read_json
from monitor.ingest.kafka.avro import NamedTypes, TooLarge, avro_reader
from monitor.ingest.kafka.login import Login, login_for
from monitor.ingest.kafka.tokens import LoginError

TIMEOUT_SECONDS = 10
MAX_REPLY_BYTES = 4 << 20
MAX_REFERENCES = 100
MAX_ATTEMPTS = 5
"""A schema is given up after this many retryable failures, if the control request succeeded each time."""
RETRY_UNAVAILABLE_AFTER = MINUTE
"""A schema that was given up is requested again after this long, since a replica may be behind or being restored."""
_MAX_UNAVAILABLE_SCHEMAS = 10_000
_PREFIX_BYTES = {b"\0": 5, b"\1": 17}
"""The length of a prefix without its message indexes, by its first byte."""
_UNUSED_ID = 2**31 - 1
"""The control request asks for this id until a real schema has been fetched. A working registry answers "not found"."""
_NOT_FOUND_CODES = (40401, 40402, 40403)
"""The registry's own error codes for a subject, a version and a schema that it does not have."""
_NON_RETRYABLE_STATUSES = (400, 404, 410, 422)
_TYPE_NAMES = {"AVRO": "Avro", "PROTOBUF": "Protobuf", "JSON": "JSON"}


class _Reader(NamedTuple):
    type_name: str
    read: Callable[[io.BytesIO], Any]


class RegistryDown(Exception):
    """The registry gave no usable answer. The message may be valid, so it must be read again later."""


class _SchemaUnavailable(Exception):
    """The registry works, but cannot give this schema. The exception's text says why."""


@dataclass(frozen=True)
class _Reply:
    status: int | None
    body: dict[str, Any]
    summary: str
    """Completes the sentence "the schema registry ..."."""

    @property
    def has_schema(self) -> bool:
        return self.status == requests.codes.ok and "schema" in self.body

    @property
    def is_not_found(self) -> bool:
        return self.status == requests.codes.not_found and self.body.get("error_code") in _NOT_FOUND_CODES


class Registry:
    """Decodes messages, fetching each schema from the registry once."""

    def __init__(self, settings: SchemaRegistry, login: Login | None = None) -> None:
        if not (find_spec("fastavro") or all(map(find_spec, ("google", "google.protobuf", "google.type")))):
            raise UserError(
                "`kafka.schema_registry` needs the extra `avro` or `protobuf`: "
                "pip install '.[avro,protobuf]' in the project."
            )
        self._settings = settings
        self._login = login
        self._readers: dict[bytes, _Reader] = {}  # by prefix
        self._unavailable: dict[bytes, tuple[int, str]] = {}  # by prefix: the monotonic time of giving up, and why
        self._failures_by_route: Counter[str] = Counter()
        self._control_route = f"/schemas/ids/{_UNUSED_ID}"

    def read(self, message: bytes | Unreadable | None, header: bytes | None = None) -> Any:
        """Return a message's decoded value, or an `Unreadable` if it cannot be decoded. Raises RegistryDown.

        `header` is the Kafka header that holds the prefix, if there is one. Without it, a message that is not in the
        registry's format, such as plain JSON, is returned unchanged.
        """
        if not isinstance(message, bytes):
            return message
        if header is None:
            return self._decode(message, must_end=False) if _has_prefix(message) else message
        if not _has_prefix(header):
            return Unreadable("unknown_schema", "the Kafka header for its schema holds no id or GUID", excerpt(message))
        # A program that rewrites a message may pass on its old header. Bytes that are left over are the sign of that.
        return self._decode(header + message, must_end=True)

    def read_key(self, key: bytes | Unreadable | None) -> Any:
        """Decode a message's key that has no header for its schema. Raises RegistryDown.

        A key that fits no schema is returned unchanged, because a binary UUID or number may also start with 0 or 1.
        """
        if not isinstance(key, bytes) or not _has_prefix(key):
            return key
        return key if isinstance(value := self._decode(key, must_end=True), Unreadable) else value

    def _decode(self, message: bytes, must_end: bool) -> Any:
        """Decode a message that has a prefix. If `must_end`, no bytes may follow the value."""
        prefix = message[: _PREFIX_BYTES[message[:1]]]
        try:
            reader = self._readers.get(prefix) or self._load_reader(prefix)
        except _SchemaUnavailable as error:
            return Unreadable("unknown_schema", f"schema {_schema_id(prefix)}: {error}", excerpt(message))
        try:
            value = reader.read(body := io.BytesIO(message[len(prefix) :]))
            if must_end and body.read(1):
                raise ValueError("bytes are left over")
        except TooLarge as error:
            return Unreadable("too_large", str(error), excerpt(message))
        except Exception as error:  # the libraries can raise any type of exception on bad bytes
            detail = f"not {reader.type_name} of the schema {_schema_id(prefix)}: {error!r}"
            return Unreadable(f"invalid_{reader.type_name.lower()}", detail, excerpt(message))
        return value

    def _load_reader(self, prefix: bytes) -> _Reader:
        """Fetch a schema and cache its reader. Raises _SchemaUnavailable, which is cached too, or RegistryDown."""
        schema_id = _schema_id(prefix)
        if isinstance(schema_id, int) and schema_id < 0:
            raise _SchemaUnavailable("no schema has a negative id")
        given_up_at, reason = self._unavailable.get(prefix, (MIN_TIME, ""))
        if monotonic_us() < given_up_at + RETRY_UNAVAILABLE_AFTER:
            raise _SchemaUnavailable(reason)
        route = f"/schemas/{'guids' if isinstance(schema_id, UUID) else 'ids'}/{schema_id}"
        try:
            self._readers[prefix] = self._build_reader(route, schema_id)
        except _SchemaUnavailable as error:
            if len(self._unavailable) >= _MAX_UNAVAILABLE_SCHEMAS:
                self._unavailable.clear()
            self._unavailable[prefix] = monotonic_us(), str(error)
            raise
        self._control_route = route
        return self._readers[prefix]

    def _build_reader(self, route: str, schema_id: int | UUID) -> _Reader:
        entry = self._fetch(route)
        schema_type = str(entry.get("schemaType", "AVRO"))
        if not (name := _TYPE_NAMES.get(schema_type)):
            raise _SchemaUnavailable(f"it is {schema_type}; only Avro, Protobuf and JSON are read")
        if name == "JSON":
            return _Reader(name, lambda body: read_json(body.read()))
        try:
            return _Reader(name, avro_reader(*self._parse_avro(entry)) if name == "Avro" else self._protobuf(route))
        except (RegistryDown, _SchemaUnavailable):
            raise
        except ImportError:
            # Waiting for the extra would let one stray message on a shared topic stop every model.
            extra = name.lower()
            raise _SchemaUnavailable(
                f"it is {name}, which needs the extra `{extra}`: pip install '.[{extra}]' in the project, and restart"
            ) from None
        except Exception as error:  # a reply may hold anything
            raise _SchemaUnavailable(f"it is not valid {name}: {error!r}") from None

    def _protobuf(self, route: str) -> Callable[[io.BytesIO], Any]:
        """Return the reader of a Protobuf schema. If two references have one name, the nearer one is used."""
        from monitor.ingest.kafka.protobuf import protobuf_reader

        root = self._fetch(f"{route}?format=serialized")
        schema, files, waiting = _descriptor(root), dict[str, bytes](), deque(root.get("references") or ())
        while waiting:
            if (reference := waiting.popleft())["name"] not in files:
                if len(files) >= MAX_REFERENCES:
                    raise _SchemaUnavailable(f"it refers to over {MAX_REFERENCES} other schemas")
                entry = self._fetch(f"{_reference_route(reference)}&format=serialized")
                files[reference["name"]] = _descriptor(entry)
                waiting += entry.get("references") or ()
        return protobuf_reader(schema, files)

    def _parse_avro(self, root: dict[str, Any]) -> tuple[Any, NamedTypes]:
        """Parse an entry's schema, after the schemas that it refers to. Return the schema and all the named types."""
        from fastavro import parse_schema

        named_types: NamedTypes = {}
        fetched_routes = set[str]()

        def parse(entry: dict[str, Any]) -> Any:
            for reference in entry.get("references") or ():
                route = _reference_route(reference)
                if reference["name"] not in named_types and route not in fetched_routes:
                    fetched_routes.add(route)
                    if len(fetched_routes) > MAX_REFERENCES:
                        raise _SchemaUnavailable(f"it refers to over {MAX_REFERENCES} other schemas")
                    parse(self._fetch(route))
            # A registry accepts a default of the wrong type, and reading with the writer's schema uses no default.
            return parse_schema(json.loads(entry["schema"]), named_types, _ignore_default_error=True)

        return parse(root), named_types

    def _fetch(self, route: str) -> dict[str, Any]:
        """Return the registry's entry at a route. Raises _SchemaUnavailable or RegistryDown."""
        reply = self._request(route)
        if reply.has_schema:
            self._failures_by_route.pop(route, None)
            return reply.body
        if reply.is_not_found:
            raise _SchemaUnavailable(f"the registry has nothing at {route}")
        problem, control = f"the schema registry {reply.summary} to {route}", self._request(self._control_route)
        if not (control.has_schema or control.is_not_found):
            self._failures_by_route.clear()
            raise RegistryDown(problem)
        if reply.status not in _NON_RETRYABLE_STATUSES:
            self._failures_by_route[route] += 1
            if self._failures_by_route[route] < MAX_ATTEMPTS:
                raise RegistryDown(problem)
        raise _SchemaUnavailable(problem)

    def _bearer(self, login: Login) -> Callable[[requests.PreparedRequest], requests.PreparedRequest]:
        """Return what adds the token to a request, with the ids that Confluent Cloud needs. Raises RegistryDown."""
        try:
            headers = {"Authorization": f"Bearer {login.token().text}"}
        except LoginError as error:
            raise RegistryDown(f"there is no token for the schema registry: {error}") from None
        if self._settings.logical_cluster:
            headers["target-sr-cluster"] = self._settings.logical_cluster
        if pool := login.extensions.get("identityPoolId"):
            headers["Confluent-Identity-Pool-Id"] = pool

        def add_headers(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers.update(headers)
            return request

        return add_headers

    def _session(self) -> requests.Session:
        """A proxy from the environment would carry a token for loopback over the network, in the clear."""
        session = requests.Session()
        session.trust_env = not self._login or self._settings.url.get_secret_value().lower().startswith("https:")
        return session

    def _request(self, route: str) -> _Reply:
        """Send one GET, within limits on time and size. The URL may hold a password, so no summary quotes it."""
        url, ca_file = self._settings.url.get_secret_value().rstrip("/"), self._settings.ca_file
        auth = self._bearer(self._login) if self._login else None
        verify, deadline, content = str(ca_file) if ca_file else True, monotonic() + TIMEOUT_SECONDS, bytearray()
        try:
            with (
                self._session() as session,
                session.get(url + route, auth=auth, timeout=TIMEOUT_SECONDS, verify=verify, stream=True) as reply,
            ):
                while block := reply.raw.read1(1 << 16, decode_content=True):
                    content += block
                    if len(content) > MAX_REPLY_BYTES:
                        return _Reply(None, {}, f"answered over {MAX_REPLY_BYTES >> 20} MiB")
                    if monotonic() > deadline:
                        raise TimeoutError
        except (OSError, ValueError, HTTPError) as error:
            return _Reply(None, {}, f"gave no answer ({type(error).__name__})")
        body = read_json(bytes(content))
        summary = f"answered {reply.status_code}{' with no schema' if reply.ok else ''}"
        return _Reply(reply.status_code, body if isinstance(body, dict) else {}, summary)


def _has_prefix(message: bytes) -> bool:
    return message[:1] in _PREFIX_BYTES and len(message) >= _PREFIX_BYTES[message[:1]]


def _schema_id(prefix: bytes) -> int | UUID:
    return UUID(bytes=prefix[1:]) if prefix[0] else int.from_bytes(prefix[1:], signed=True)


def _reference_route(reference: dict[str, Any]) -> str:
    # A soft-deleted version still serves the schemas that refer to it.
    return f"/subjects/{quote(reference['subject'], safe='')}/versions/{int(reference['version'])}?deleted=true"


def _descriptor(entry: dict[str, Any]) -> bytes:
    """Return the file descriptor in an entry that was requested with `format=serialized`."""
    try:
        return base64.b64decode(entry["schema"], validate=True)
    except ValueError:
        raise _SchemaUnavailable(
            "the registry gave .proto text, and Protobuf needs a registry that supports `format=serialized`"
        ) from None


def registry_for(kafka: KafkaSettings) -> Registry | None:
    """Return the registry that the settings name, if any, with Kafka's login if it asks for that."""
    if not (settings := kafka.schema_registry):
        return None
    return Registry(settings, login_for(kafka) if settings.oauth else None)
