"""The client that a serving process logs to."""

import atexit
import json
import os
import time
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from typing import Any, Self
from uuid import UUID
from weakref import WeakSet

from monitor.client.sender import Sender
from monitor.client.transports import Http, Kafka

CLOSE_SECONDS = 5.0


class Client:
    """Sends events in the background, to a daemon's `url` or else to the Kafka brokers in `kafka`.

    Logging never waits for the network and never raises. What cannot be queued within `max_bytes` is dropped, and
    counted in `counts`. `model` and `version` go with each event that names none.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        kafka: str | None = None,
        model: str | None = None,
        version: str | None = None,
        token: str | None = None,
        predictions_topic: str = "predictions",
        outcomes_topic: str = "outcomes",
        kafka_options: Mapping[str, Any] | None = None,
        max_bytes: int = 32 << 20,
        send_every: float = 1.0,
    ) -> None:
        if (url is None) == (kafka is None):
            raise ValueError("give either the daemon's url or the brokers as kafka")
        if not send_every > 0:
            raise ValueError(f"send_every is {send_every}, and should be above 0")
        self._model, self._version = model, version
        topics = {"predictions": predictions_topic, "outcomes": outcomes_topic}

        def new_sender() -> Sender:
            transport = Http(url, token) if url else Kafka(kafka or "", topics, kafka_options or {})
            return Sender(transport, max_bytes, send_every)

        self._new_sender, self._sender = new_sender, new_sender()
        _clients.add(self)
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def log_prediction(self, id: Any = None, **fields: Any) -> None:
        """Takes an event's fields, such as `score`, `prediction` and `features`. `ts` is now, unless it is given."""
        self._log("predictions", {"id": id, "version": self._version}, fields)

    def log_outcome(self, id: Any = None, label: Any = None, **fields: Any) -> None:
        """Takes an event's fields, such as `relevance` and `values`. `ts` is now, unless it is given."""
        self._log("outcomes", {"id": id, "label": label}, fields)

    @property
    def counts(self) -> dict[str, int]:
        """How many of this process's events are `queued`, `sent`, `rejected` by their receiver, and `dropped`."""
        return self._sender.counts

    def flush(self, timeout: float = CLOSE_SECONDS) -> bool:
        """Waits until nothing is queued, and says whether that came about."""
        return self._sender.flush(timeout)

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        """Flushes, and drops what is left. It is called at exit."""
        atexit.unregister(self.close)
        self._sender.close(timeout)

    def _log(self, kind: str, own: dict[str, Any], fields: dict[str, Any]) -> None:
        # Encoded at once, since the caller may go on to change its arrays.
        try:
            known = {"model": self._model, "ts": time.time_ns() // 1000, **own}
            event = {name: value for name, value in known.items() if value is not None} | fields
            self._sender.put(kind, _encode(event))
        except Exception as error:
            self._sender.note("dropped", 1, f"one cannot be written as JSON ({error!r})")


def _encode(event: dict[str, Any]) -> bytes:
    try:
        return json.dumps(event, default=_plain, separators=(",", ":")).encode()
    except TypeError:
        # Such as dict(zip(model.classes_, probabilities)), whose keys are numpy's.
        return json.dumps(_with_plain_keys(event), default=_plain).encode()


def _with_plain_keys(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key.item() if hasattr(key, "item") else str(key): _with_plain_keys(each) for key, each in value.items()}


def _plain(value: Any) -> Any:
    """By what a value can do, so that neither numpy nor pandas is imported."""
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, UUID | Decimal):
        return str(value)
    if isinstance(value, set | frozenset):
        return list(value)
    if type(value).__name__ == "NAType":
        return None
    if getattr(getattr(value, "dtype", None), "kind", None) == "M":
        return str(value)
    for method in ("to_dict", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"{type(value).__name__} is not a JSON value")


_clients: WeakSet[Client] = WeakSet()


def _start_afresh() -> None:
    """A child has none of its parent's threads, and must not send its parent's queue."""
    for client in _clients:
        client._sender = client._new_sender()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
