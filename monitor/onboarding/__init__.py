"""Implements `init`, which drafts a configuration from sample events, and `check`, which tries one on them.

Both commands read their samples with `samples` and `meeting`. `layouts` and `unpacking` find the events in the
messages, and `profile` describes each field's values.

`init` starts at `infer`, and writes a `draft.Draft`:

- `roles`, `outputs`, `answers` and `bentoml` guess which field is the id, the score, the label and so on.
- `tasks`, `quantiles`, `features`, `embeddings` and `sources` draft the task, the inputs and the format.
- `timing`, `periods`, `units`, `horizons`, `weights` and `blocking` draft the windows, and how labels arrive.

`check` summarises the configuration with `description`, and decodes the samples with `diagnosis`. `mistakes` then
explains what failed, with `source_mistakes`, `join_mistakes` and `label_mistakes`.
"""
