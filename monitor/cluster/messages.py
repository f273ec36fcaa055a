"""What travels in a cluster: parcels from the forwarders to the shards, and digests from the shards to the evaluator.

Both are MessagePack, and part of the stored format.
"""

import numpy as np
from msgspec import Struct

from monitor.events.batch import Reject
from monitor.join.join import Census
from monitor.times import DAWN

PREDICTION_NOTE = np.dtype([("ts", "<i8"), ("arrival", "<i8"), ("version", "<u2"), ("lag_seconds", "<u4")])
OUTCOME_NOTE = np.dtype([("ts", "<i8"), ("arrival", "<i8"), ("first", "?"), ("lag", "<i8")])
"""All that the evaluator needs of each event, to know the rhythm of the traffic."""

Partition = tuple[str, int]


class Block(Struct, omit_defaults=True):
    """Some packed records of one model."""

    model: str
    predictions: bytes = b""
    facts: bytes = b""
    irregular: dict[str, int] = {}


class Remarks(Struct, omit_defaults=True):
    """What belongs to no id."""

    rejects: list[Reject] = []
    skipped: int = 0
    offsets: list[tuple[Partition, int]] = []
    topic_ids: dict[str, str] = {}
    lost_records: int = 0
    lost_parcels: int = 0
    remade_as: str = ""  # the new id of the cluster's own topic


class Mark(Struct):
    """Every record of `mine` that arrived before `until` is in this parcel or an earlier one."""

    mine: list[Partition]
    every: list[Partition]
    until: int = DAWN


class Parcel(Struct, omit_defaults=True):
    cluster: str
    blocks: list[Block] = []
    remarks: Remarks | None = None
    mark: Mark | None = None


class Call(Struct):
    """Of one of a Follower's methods, with its three Entries packed."""

    are_predictions: bool
    entries: list[tuple[bytes, bytes]]


class Share(Struct):
    """What one shard's join made of one model's events."""

    census: Census
    statuses: dict[str, int]
    late: int
    changes: bytes
    predictions: bytes  # notes
    outcomes: bytes
    calls: list[Call]


class Digest(Struct, omit_defaults=True):
    shard: int = 0
    shares: dict[str, Share] = {}
    remarks: list[Remarks] = []
    sampled: dict[str, bytes] = {}  # from a forwarder: the changes of a sample that has had its bins fitted
