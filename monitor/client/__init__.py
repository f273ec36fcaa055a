"""Logging events from a serving process. It imports nothing but the standard library, unless it is to use Kafka."""
