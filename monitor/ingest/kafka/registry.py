"""Messages in Confluent's wire format: a zero byte, a schema's id in four bytes, and then Avro or JSON.

While the whole registry is down, reading waits. When the registry works but cannot give one schema, only the messages
of that schema are rejected. A request for another schema tells the two cases apart.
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

from monitor.config.settings import SchemaRegistry
from monitor.core.errors import UserError
from monitor.core.times import MINUTE, now
from monitor.ingest.batch import Unreadable
from monitor.ingest.json import excerpt, read_json
from monitor.ingest.kafka.avro import Named, TooLarge, avro_reader

TIMEOUT_SECONDS = 10
LARGEST_REPLY = 4 << 20
MAX_REFERENCES = 100
ATTEMPTS = 5
"""How often a request that may succeed later must fail, while others succeed, before its schema is given up."""
ASK_AGAIN_AFTER = MINUTE
"""For a schema that could not be had: a registry's replica may be behind, or being restored."""
_MAX_REMEMBERED = 10_000
_HEADER = 5
_UNUSED_ID = 2**31 - 1
_NOT_FOUND = (40401, 40402, 40403)
"""The registry's own codes for a subject, a version and a schema that it does not have."""
_FINAL_STATUSES = (400, 404, 410, 422)

_Reader = Callable[[io.BytesIO], Any]


class RegistryDown(Exception):
    """Nothing is known of the message, so it must be read again."""


class _NoSchema(Exception):
    """The registry works, but cannot give this schema. The text says why."""


@dataclass(frozen=True)
class _Reply:
    status: int | None
    body: dict[str, Any]
    summary: str  # completes "the schema registry ..."

    @property
    def has_schema(self) -> bool:
        return self.status == requests.codes.ok and "schema" in self.body

    @property
    def is_not_found(self) -> bool:
        return self.status == requests.codes.not_found and self.body.get("error_code") in _NOT_FOUND


class Registry:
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
        self._unavailable: dict[int, tuple[int, str]] = {}  # when it was asked for, and why there is no reader
        self._failures: Counter[str] = Counter()  # by route
        self._control = f"/schemas/ids/{_UNUSED_ID}"

    def read(self, message: bytes | Unreadable | None) -> Any:
        """Returns the value, or Unreadable. A message in no such format is handed back. Raises RegistryDown."""
        if not isinstance(message, bytes) or len(message) < _HEADER or message[0] != 0:
            return message
        return self._decode(message, io.BytesIO(message[_HEADER:]))

    def read_key(self, key: bytes | Unreadable | None) -> Any:
        """As `read`, but a key that fits no schema is handed back: a binary UUID or number may start with 0 too."""
        if not isinstance(key, bytes) or len(key) < _HEADER or key[0] != 0:
            return key
        value = self._decode(key, body := io.BytesIO(key[_HEADER:]))
        return key if isinstance(value, Unreadable) or body.read(1) else value

    def _decode(self, message: bytes, body: io.BytesIO) -> Any:
        schema = int.from_bytes(message[1:_HEADER], signed=True)
        reader = self._reader(schema)
        if isinstance(reader, str):
            return Unreadable("unknown_schema", f"schema {schema}: {reader}", excerpt(message))
        try:
            return reader(body)
        except TooLarge as error:
            return Unreadable("too_large", str(error), excerpt(message))
        except Exception as error:  # fastavro raises whatever the bytes lead it into
            return Unreadable("invalid_avro", f"not Avro of the schema {schema}: {error!r}", excerpt(message))

    def _reader(self, schema: int) -> _Reader | str:
        """Returns the schema's reader, or why there is none."""
        if schema in self._readers:
            return self._readers[schema]
        if schema < 0:
            return "no schema has a negative id"
        asked, why = self._unavailable.get(schema, (0, ""))
        if now() < asked + ASK_AGAIN_AFTER:
            return why
        try:
            self._readers[schema] = self._new_reader(self._get(route := f"/schemas/ids/{schema}"))
        except _NoSchema as error:
            if len(self._unavailable) >= _MAX_REMEMBERED:
                self._unavailable.clear()
            self._unavailable[schema] = now(), str(error)
            return str(error)
        self._control = route
        return self._readers[schema]

    def _new_reader(self, found: dict[str, Any]) -> _Reader:
        kind = found.get("schemaType", "AVRO")
        if kind == "JSON":
            return lambda body: read_json(body.read())
        if kind != "AVRO":
            raise _NoSchema(f"it is {kind}; only Avro and JSON are read")
        named: Named = {}
        try:
            return avro_reader(self._parse(found, named, set()), named)
        except (RegistryDown, _NoSchema):
            raise
        except Exception as error:  # a reply may hold anything
            raise _NoSchema(f"it is not valid Avro: {error!r}") from None

    def _parse(self, schema: dict[str, Any], named: Named, fetched: set[str]) -> Any:
        """`named` gains the types that the schema refers to, and `fetched` their routes."""
        for each in schema.get("references") or ():
            # A soft-deleted version still serves the schemas that refer to it.
            route = f"/subjects/{quote(each['subject'], safe='')}/versions/{int(each['version'])}?deleted=true"
            if each["name"] not in named and route not in fetched:
                fetched.add(route)
                if len(fetched) > MAX_REFERENCES:
                    raise _NoSchema(f"it refers to over {MAX_REFERENCES} other schemas")
                self._parse(self._get(route), named, fetched)
        # A registry takes a default of the wrong type, and reading with the writer's schema uses no default.
        return self._avro.parse_schema(json.loads(schema["schema"]), named, _ignore_default_error=True)

    def _get(self, route: str) -> dict[str, Any]:
        """Returns the registry's entry. Raises _NoSchema or RegistryDown."""
        reply = self._ask(route)
        if reply.has_schema:
            self._failures.pop(route, None)
            return reply.body
        if reply.is_not_found:
            raise _NoSchema(f"the registry has nothing at {route}")
        problem, control = f"the schema registry {reply.summary} to {route}", self._ask(self._control)
        if not (control.has_schema or control.is_not_found):
            self._failures.clear()
            raise RegistryDown(problem)
        if reply.status not in _FINAL_STATUSES:
            self._failures[route] += 1
            if self._failures[route] < ATTEMPTS:
                raise RegistryDown(problem)
        raise _NoSchema(problem)

    def _ask(self, route: str) -> _Reply:
        """The URL may hold a password, so no summary quotes it."""
        url, ca_file = self._settings.url.get_secret_value().rstrip("/"), self._settings.ca_file
        verify, deadline, text = str(ca_file) if ca_file else True, monotonic() + TIMEOUT_SECONDS, bytearray()
        try:
            with requests.get(url + route, timeout=TIMEOUT_SECONDS, verify=verify, stream=True) as reply:
                while block := reply.raw.read1(1 << 16, decode_content=True):
                    text += block
                    if len(text) > LARGEST_REPLY:
                        return _Reply(None, {}, f"answered over {LARGEST_REPLY >> 20} MiB")
                    if monotonic() > deadline:
                        raise TimeoutError
        except (OSError, ValueError, HTTPError) as error:
            return _Reply(None, {}, f"gave no answer ({type(error).__name__})")
        body = read_json(bytes(text))
        summary = f"answered {reply.status_code}{' with no schema' if reply.ok else ''}"
        return _Reply(reply.status_code, body if isinstance(body, dict) else {}, summary)
