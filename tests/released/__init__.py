"""Stores written by release 0.1.0, and the tests that today's code opens and finishes them.

pipelines.py   a user's program. Its prompts, names and code are in the stored keys, so it must not change.
cases.py       each batch and submitted run: how it was started, and how it was left
reading.py     what is read of a batch, then and now
provider.py    the server that answers, and counts what it would have billed
write.py       has the release write what is under stores/
stores/        for each database, a dump, and what the release exported from it and paid to finish it
"""
