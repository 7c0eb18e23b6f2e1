"""Comparing pipelines on the same rows: running them as one batch, and reading figures from stored batches."""
