"""Messages in Confluent's wire format: a zero byte, a schema's id in four bytes, and then Avro or JSON."""

import io
import json
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import requests

from monitor.config.settings import SchemaRegistry
from monitor.errors import UserError
from monitor.events.batch import Unreadable
from monitor.events.documents import excerpt, read_json
from monitor.times import MINUTE, now

TIMEOUT_SECONDS = 10
ASK_AGAIN_AFTER = MINUTE
"""For a schema that was absent: a registry's replica may be behind, or being restored."""
_HEADER = 5
_NO_SUCH_SCHEMA = 40403


class RegistryDown(Exception):
    """Nothing is known of the message, so it must be read again."""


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
        self._readers: dict[int, Callable[[bytes], Any] | str] = {}
        self._found_absent: dict[int, int] = {}

    def read(self, message: bytes | Unreadable | None) -> Any:
        """The value, or Unreadable. A message in no such format is handed back. Raises RegistryDown."""
        if not isinstance(message, bytes) or len(message) < _HEADER or message[0] != 0:
            return message
        schema = int.from_bytes(message[1:_HEADER])
        reader = self._reader(schema)
        if isinstance(reader, str):
            return Unreadable("unknown_schema", reader, excerpt(message))
        try:
            return reader(message[_HEADER:])
        except Exception as error:  # fastavro raises whatever the bytes lead it into
            return Unreadable("invalid_avro", f"not Avro of the schema {schema}: {error!r}", excerpt(message))

    def _reader(self, schema: int) -> Callable[[bytes], Any] | str:
        """Or why there is none."""
        if schema not in self._readers and now() >= self._found_absent.get(schema, 0) + ASK_AGAIN_AFTER:
            if found := self._get(f"/schemas/ids/{schema}"):
                self._readers[schema] = self._new_reader(schema, found)
            else:
                self._found_absent[schema] = now()
        return self._readers.get(schema) or f"the registry has no schema {schema}"

    def _new_reader(self, schema: int, found: dict[str, Any]) -> Callable[[bytes], Any] | str:
        kind = found.get("schemaType", "AVRO")
        if kind != "AVRO":
            return read_json if kind == "JSON" else f"the schema {schema} is {kind}; only Avro and JSON are read"
        try:
            parsed = self._parse(found, {})
        except (ValueError, self._avro.schema.SchemaParseException) as error:
            return f"the schema {schema} is not valid Avro: {error}"
        return lambda body: self._avro.schemaless_reader(io.BytesIO(body), parsed, None)

    def _parse(self, schema: dict[str, Any], named: dict[str, Any]) -> Any:
        """`named` gains the types that the schema refers to."""
        for each in schema.get("references") or ():
            if each["name"] not in named:
                found = self._get(f"/subjects/{quote(each['subject'], safe='')}/versions/{each['version']}")
                assert found is not None
                self._parse(found, named)
        # A registry takes a default of the wrong type, and reading with the writer's schema uses no default.
        return self._avro.parse_schema(json.loads(schema["schema"]), named, _ignore_default_error=True)

    def _get(self, route: str) -> dict[str, Any] | None:
        """The URL may hold a password, so no message quotes it."""
        url, ca_file = self._settings.url.get_secret_value().rstrip("/"), self._settings.ca_file
        try:
            reply = requests.get(url + route, timeout=TIMEOUT_SECONDS, verify=str(ca_file) if ca_file else True)
            answer = reply.json() if reply.status_code in (200, 404) else None
        except (OSError, ValueError) as error:
            raise RegistryDown(f"the schema registry does not answer as one ({type(error).__name__})") from None
        if isinstance(answer, dict) and "schema" in answer:
            return answer
        if isinstance(answer, dict) and answer.get("error_code") == _NO_SUCH_SCHEMA:
            return None
        raise RegistryDown(f"the schema registry answered {reply.status_code} to {route}")
