"""Reads Kafka topics and tracks their watermarks. `reader.Reader` is the entry point."""
