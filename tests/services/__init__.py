"""Fetches real services for the tests, such as Kafka and Prometheus, into `.services/`, and runs them on loopback."""
