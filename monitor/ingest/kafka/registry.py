"""Decodes Kafka messages whose schemas are in a Confluent Schema Registry, before they reach the decoder.

Such a message is a zero byte, a schema id in four bytes, and then Avro or JSON.

While the whole registry is down, reading waits, and no message is lost. When the registry works but cannot give one
schema, only the messages of that schema are rejected. To distinguish the two, a failed request is followed by a
*control request*, which asks for a schema that was fetched before.
"""

import io
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any
from urllib.parse import quote

import requests
from urllib3.exceptions import HTTPError

from monitor.config.kafka import SchemaRegistry
from monitor.core.errors import UserError
from monitor.core.times import MIN_TIME, MINUTE, monotonic_us
from monitor.ingest.batch import Unreadable
from monitor.ingest.json import excerpt, read_json
from monitor.ingest.kafka.avro import NamedTypes, TooLarge, avro_reader

TIMEOUT_SECONDS = 10
MAX_REPLY_BYTES = 4 << 20
MAX_REFERENCES = 100
MAX_ATTEMPTS = 5
"""A schema is given up after this many retryable failures, if the control request succeeded each time."""
RETRY_UNAVAILABLE_AFTER = MINUTE
"""A schema that was given up is requested again after this long, since a replica may be behind or being restored."""
_MAX_UNAVAILABLE_SCHEMAS = 10_000
_HEADER_BYTES = 5
_UNUSED_ID = 2**31 - 1
"""The control request asks for this id until a real schema has been fetched. A working registry answers "not found"."""
_NOT_FOUND_CODES = (40401, 40402, 40403)
"""The registry's own error codes for a subject, a version and a schema that it does not have."""
_NON_RETRYABLE_STATUSES = (400, 404, 410, 422)

_Reader = Callable[[io.BytesIO], Any]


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

    def __init__(self, settings: SchemaRegistry) -> None:
        try:
            import fastavro
        except ImportError:
            raise UserError(
                "`kafka.schema_registry` needs the extra `avro`: pip install '.[avro]' in the project."
            ) from None
        self._avro = fastavro
        self._settings = settings
        self._readers: dict[int, _Reader] = {}
        self._unavailable: dict[int, tuple[int, str]] = {}  # by schema id: the monotonic time of giving up, and why
        self._failures_by_route: Counter[str] = Counter()
        self._control_route = f"/schemas/ids/{_UNUSED_ID}"

    def read(self, message: bytes | Unreadable | None) -> Any:
        """Return a message's decoded value, or an `Unreadable` if it cannot be decoded. Raises RegistryDown.

        A message that is not in the registry's format, such as plain JSON, is returned unchanged.
        """
        if not isinstance(message, bytes) or len(message) < _HEADER_BYTES or message[0] != 0:
            return message
        return self._decode(message, io.BytesIO(message[_HEADER_BYTES:]))

    def read_key(self, key: bytes | Unreadable | None) -> Any:
        """Decode a message's key. Raises RegistryDown.

        A key that fits no schema is returned unchanged, because a binary UUID or number may also start with a zero.
        """
        if not isinstance(key, bytes) or len(key) < _HEADER_BYTES or key[0] != 0:
            return key
        value = self._decode(key, body := io.BytesIO(key[_HEADER_BYTES:]))
        return key if isinstance(value, Unreadable) or body.read(1) else value

    def _decode(self, message: bytes, body: io.BytesIO) -> Any:
        schema_id = int.from_bytes(message[1:_HEADER_BYTES], signed=True)
        try:
            reader = self._readers.get(schema_id) or self._load_reader(schema_id)
        except _SchemaUnavailable as error:
            return Unreadable("unknown_schema", f"schema {schema_id}: {error}", excerpt(message))
        try:
            return reader(body)
        except TooLarge as error:
            return Unreadable("too_large", str(error), excerpt(message))
        except Exception as error:  # fastavro can raise any type of exception on bad bytes
            return Unreadable("invalid_avro", f"not Avro of the schema {schema_id}: {error!r}", excerpt(message))

    def _load_reader(self, schema_id: int) -> _Reader:
        """Fetch a schema and cache its reader. Raises _SchemaUnavailable, which is cached too, or RegistryDown."""
        if schema_id < 0:
            raise _SchemaUnavailable("no schema has a negative id")
        given_up_at, reason = self._unavailable.get(schema_id, (MIN_TIME, ""))
        if monotonic_us() < given_up_at + RETRY_UNAVAILABLE_AFTER:
            raise _SchemaUnavailable(reason)
        route = f"/schemas/ids/{schema_id}"
        try:
            self._readers[schema_id] = self._build_reader(self._fetch(route))
        except _SchemaUnavailable as error:
            if len(self._unavailable) >= _MAX_UNAVAILABLE_SCHEMAS:
                self._unavailable.clear()
            self._unavailable[schema_id] = monotonic_us(), str(error)
            raise
        self._control_route = route
        return self._readers[schema_id]

    def _build_reader(self, entry: dict[str, Any]) -> _Reader:
        schema_type = entry.get("schemaType", "AVRO")
        if schema_type == "JSON":
            return lambda body: read_json(body.read())
        if schema_type != "AVRO":
            raise _SchemaUnavailable(f"it is {schema_type}; only Avro and JSON are read")
        try:
            return avro_reader(*self._parse_avro(entry))
        except (RegistryDown, _SchemaUnavailable):
            raise
        except Exception as error:  # a reply may hold anything
            raise _SchemaUnavailable(f"it is not valid Avro: {error!r}") from None

    def _parse_avro(self, root: dict[str, Any]) -> tuple[Any, NamedTypes]:
        """Parse an entry's schema, after the schemas that it refers to. Return the schema and all the named types."""
        named_types: NamedTypes = {}
        fetched_routes = set[str]()

        def parse(entry: dict[str, Any]) -> Any:
            for reference in entry.get("references") or ():
                subject, version = quote(reference["subject"], safe=""), int(reference["version"])
                # A soft-deleted version still serves the schemas that refer to it.
                route = f"/subjects/{subject}/versions/{version}?deleted=true"
                if reference["name"] not in named_types and route not in fetched_routes:
                    fetched_routes.add(route)
                    if len(fetched_routes) > MAX_REFERENCES:
                        raise _SchemaUnavailable(f"it refers to over {MAX_REFERENCES} other schemas")
                    parse(self._fetch(route))
            # A registry accepts a default of the wrong type, and reading with the writer's schema uses no default.
            return self._avro.parse_schema(json.loads(entry["schema"]), named_types, _ignore_default_error=True)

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

    def _request(self, route: str) -> _Reply:
        """Send one GET, within limits on time and size. The URL may hold a password, so no summary quotes it."""
        url, ca_file = self._settings.url.get_secret_value().rstrip("/"), self._settings.ca_file
        verify, deadline, content = str(ca_file) if ca_file else True, monotonic() + TIMEOUT_SECONDS, bytearray()
        try:
            with requests.get(url + route, timeout=TIMEOUT_SECONDS, verify=verify, stream=True) as reply:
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
