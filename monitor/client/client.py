"""Defines `monitor.Client`, which encodes a serving process's events as JSON and queues them for a `Sender`."""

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

from monitor.client.sender import HttpTransport, KafkaTransport, Sender

CLOSE_SECONDS = 5.0


class Client:
    """Sends events in the background, either to a daemon's `url` or to the Kafka brokers in `kafka`.

    `log_prediction` and `log_outcome` never wait for the network and never raise. The queue is sent every `send_every`
    seconds. An event that does not fit into the queue of `max_bytes` is dropped, and counted in `counts`.

    `model` is added to all events, and `version` to predictions, unless an event names its own. `token` is the daemon's
    bearer token. An event that lacks its id, or the `unit` that it is joined by, is sent, and the daemon rejects it.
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
            transport = HttpTransport(url, token) if url else KafkaTransport(kafka or "", topics, kafka_options or {})
            return Sender(transport, max_bytes, send_every)

        self._new_sender, self._sender = new_sender, new_sender()
        _clients.add(self)
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def log_prediction(self, id: Any = None, **fields: Any) -> None:
        """Queues a prediction with fields such as `score`, `prediction` and `features`. `ts` defaults to now."""
        self._log("predictions", {"id": id, "version": self._version}, fields)

    def log_outcome(self, id: Any = None, label: Any = None, **fields: Any) -> None:
        """Queues an outcome with fields such as `relevance`, `values` and `unit`. `ts` defaults to now."""
        self._log("outcomes", {"id": id, "label": label}, fields)

    @property
    def counts(self) -> dict[str, int]:
        """How many of this process's events are `queued`, `sent`, `rejected` by the daemon or Kafka, and `dropped`."""
        return self._sender.counts

    def flush(self, timeout: float = CLOSE_SECONDS) -> bool:
        """Waits up to `timeout` seconds for the queue to empty, and returns whether it did."""
        return self._sender.flush(timeout)

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        """Flushes for up to `timeout` seconds, and drops what is left. It also runs when the process exits."""
        atexit.unregister(self.close)
        self._sender.close(timeout)

    def _log(self, kind: str, arguments: dict[str, Any], fields: dict[str, Any]) -> None:
        # The event is encoded at once, since the caller may change its arrays afterwards.
        try:
            defaults = {"model": self._model, "ts": time.time_ns() // 1000, **arguments}  # `ts` in microseconds
            event = {name: value for name, value in defaults.items() if value is not None} | fields
            self._sender.put(kind, _encode(event))
        except Exception as error:
            self._sender.count_lost("dropped", 1, f"an event cannot be written as JSON ({error!r})")


def _encode(event: dict[str, Any]) -> bytes:
    try:
        return json.dumps(event, default=_to_json_value, separators=(",", ":")).encode()
    except TypeError:
        # `default` does not apply to keys, and those of dict(zip(model.classes_, probabilities)) are numpy values.
        return json.dumps(_with_json_keys(event), default=_to_json_value).encode()


def _with_json_keys(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key.item() if hasattr(key, "item") else str(key): _with_json_keys(item) for key, item in value.items()}


def _to_json_value(value: Any) -> Any:
    """Converts a value that `json` does not know. Duck typing avoids importing numpy or pandas."""
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, UUID | Decimal):
        return str(value)
    if isinstance(value, set | frozenset):
        return list(value)
    if type(value).__name__ == "NAType":
        return None
    if getattr(getattr(value, "dtype", None), "kind", None) == "M":  # numpy's datetime64
        return str(value)
    for method in ("to_dict", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"{type(value).__name__} is not a JSON value")


_clients: WeakSet[Client] = WeakSet()


def _reset_after_fork() -> None:
    """Gives each client a new sender. A forked child has no sending thread, and must not send its parent's queue."""
    for client in _clients:
        client._sender = client._new_sender()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
