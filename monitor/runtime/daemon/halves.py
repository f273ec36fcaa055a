"""Makes a single daemon's waiting KServe halves durable, and updates them at a reload or a `forget`.

The halves, their traces and their counts go into the one commit. They belong to the source and not to a model's stages,
so a model that is lent or rests takes its calls as it takes any other events.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from monitor.config.model import ModelSettings
from monitor.config.source import Source
from monitor.core.times import MAX_TIME
from monitor.engine.forget.request import ForgetRequest
from monitor.ingest.batch import NO_TIME
from monitor.ingest.decoder import Decoder
from monitor.ingest.json import read_json
from monitor.ingest.kserve.events import read_event
from monitor.ingest.kserve.halves import Changes, HalfCounts, HalfMessage, Halves, Trace
from monitor.ingest.kserve.pairing import Pairing, Piece, read_message
from monitor.store.database import Database
from monitor.store.halves import HalfBlocks
from monitor.store.journal import Journal
from monitor.store.state import Documents, StateStore

_TRACE = np.dtype([("hash", "<u8"), ("time", "<i8"), ("expires", "<i8")])
_WORD = re.compile(r"\w+")


@dataclass
class ModelHalves:
    counts: HalfCounts = field(default_factory=HalfCounts)
    source: dict[str, Any] = field(default_factory=dict)
    """How the model last read KServe's calls. The responses that wait when that format is removed are still read so."""


@dataclass
class HalvesState:
    """The models that have halves, or have had some. This is a stored document."""

    models: dict[str, ModelHalves] = field(default_factory=dict)


class _StoredHalves:
    """One model's `halves`, as of the last commit."""

    def __init__(self, database: Database, model: str, counts: HalfCounts) -> None:
        self._blocks, self._traces = HalfBlocks(database, model), Journal(database, model, "halves", _TRACE)
        waiting = [msgspec.msgpack.decode(entry, type=HalfMessage) for entry in self._blocks.read()]
        traces = (Trace(*record) for block in self._traces.read() for record in block.tolist())
        self.halves = Halves(counts, waiting, traces, Changes())
        self._saved_until = self.halves.forgotten_until

    @property
    def has_changes(self) -> bool:
        return self.halves.changes != Changes()

    def clear_traces(self) -> None:
        self.halves.clear_traces()
        self._traces.clear()

    def save(self) -> None:
        halves, changes = self.halves, self.halves.changes
        assert changes
        if changes.added or changes.removed:
            kept = {identity: halves.waiting[identity] for identity in self._blocks.beside(changes.removed)}
            written = {identity: msgspec.msgpack.encode(half) for identity, half in (kept | changes.added).items()}
            self._blocks.write(written, changes.removed)
        if changes.traces:
            self._traces.append(np.array(changes.traces, _TRACE))
        if changes.traces or self._saved_until != halves.forgotten_until:
            self._traces.save(halves.forgotten_until)
        halves.changes, self._saved_until = Changes(), halves.forgotten_until


class DurableHalves:
    """The halves of all the models. `configure` must come first, and sets `pairing`."""

    pairing: Pairing

    def __init__(self, database: Database, store: StateStore) -> None:
        self._database = database
        self._state, self._has_document = store.load("halves", HalvesState()), "halves" in store
        self._stored = {name: _StoredHalves(database, name, each.counts) for name, each in self._state.models.items()}
        self._models: Mapping[str, ModelSettings] = {}

    @property
    def counts(self) -> dict[str, HalfCounts]:
        """A copy of the counts of the models that read KServe's calls."""
        return {name: replace(halves.counts) for name, halves in self.pairing.halves.items()}

    @property
    def has_changes(self) -> bool:
        return any(stored.has_changes for stored in self._stored.values())

    def configure(self, models: Mapping[str, ModelSettings], removed: Mapping[str, Set[str]]) -> None:
        """Takes the settings of a start or a reload. `EventRouter` explains `removed`."""
        self._models = models
        for name, model in models.items():
            if model.predictions.has_halves:
                entry = self._state.models.setdefault(name, ModelHalves())
                own = {"fields": model.fields | model.predictions.fields, "time": model.predictions.time or model.time}
                entry.source = model.predictions.model_copy(update=own).model_dump(mode="json", exclude_defaults=True)
                self._stored[name] = self._stored.get(name) or _StoredHalves(self._database, name, entry.counts)
        halves = {name: stored.halves for name, stored in self._stored.items()}
        self.pairing = Pairing(models, Decoder(models, removed), halves, removed, is_live=True)

    def release(self, watermark: int, own_watermarks: Mapping[str, int]) -> list[Piece]:
        """Ends the waits that are over on each model's clock, and returns the responses that stay alone.

        A model that has dropped the format waits no longer. The responses of a model that has left the configuration
        stay until it is back or is forgotten, like its inbox, and its requests expire as usual.
        """
        calls, pieces = {}, []
        for name, stored in [*self._stored.items()]:
            clock = own_watermarks.get(name, watermark)
            if name in self.pairing.halves:
                calls[name] = stored.halves.release(clock)
            elif name in self._models:
                pieces += self._release_now(name, clock, lambda _: True)
                self._delete(name)
            else:
                stored.halves.expire(clock)
        return [*pieces, *self.pairing.pieces(calls)]

    def held_back(self, watermark: int, own_watermarks: Mapping[str, int]) -> dict[str, int]:
        """Returns the watermarks of the models whose clocks must stop at a response that is not released yet.

        Past that time, the outcomes that wait for the response could expire.
        """
        ends = {name: each.halves.next_release for name, each in self._stored.items() if name in self._models}
        return {name: end for name, end in ends.items() if end < own_watermarks.get(name, watermark)}

    def has_waiting(self, model: str) -> bool:
        return model in self._stored and bool(self._stored[model].halves.waiting)

    def release_for(self, request: ForgetRequest, clock: int) -> list[Piece]:
        """Ends the waits of the halves that a `forget` may be about. It can then remove the responses exactly."""
        if request.model not in self._stored or request.model not in self._models:
            return []
        return self._release_now(request.model, clock, _concerned_by(request))

    def forget(self, request: ForgetRequest) -> None:
        """Removes what is left after `release_for`, so that the forgotten calls count if they are sent again."""
        if request.model not in self._stored or request.ids is not None:
            return
        if request.scope:
            self._stored[request.model].clear_traces()
        else:
            self._delete(request.model)

    def rewind(self, now: int) -> None:
        for stored in self._stored.values():
            stored.halves.rewind(now)

    def save(self) -> Documents:
        """Writes what has changed, and returns the document to store with it."""
        for stored in self._stored.values():
            stored.save()
        self._has_document |= bool(self._state.models)
        return {"halves": self._state} if self._has_document else {}

    def _release_now(self, name: str, clock: int, is_chosen: Callable[[HalfMessage], bool]) -> list[Piece]:
        pairing, calls = self.pairing, self._stored[name].halves.release_now(clock, is_chosen)
        if calls and name not in pairing.halves:
            source = Source.model_validate(self._state.models[name].source)
            models = {name: self._models[name].model_copy(update={"predictions": source, "fields": {}})}
            pairing = Pairing(models, Decoder(models), is_live=True)
        return pairing.pieces({name: calls})

    def _delete(self, name: str) -> None:
        stored = self._stored.pop(name)
        stored.halves.release_now(MAX_TIME)
        stored.clear_traces()
        stored.save()
        del self._state.models[name]


def _concerned_by(request: ForgetRequest) -> Callable[[HalfMessage], bool]:
    """Returns a test for the halves that may belong to what a request removes. In doubt, it says that they do."""
    if scope := request.scope:
        return lambda half: scope.start <= (half.arrival if half.time == NO_TIME else half.time) < scope.end
    if request.ids is None:
        return lambda _: True
    # An id may come from any field of either half, so a half is concerned if it has all the words of an id.
    by_word = defaultdict(list)
    for text in request.ids:
        words = _words(re.sub(r":\d+$", "", text))
        by_word[max(words, key=len, default="")].append(words)

    def has_id(half: HalfMessage) -> bool:
        own = {""}.union(*map(_words, _texts(half)))
        return any(words <= own for word in own for words in by_word.get(word, ()))

    return has_id


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text))


def _texts(half: HalfMessage) -> Iterable[str]:
    """Yields the values in a half, also those in a body that came in Base64, and in JSON that is text."""
    message = read_message(half)
    stack: list[Any] = [message, *read_event(message)] if isinstance(message, dict) else []
    while stack:
        value = stack.pop()
        if isinstance(value, dict | list):
            stack += value.values() if isinstance(value, dict) else value
            continue
        yield (text := value.decode(errors="replace") if isinstance(value, bytes) else str(value))
        if text.startswith(("{", "[")) and isinstance(parsed := read_json(text.encode(errors="replace")), dict | list):
            stack.append(parsed)
