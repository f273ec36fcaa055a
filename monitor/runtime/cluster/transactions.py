"""Kafka transactions that end. kafka-python's calls have no timeout, and after an outage one may never return."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Self

from kafka import KafkaProducer
from kafka.errors import KafkaError, KafkaTimeoutError

from monitor.runtime.cluster.config import ClusterConfig
from monitor.runtime.cluster.messages import MAX_MESSAGE_BYTES

LINGER_MS = 5
CLOSE_SECONDS = 1
EXPIRED_AFTER_SECONDS = 150


class Transactions:
    """After any error, make a new one with the same `identity`. That settles what this one left open."""

    def __init__(self, terms: ClusterConfig, identity: str) -> None:
        self._topic, self._patience = terms.topic, terms.timeout_ms / 1000
        own = {"transactional_id": identity, "transaction_timeout_ms": terms.timeout_ms, "linger_ms": LINGER_MS}
        own |= {"max_block_ms": terms.timeout_ms, "max_request_size": MAX_MESSAGE_BYTES}
        self._producer = KafkaProducer(**terms.options(KafkaProducer) | own)

    def __enter__(self) -> Self:
        try:
            _within(self._patience, self._producer.init_transactions)
        except KafkaError:
            self._close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # The shards can read nothing past an open transaction.
        with suppress(KafkaError):
            _within(CLOSE_SECONDS, self._producer.abort_transaction)
        self._close()

    def _close(self) -> None:
        """A producer closes only once its messages are sent or have expired, so that is left to go on behind."""
        with suppress(KafkaError):
            _within(CLOSE_SECONDS, partial(self._producer.close, EXPIRED_AFTER_SECONDS))

    def commit(self, messages: Sequence[tuple[int, bytes]], offsets: Mapping[Any, Any], generation: Any) -> None:
        """Each message with its partition. After a KafkaError it may or may not have been committed."""

        def transact() -> None:
            self._producer.begin_transaction()
            sent = [self._producer.send(self._topic, message, partition=at) for at, message in messages]
            if offsets:
                self._producer.send_offsets_to_transaction(offsets, generation)
            for each in sent:
                each.get(self._patience)
            self._producer.commit_transaction()

        _within(self._patience, transact)


def _within(seconds: float, call: Callable[[], None]) -> None:
    """On a thread that is left behind if the call hangs. An executor's would hold up the process's exit."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            call()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="transaction", daemon=True).start()
    try:
        done.result(seconds)
    except TimeoutError:
        raise KafkaTimeoutError(f"no answer to a transaction within {seconds:g} s") from None
