"""Helps a new user to a working configuration. It runs beside the pipeline, on sample events.

- `init` guesses a configuration. `infer` writes it, using `profile`, `roles`, `outputs`, `tasks` and `timing`.
  `layouts` and `unpacking` find the events in the messages, and `answers` and `bentoml` use what a platform's log says.
  `weights`, `units` and `blocking` find how the labels come.
- `check` tests a configuration: `description` summarises it, `diagnosis` decodes the samples, and `mistakes` explains
  failures, with `join_mistakes` and `label_mistakes`.
- Both read their events with `samples`, from the files that `meeting` chooses.
"""
