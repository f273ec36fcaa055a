"""The first stage of the pipeline: reads Kafka and files, and decodes their records into batches of events.

A source (`kafka`, `files` or an HTTP request) gives `batch.Records`, and `decoder.Decoder` turns them into a
`batch.Batch` for the join.
"""
