"""Pins the names under which state is stored.

msgspec ignores unknown keys, so a renamed field would silently come back as its default. To rename a field in the code,
keep its stored name with `msgspec.field(name=...)`. To change a stored name, write a migration and edit the list.
"""

from pathlib import Path

from msgspec import inspect

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.alerting.notification_log import NotificationLog, NotificationRecord
from monitor.alerting.receivers.payloads import Annotation
from monitor.alerting.routing import KnownReceivers, Silences
from monitor.alerting.tracker import TrackerState
from monitor.baseline.start import BaselinesState
from monitor.baseline.variation import VariationState
from monitor.checks.arrivals import UnclaimedRejects
from monitor.checks.early import EarlyState
from monitor.config.last_good import LastGood
from monitor.engine.batches import StoredBatch
from monitor.engine.counts import Counts, KeptReject, Recounts
from monitor.engine.delayed_settings import DelayedSettings
from monitor.engine.resets import ResetsState
from monitor.engine.schedule import Clock
from monitor.engine.stages import ShardJoinStats
from monitor.experiments.state import ExperimentSetState
from monitor.ingest.kserve.halves import HalfMessage
from monitor.join.codebook import StoredSchema
from monitor.join.dictionary import DictState
from monitor.join.joiner import JoinState
from monitor.join.run_files import Listing
from monitor.rows.sampling import DaySample
from monitor.rows.store import RemovedModels
from monitor.runtime.cluster.evaluator import ShuffleLosses
from monitor.runtime.cluster.messages import ShardOutput, ShuffleMessage
from monitor.runtime.cluster.shard import ShardProgress
from monitor.runtime.daemon.bookmarks import Bookmarks
from monitor.runtime.daemon.checkpoints import TopicHistory
from monitor.runtime.daemon.clock import Leaps
from monitor.runtime.daemon.first_reads import ReadRanges
from monitor.runtime.daemon.halves import HalvesState
from monitor.runtime.daemon.lost_commits import CommitCounter
from monitor.store.rows import BlockHeader
from monitor.windows.activity import VersionActivity
from monitor.windows.buckets import RetentionState
from monitor.windows.health import IngestHealth
from monitor.windows.label_ages import LabelAgeState
from monitor.windows.maturity import MaturityState
from monitor.windows.selection import SelectionState

PINNED = Path(__file__).with_name("stored_names.txt")
STORED_TYPES = {
    "alerts": TrackerState,
    "baselines": BaselinesState,
    "bookmarks": Bookmarks,
    "censuses": ShardJoinStats,
    "clock": Clock,
    "cluster topic": ShuffleMessage,
    "commits": CommitCounter,
    "delayed settings": DelayedSettings,
    "digests table": ShardOutput,
    "early drops": EarlyState,
    "ended_alerts table": Alert,
    "events": Counts,
    "experiments": ExperimentSetState,
    "gaps": ShuffleLosses,
    "halves": HalvesState,
    "halves table": HalfMessage,
    "inbox table": StoredBatch,
    "index_runs table": Listing,
    "join": JoinState,
    "kept": RetentionState,
    "label ages": LabelAgeState,
    "last good": LastGood,
    "leaps": Leaps,
    "maturity": MaturityState,
    "notification_history table": NotificationRecord,
    "notifications": NotificationLog,
    "outbox annotation": Annotation,
    "outbox notification": Notification,
    "progress": ShardProgress,
    "pulse": IngestHealth,
    "read ranges": ReadRanges,
    "receivers": KnownReceivers,
    "recounts": Recounts,
    "rejects table": KeptReject,
    "removed rows": RemovedModels,
    "resets": ResetsState,
    "row_blocks table": BlockHeader,
    "row_days table": DaySample,
    "selection": SelectionState,
    "shape": StoredSchema,
    "silences": Silences,
    "topics": TopicHistory,
    "traffic": VersionActivity,
    "unclaimed rejects": UnclaimedRejects,
    "ups and downs": VariationState,
    "versions": DictState,
}


def paths(kind, prefix):
    """Yield the path of every stored key and enumerated value under a type."""
    if isinstance(kind, inspect.LiteralType):
        yield from (f"{prefix}={value}" for value in kind.values)
    for field in getattr(kind, "fields", ()):
        yield f"{prefix}.{field.encode_name}"
        yield from paths(field.type, f"{prefix}.{field.encode_name}")
    single = [getattr(kind, name) for name in ("item_type", "key_type", "value_type", "type") if hasattr(kind, name)]
    for inner in (*single, *getattr(kind, "types", ()), *getattr(kind, "item_types", ())):
        yield from paths(inner, prefix)


def stored_names():
    return sorted({path for name, kind in STORED_TYPES.items() for path in paths(inspect.type_info(kind), name)})


def test_stored_names_are_the_pinned_ones():
    assert stored_names() == PINNED.read_text().splitlines()
