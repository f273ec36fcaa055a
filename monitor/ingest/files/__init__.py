"""Reads JSON lines, CSV, Parquet and Excel files."""
