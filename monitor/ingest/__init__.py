"""The first stage of the pipeline: reads Kafka and files, and decodes their records into batches of events.

A source (`kafka`, `files` or an HTTP request) gives `batch.Records`. `decoder.Decoder` turns them into a `batch.Batch`
for the join, in five steps:

1. Parse each message: `json`, `structs` and `objects`.
2. Unpack it into events, by its `format` and `each`: `adapters`, with `envelopes`, `calls`, `kserve` and `sagemaker`.
3. Find the models that each event belongs to: `routing` and `selection`.
4. Read each field as a column: `fields`, `paths` and `columns`, with the parsers in `parse` and `timestamps`.
5. Build Arrow tables: `tables`, with `task_fields`, `features` and `vectors`.
"""
