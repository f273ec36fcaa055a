"""Measures the product's speed and size, and the speed of other tools on the same events."""
