"""Runs the engine on the wall clock, with Kafka input, commits and notifications."""
