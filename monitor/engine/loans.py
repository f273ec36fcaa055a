"""Lets a model take events while its later stages are lent to another thread, for a check, a report or a query.

The borrower may read and change everything after the join, so none of that is touched or saved during the loan. The
lender keeps the joiner and the inbox. Encoding gives out codes, bins and arms, which the borrower is reading. So the
lender encodes with copies of those, and the model adopts the new codes when it comes back.
"""

from copy import copy

import msgspec

from monitor.alerting.alert import Alert
from monitor.engine.delayed_settings import DelayedSettings
from monitor.engine.encoder import Encoder
from monitor.engine.schedule import Clock
from monitor.experiments.state import ExperimentSetState
from monitor.join.codebook import Codebook, StoredSchema
from monitor.join.dictionary import Dictionary, DictState
from monitor.join.features import Feature
from monitor.join.joiner import JoinStats
from monitor.store.database import Database
from monitor.store.state import Documents, StateStore


class Loan:
    """What the lender knows of a lent model. All of it is as of the start of the loan."""

    def __init__(
        self, clock: Clock, experiments: ExperimentSetState, firing: list[Alert], join_stats: JoinStats
    ) -> None:
        self.clock, self.firing, self.join_stats = copy(clock), firing, join_stats
        self._experiments_json = msgspec.json.encode(experiments)
        self.encoder: Encoder | None = None
        """The stand-in for the model's encoder, once events have come."""

    def open_encoder(self, model: str, own: Encoder, database: Database, store: StateStore) -> Encoder:
        """Returns the stand-in for the model's `own` encoder."""
        if not self.encoder:
            store.save(own.codebook.documents)
            codebook = Codebook(model, own.codebook.settings, store, own.codebook.experiment_slots)
            experiments = msgspec.json.decode(self._experiments_json, type=ExperimentSetState)
            self.encoder = Encoder(model, codebook, database, experiments, own.traffic)
        return self.encoder

    def save(self, delayed: DelayedSettings) -> Documents:
        """Writes the stand-in's samples, and returns the documents on which the meaning of its records depends."""
        assert self.encoder
        self.encoder.binning.save(self.clock.time)
        own = {"clock": self.clock, "delayed settings": delayed, "experiments": self.encoder.experiments}
        return {**own, **self.encoder.codebook.documents}

    def hand_back(self, model: str, own: Encoder, database: Database) -> Encoder:
        """Gives the model what the stand-in has learned, and returns the encoder for it to go on with."""
        if not (stand_in := self.encoder):
            return own
        stand_in.binning.save(self.clock.time)
        codebook, newer = own.codebook, stand_in.codebook
        _follow_dictionary(codebook.versions, newer.versions.state)
        _follow_dictionary(codebook.segments, newer.segments.state)
        for feature, newer_feature in zip(codebook.features, newer.features, strict=True):
            vars(feature).update(vars(newer_feature))
        _follow_arms(own.experiments, stand_in.experiments)
        return Encoder(model, codebook, database, own.experiments, own.traffic)


def follow_codes(encoder: Encoder, loaded_from: StateStore, stored: StateStore) -> bool:
    """Gives a model that was loaded on another thread the codes, bins and arms that have been stored since.

    Returns False if the model must be loaded again instead. That is so if its first events have come since, or if both
    they and its reference files have changed one feature's bins.
    """
    before, now = (store.load("shape", StoredSchema({})).features for store in (loaded_from, stored))
    if len(before) != len(now):
        return False
    for feature, old, new in zip(encoder.codebook.features, before, now, strict=False):
        if _differ(old, new):
            if _differ(old, feature):
                return False
            vars(feature).update(vars(new))
    _follow_dictionary(encoder.codebook.versions, stored.load("versions", DictState()))
    _follow_dictionary(encoder.codebook.segments, stored.load("segments", DictState()))
    _follow_arms(encoder.experiments, stored.load("experiments", ExperimentSetState()))
    return True


def _differ(one: Feature, other: Feature) -> bool:
    return msgspec.json.encode(one) != msgspec.json.encode(other)


def _follow_dictionary(dictionary: Dictionary, newer: DictState) -> None:
    """Takes over the newer entries. The revision moves only if a code has, since fitted baselines depend on it."""
    old, new = ([(entry.field, entry.text) for entry in state.entries] for state in (dictionary.state, newer))
    if old == new:
        dictionary.state.entries[:] = newer.entries
    else:
        dictionary.replace_with(newer)


def _follow_arms(experiments: ExperimentSetState, newer: ExperimentSetState) -> None:
    arms = {state.serial: state.arms for state in newer.counting}
    for state in experiments.counting:
        state.arms += arms.get(state.serial, [])[len(state.arms) :]
