"""Simulates traffic for the commands `demo` and `simulate`: five models, one of which breaks at regular intervals."""
