"""Running stages: in the caller's process, or claimed and checkpointed in a worker. Nothing here knows Celery."""
