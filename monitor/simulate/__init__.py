"""Simulates traffic for the commands `demo` and `simulate`: four models, one of which breaks at regular intervals."""
