"""Reads SageMaker's data capture and ground truth, for `format: sagemaker`. `adapter.unpack` is the entry point."""
