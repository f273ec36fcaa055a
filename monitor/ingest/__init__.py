"""Reads Kafka and files, and decodes their records into batches of events."""
