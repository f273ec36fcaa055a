"""Runs the engine on the wall clock, with input from Kafka and HTTP, durable commits and notifications."""
