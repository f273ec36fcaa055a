"""Builds the report, the one document that every output is made from, and reads the history of a model's metrics."""
