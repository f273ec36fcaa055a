"""The cluster's own topic, with a partition for each shard."""

from contextlib import suppress

from kafka import KafkaAdminClient
from kafka.errors import KafkaError, TopicAlreadyExistsError, UnknownTopicOrPartitionError, for_code

from monitor.cluster.parcels import LARGEST_PARCEL
from monitor.cluster.terms import Terms
from monitor.errors import UserError

CONFIGS = {"cleanup.policy": "delete", "max.message.bytes": str(LARGEST_PARCEL)}
"""Parcels have no key, so a broker whose default is to compact would refuse them."""


def ensure_topic(terms: Terms) -> str:
    """Returns its id. Raises UserError if it is missing and may not be made, or does not fit."""
    name, shards = terms.topic, terms.cluster.shards
    with KafkaAdminClient(**terms.options(KafkaAdminClient)) as admin:
        [found] = admin.describe_topics([name])
        try:
            if found["error_code"] == UnknownTopicOrPartitionError.errno:
                with suppress(TopicAlreadyExistsError):
                    wanted = {"num_partitions": shards, "replication_factor": -1, "configs": CONFIGS}
                    admin.create_topics({name: wanted}, wait_for_metadata=True)
                [found] = admin.describe_topics([name])
            if found["error_code"]:
                raise for_code(found["error_code"])()
        except KafkaError as error:
            if error.retriable:
                raise
            raise UserError(
                f"Kafka will not make or show the topic {name} ({type(error).__name__}). Have it made, and allow this "
                f"client to read and write it: kafka-topics.sh --bootstrap-server {terms.kafka.servers[0]} --create "
                f"--topic {name} --partitions {shards}"
                + "".join(f" --config {key}={value}" for key, value in CONFIGS.items())
            ) from None
    if len(found["partitions"]) < shards:
        raise UserError(
            f"the topic {name} has {len(found['partitions'])} partitions, and needs one for each of the {shards} "
            "shards. Add the others, or name another as `cluster.topic`"
        )
    return str(found["topic_id"])
