"""Records which arm each prediction belongs to, and in which arms each unit has been seen.

The encoder stores a *tag* for each experiment in a prediction's record. The tag holds the experiment's serial number
and the arm's number, and is part of the stored format. Outcomes get their arm from the tag. A prediction with no
tag for an experiment never counts in it, however the settings change afterwards.
"""

import numpy as np
import pyarrow as pa

from monitor.config.experiment import MAX_ARMS
from monitor.core.arrays import Array, Bools, Ints, stack
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.experiments.state import ExperimentState
from monitor.join.dictionary import in_known_spellings
from monitor.join.index import Index, Keys
from monitor.join.records import FieldTraffic
from monitor.join.scope import Scope
from monitor.store.database import Database

RESERVED_ARMS = 8
"""If the settings name no arms, the last 8 of MAX_ARMS go only to names with real traffic, so junk cannot take all."""
_TAGS_PER_SERIAL = 256
"""A tag is serial * 256 + arm. Serial numbers start at 1, so the tag 0 belongs to no experiment."""
OUTSIDE = _TAGS_PER_SERIAL - 1
"""The arm of a prediction that is within the experiment's period, and belongs to none of its arms."""
UNTAGGED = -1
"""The arm of a prediction that was read before the experiment existed, or lies outside its period."""

SIGHTING = np.dtype(
    [
        ("id_hi", "<u8"),  # the unit's hash
        ("id_lo", "u1"),  # the index needs this field, and the next
        ("expires", "<i8"),
        ("arm", "u1"),
        ("ts", "<i8"),  # of the unit's first prediction in the arm; 0 if an earlier release stored the record
        ("version_hash", "<u4"),  # of that prediction, as is the weight
        ("excess_weight", "<f8", (1,)),
        ("is_repeat", "?"),  # whether the unit was counted in another arm before
    ]
)
"""The stored record of one unit in one arm."""


def assign_arms(state: ExperimentState, predictions: pa.Table, traffic: FieldTraffic) -> Ints:
    """Returns the tag of each decoded prediction. If the settings name no arms, new ones are added to `state.arms`."""
    settings, times = state.settings, predictions["ts"].to_numpy()
    start = MIN_TIME if settings.start is None else settings.start
    in_period = (times >= start) & (times < state.counts_until)
    arm_traffic = traffic[f"arms {state.serial}"]
    as_sent = predictions["version" if settings.paired else "arm"].filter(in_period)
    column = in_known_spellings(as_sent, state.arms, arm_traffic).combine_chunks()
    encoded = column.dictionary_encode()
    names = encoded.dictionary.to_pylist()
    if not settings.named_arms:
        new = [name for name in names if name not in state.arms]
        state.arms += arm_traffic.admit(column, new, MAX_ARMS - len(state.arms), RESERVED_ARMS)
    arm_of_name = np.array([state.arms.index(name) if name in state.arms else OUTSIDE for name in names], np.int64)
    tags = np.zeros(len(predictions), np.int64)
    tags[in_period] = state.serial * _TAGS_PER_SERIAL + arm_of_name[encoded.indices.to_numpy()]
    return tags


def read_arms(state: ExperimentState, records: Array) -> Ints:
    """Returns the arm's number from each prediction's record, or OUTSIDE, or UNTAGGED."""
    serial, arm = np.divmod(records["arms"][:, state.slot].astype(np.int64), _TAGS_PER_SERIAL)
    return np.where(serial == state.serial, arm, UNTAGGED)


def is_in_experiment(arm: Ints) -> Bools:
    inside: Bools = (arm != UNTAGGED) & (arm != OUTSIDE)
    return inside


def sightings(predictions: Array, arm: Ints) -> Array:
    """Returns a SIGHTING for each prediction. The predictions must have units."""
    records = np.zeros(len(predictions), SIGHTING)
    records["id_hi"], records["arm"], records["expires"] = predictions["unit"][:, 0], arm, MAX_TIME
    records["ts"], records["version_hash"] = predictions["ts"], predictions["version_hash"]
    records["excess_weight"][:, 0] = predictions["excess_weight"].sum(axis=1)
    return records


class SeenUnits:
    """Remembers every arm in which each unit has been seen, exactly and for as long as the experiment exists.

    The sample-ratio test counts each unit once, in its first arm. If it counted predictions, a challenger whose users
    come back three times as often would turn a fair 50/50 split into a mismatch of 25/75.
    """

    def __init__(self, database: Database, owner: str) -> None:
        self._database, self._owner = database, owner
        self._store = self._load()

    def add(self, records: Array) -> tuple[Bools, int]:
        """Records the `sightings` of some predictions.

        Returns which predictions are the first of their unit, and how many units have just got their second arm.
        """
        arm = records["arm"].astype(np.int64)
        keys, unit = Keys.from_records(records)
        known_unit, known = self._store.find(keys, MIN_TIME)
        pairs, first_of_pair = np.unique(unit * MAX_ARMS + arm, return_index=True)
        new = np.sort(first_of_pair[~np.isin(pairs, known_unit * MAX_ARMS + known["arm"])])

        arms_before = np.bincount(known_unit, minlength=len(keys.id_hi))
        arms_after = arms_before + np.bincount(unit[new], minlength=len(arms_before))
        is_first = np.zeros(len(records), bool)
        is_first[np.unique(unit, return_index=True)[1][arms_before == 0]] = True
        records["is_repeat"] = ~is_first
        self._store.add(records[new], MIN_TIME)
        return is_first, int(np.count_nonzero((arms_before < 2) & (arms_after >= 2)))

    def remove(self, scope: Scope) -> tuple[Array, Array, int]:
        """Removes the saved sightings in a scope. A unit that was counted there loses its other sightings too.

        Returns the sightings in the scope, those others, and how many units are still in two arms.
        """
        journal = self._store.abandon()
        stored = stack([np.empty(0, SIGHTING), *journal.read()])
        in_scope = scope.holds(stored) & (stored["ts"] != 0)
        is_uncounted = np.isin(stored["id_hi"], stored["id_hi"][in_scope & ~stored["is_repeat"]])
        kept = stored.compress(~(in_scope | is_uncounted))
        journal.clear()
        journal.append(kept)
        journal.save(MIN_TIME)
        self._store = self._load()
        in_two_arms = int(np.count_nonzero(np.unique(kept["id_hi"], return_counts=True)[1] >= 2))
        return stored.compress(in_scope), stored.compress(is_uncounted & ~in_scope), in_two_arms

    def save(self) -> None:
        self._store.save(MIN_TIME)

    def _load(self) -> Index:
        return Index(self._database, self._owner, "units", SIGHTING, MIN_TIME)
