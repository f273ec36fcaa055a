"""Reads Kafka topics and tracks their watermarks."""
