"""Renders the report as Prometheus series."""
