"""Learns what a model's metrics and distributions normally are."""
