"""Splits the pipeline across several daemons that share Kafka and PostgreSQL."""
