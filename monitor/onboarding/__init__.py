"""Helps a new user to a working configuration. It runs beside the pipeline, on sample events.

- `init` guesses a configuration: `profile`, then `roles`, `outputs`, `tasks` and `timing`, written by `infer`.
- `check` tries one: `description` summarises it, `diagnosis` decodes the samples, and `mistakes` explains failures.
"""
