"""The half of the alert benchmark that replays real streams. `benchmarks.alerts` is its command."""
