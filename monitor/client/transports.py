"""The two ways by which a client's events leave."""

import json
import re
import urllib.request
from collections.abc import Mapping, Sequence
from typing import Any, Protocol
from urllib.error import HTTPError

TIMEOUT_SECONDS = 30
_NEVER_TAKEN = (400, 413, 415)


class Refused(Exception):
    """Sending these events again would not help."""


class Transport(Protocol):
    def send(self, kind: str, lines: Sequence[bytes]) -> list[str]:
        """Returns the cause for each event that was rejected. After any error but Refused, they may be sent again."""

    def close(self) -> None: ...


class Http:
    def __init__(self, url: str, token: str | None) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._headers = {"Content-Type": "application/x-ndjson"}
        # urllib could send neither of these, and its errors, which are logged, would quote them.
        if "@" in self._url:
            raise ValueError("url should have no user or password; give the daemon's token as token")
        if token := (token or "").strip():
            if re.search(r"[\x00-\x1f\ud800-\udfff]", token):
                raise ValueError("token should be one line of text")
            # The daemon compares UTF-8, and urllib writes a header as Latin-1.
            self._headers["Authorization"] = f"Bearer {token}".encode().decode("latin-1")

    def send(self, kind: str, lines: Sequence[bytes]) -> list[str]:
        request = urllib.request.Request(f"{self._url}/v1/{kind}", b"\n".join(lines), self._headers)
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as reply:
                answer = json.load(reply)
        except HTTPError as error:
            error.close()
            if error.code in _NEVER_TAKEN:
                raise Refused(error) from None
            raise
        return [each["detail"] for each in answer["rejects"][:1]] * int(answer["rejected"])

    def close(self) -> None:
        """It holds no connection."""


class Kafka:
    """Connects when it first sends, so that a broker that is down holds up nobody."""

    def __init__(self, servers: str, topics: Mapping[str, str], options: Mapping[str, Any]) -> None:
        self._options = {"bootstrap_servers": servers.split(","), "acks": "all", "linger_ms": 20, **options}
        self._topics = topics
        self._producer: Any = None

    def send(self, kind: str, lines: Sequence[bytes]) -> list[str]:
        from kafka import KafkaProducer
        from kafka.errors import MessageSizeTooLargeError

        self._producer = self._producer or KafkaProducer(**self._options)
        sent, too_large = [], []
        for line in lines:
            try:
                sent.append(self._producer.send(self._topics[kind], line))
            except MessageSizeTooLargeError as error:
                too_large.append(str(error))
        self._producer.flush(TIMEOUT_SECONDS)
        for each in sent:
            try:
                each.get(TIMEOUT_SECONDS)
            except MessageSizeTooLargeError as error:
                too_large.append(str(error))
        return too_large

    def close(self) -> None:
        if self._producer:
            self._producer.close(timeout=0)
