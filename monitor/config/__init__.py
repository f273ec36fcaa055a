"""Defines the settings, and reads them from YAML.

`load.load` is the entry point, and `settings.Settings` is the root of the result. Every stage of the pipeline reads its
settings from there.
"""
