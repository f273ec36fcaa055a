"""Runs the pipeline on several workers that share Kafka and PostgreSQL.

    input topics, HTTP -> forwarder -> the cluster's topic -> shard -> the table of shard outputs -> evaluator

Every worker runs a forwarder, which decodes and encodes events and shuffles them by id, and owns some shards, which
match outcomes with predictions. One worker is also the evaluator. It applies the shards' join deltas to an ordinary
engine, which then checks, notifies and reports as in a single daemon.
"""
