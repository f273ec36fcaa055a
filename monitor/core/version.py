"""Holds the version of the installed package. Looking it up is slow, so `import monitor` does not load this module."""

from importlib.metadata import version

VERSION = version("streaming-model-monitor")
