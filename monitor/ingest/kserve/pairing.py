"""Pairs KServe's requests and responses into whole calls, before the decoder reads them.

    Records -> split -> halves -> pair -> calls -> Pieces, each with its decoder

A call's events are its response's rows. They get their statuses when the call is decoded, so a response that waits has
none yet. A request is no event of its own, and is `skipped` at once. A repeated request is one `duplicate`, and a
repeated response is one for each row. A request is `late` if its response has already been counted without it.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np

from monitor.config.model import ModelSettings
from monitor.config.source import is_in_request
from monitor.core.times import MAX_TIME
from monitor.ingest.adapters import unpack
from monitor.ingest.batch import NO_TIME, WHOLE, Batch, Document, Kind, Records, Share, Unreadable, text_hash
from monitor.ingest.decoder import Decoder
from monitor.ingest.envelopes import ENVELOPE, HEADERS, KEY
from monitor.ingest.json import read_json
from monitor.ingest.kserve.adapter import REQUEST, Half, half_of, without_values
from monitor.ingest.kserve.events import RESPONSE_TYPE, as_message, is_logged, read_event
from monitor.ingest.kserve.halves import Call, HalfMessage, Halves, response_wait

_SENDER = ("namespace", "inferenceservicename", "component", "endpoint")
"""The attributes that say who logged a call. Both halves have them, so they decide which models a half waits for."""
_SENDER_PATHS = {path for name in _SENDER for path in (f"{ENVELOPE}.{name}", f"{HEADERS}.ce_{name}")}
_CACHED_SENDERS = 4096


class Piece(NamedTuple):
    """Some records that are ready to be decoded."""

    records: Records
    share: Share
    decoder: Decoder

    def decode(self, latest: int = MAX_TIME) -> Batch:
        return self.decoder.decode(self.records, latest, self.share)


def decode_pieces(pieces: Iterable[Piece]) -> Batch:
    batch = Batch()
    for piece in pieces:
        batch.extend(piece.decode())
    return batch


@dataclass
class Paired:
    """What has become of some halves."""

    calls: dict[str, list[Call]] = field(default_factory=lambda: defaultdict(list))
    """The calls that are complete, by model."""
    batch: Batch = field(default_factory=Batch)
    """The statuses of the requests and of the repeats. It has no events."""


class Pairing:
    """Pairs the halves of the models that have `format: kserve`. `decoder` is that of all the `models`.

    `halves` has what already waits, by model. Without `is_live`, the calls arrive at their own timestamps, as in files.
    `EventRouter` explains `removed`.
    """

    def __init__(
        self,
        models: Mapping[str, ModelSettings],
        decoder: Decoder,
        halves: Mapping[str, Halves] | None = None,
        removed: Mapping[str, Set[str]] | None = None,
        is_live: bool = False,
    ) -> None:
        self._models = {name: model for name, model in models.items() if model.predictions.has_halves}
        self.halves = {name: (halves or {}).get(name) or Halves() for name in self._models}
        for name, model in self._models.items():
            self.halves[name].response_wait = response_wait(model)
        self._decoder, self._is_live = decoder, is_live
        routes = {name: decoder.router.mappings[name, "prediction"].routes() for name in self._models}
        self._reading_requests = {name for name, own in routes.items() if any(map(is_in_request, own))}
        # The other models' names must stay known, or these models would take the events that give such a name.
        self._others = {name: self._models.keys() for name in models} | dict(removed or {})
        self._by_sender = Decoder({name: _by_sender(model) for name, model in self._models.items()}, self._others)
        self._owners = lru_cache(_CACHED_SENDERS)(self._find_owners)
        self._call_decoder = lru_cache(_CACHED_SENDERS)(self._new_call_decoder)

    def split(self, records: Records, share: Share = WHOLE) -> tuple[list[Piece], list[HalfMessage]]:
        """Take the halves that are meant for some model out of the records. This changes no state."""
        selecting = self._decoder.router.readers_of(records).selecting if self._models else []
        if not any(mapping.source.has_halves for _, mapping in selecting):
            return [Piece(records, share, self._decoder)], []
        payloads, halves = list(records.payloads), dict[int, HalfMessage]()
        for index in range(len(payloads)):
            found = self._read_half(records, index, share)
            if isinstance(found, Unreadable):
                payloads[index] = found
            elif found:
                halves[index] = found
        taken = np.array([*halves], np.int64)
        rest = replace(records, payloads=payloads).take(np.setdiff1d(np.arange(len(payloads)), taken))
        pieces = [Piece(rest, share, self._decoder)]
        # A model of another format may select the same messages.
        others = {name for name, _ in selecting} - self._models.keys()
        if halves and others:
            wanted = others if share.models is None else others.intersection(share.models)
            pieces.append(Piece(records.take(taken), Share(wanted, is_reread=True), self._decoder))
        return pieces, [*halves.values()]

    def pair(self, halves: Iterable[HalfMessage], share: Share = WHOLE, moves_clock: bool = False) -> Paired:
        """Add halves to those that wait. With `moves_clock`, the halves' arrivals are the clock, and end the waits."""
        paired, responses = Paired(), []
        batch = paired.batch
        for half in halves:
            fates = []
            for name in half.models:
                if share.models is not None and name not in share.models:
                    continue
                if moves_clock:
                    paired.calls[name] += self.halves[name].release(half.arrival)
                fates.append(fate := self.halves[name].add(half))
                if isinstance(fate, Call):
                    paired.calls[name].append(fate)
                if half.is_request:
                    continue
                if fate == "duplicate":
                    batch.half_statuses[fate] += self._count_rows(half, name)
                elif fate == "waiting":
                    responses.append((name, half.identity))
                if share.is_reread and fate != "duplicate":
                    batch.claimed.append((name, np.full(self._count_rows(half, name), half.position)))
            if half.is_request and not share.is_reread:
                batch.half_statuses[fates[0] if fates and fates[0] in ("duplicate", "late") else "skipped"] += 1
        batch.waiting = len({identity for name, identity in responses if identity in self.halves[name].waiting})
        return paired

    def pieces(self, calls: Mapping[str, list[Call]]) -> list[Piece]:
        """Return the calls of some models for the decoder. A call that several of them have is decoded once."""
        distinct: dict[tuple[int, bool], tuple[Call, set[str]]] = {}
        for name, own in calls.items():
            for call in own:
                distinct.setdefault((call.response.identity, call.request is None), (call, set()))[1].add(name)
        groups: dict[tuple[tuple[str, ...], Share, bool], list[Call]] = defaultdict(list)
        for call, names in distinct.values():
            response = call.response
            share = Share(frozenset(names), response.is_reread)
            groups[response.models, share, response.is_history].append(call)
        return [
            Piece(self._records(group, is_history), share, self._call_decoder(owners))
            for (owners, share, is_history), group in groups.items()
        ]

    def _read_half(self, records: Records, index: int, share: Share) -> HalfMessage | Unreadable | None:
        """Return the half that a record is, or None to leave the record to the decoder, which rejects a bad one."""
        try:
            message = _message_at(records, index)
            if message is None or not isinstance(half := half_of(message), Half):
                return None
            attributes = read_event(message).attributes
            sender = tuple(None if (value := attributes.get(name)) is None else str(value) for name in _SENDER)
            key = text_hash(half.key)
            if not (owners := self._owners(records.topic, records.kind, sender)):
                return None
            # A daemon stores what waits. `check` stores nothing, and shows the inputs that a model could read.
            if half.is_request and self._is_live and self._reading_requests.isdisjoint(owners):
                message = without_values(message)
        except MemoryError:
            raise
        except Exception:
            return None
        if (body := _pack(message)) is None:
            return _TOO_DEEP
        position, time = int(records.positions[index]), NO_TIME if half.time is None else half.time
        arrival = time if records.arrivals is None else int(records.arrivals[index])
        # If a model outside the share has had this call, the rows that no model takes have been counted.
        is_counted = share.is_reread and share.models is not None and not share.models >= {*owners}
        origin = records.origin(position)
        return HalfMessage(
            key, half.is_request, time, arrival, body, owners, position, origin, records.is_history, is_counted
        )

    def _find_owners(self, topic: str | None, kind: Kind | None, sender: tuple[str | None, ...]) -> tuple[str, ...]:
        """Return the models that may take a sender's calls, by routing a response that has nothing but its sender."""
        attributes = {"specversion": "1.0", "type": RESPONSE_TYPE, "id": "0", **dict(zip(_SENDER, sender, strict=True))}
        headers = {f"ce_{name}": text for name, text in attributes.items() if text is not None}
        response = {"predictions": [0], HEADERS: headers}
        routed, _ = self._by_sender.route(Records(kind, [response], np.zeros(1, np.int64), str, topic=topic))
        return tuple(name for name, its_kind, _ in routed.events if its_kind == "prediction")

    def _new_call_decoder(self, owners: tuple[str, ...]) -> Decoder:
        models = {name: self._models[name] for name in owners if name in self._models}
        return Decoder(models, self._others)

    def _count_rows(self, response: HalfMessage, model: str) -> int:
        message = read_message(response)
        rows = unpack(message, self._models[model].predictions, "prediction") if isinstance(message, dict) else ()
        return len(rows) or 1

    def _records(self, calls: list[Call], is_history: bool) -> Records:
        responses = [call.response for call in calls]
        # A replay finds a row's file by its position. Live calls come from many sources, whose positions may be equal.
        positions = [response.position for response in responses]
        if len(set(positions)) < len(positions):
            positions = [*range(len(calls))]
        origins = dict(zip(positions, (response.origin for response in responses), strict=True))
        # An event without a timestamp is dated by its arrival, which the wait must not move.
        arrivals = [call.response.arrival if call.response.time == NO_TIME else call.arrival for call in calls]
        return Records(
            "prediction",
            [*map(_joined, calls)],
            np.array(positions, np.int64),
            origins.__getitem__,
            np.array(arrivals, np.int64) if self._is_live else None,
            is_history=is_history,
        )


def _message_at(records: Records, index: int) -> Document | None:
    """Return a record as the adapter would get it, or None if it is no JSON object."""
    payload, envelope = records.payloads[index], records.envelope(index) if records.envelope else None
    if isinstance(payload, bytes):
        payload = as_message(payload) if envelope and is_logged(envelope[1]) else read_json(payload)
    if not isinstance(payload, dict):
        return None
    return payload | {KEY: envelope[0], HEADERS: envelope[1]} if envelope else payload


def _by_sender(model: ModelSettings) -> ModelSettings:
    """Return a model whose filter has only the conditions on the sender. The rest apply once a call is whole."""
    where = {path: allowed for path, allowed in model.predictions.where.items() if path in _SENDER_PATHS}
    return model.model_copy(update={"predictions": model.predictions.model_copy(update={"where": where})})


_TOO_DEEP = Unreadable("bad_envelope", "the message is nested too deeply to wait for its other half", "")


def _pack(message: Document) -> bytes | None:
    try:
        try:
            return msgspec.msgpack.encode(message)
        except (OverflowError, TypeError, ValueError):
            # MessagePack has neither huge integers nor broken Unicode. JSON has both, and is slower.
            return json.dumps(message, default=str, skipkeys=True).encode()
    except (RecursionError, ValueError):
        return None


def read_message(half: HalfMessage) -> Document | Unreadable:
    """Return a half's message as it came, with its reserved keys."""
    try:
        message: Document = json.loads(half.body) if half.body.startswith(b"{") else msgspec.msgpack.decode(half.body)
    except (RecursionError, ValueError, TypeError):
        return _TOO_DEEP
    return message


def _joined(call: Call) -> Document | Unreadable:
    response, request = read_message(call.response), call.request and read_message(call.request)
    if isinstance(response, Unreadable):
        return response
    response.pop(REQUEST, None)
    if isinstance(request, Unreadable):
        return request
    return response | {REQUEST: request} if request else response
