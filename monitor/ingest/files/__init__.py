"""Reads files of events: JSON lines, CSV, Parquet and Excel. `reader.Files` is the entry point."""
