"""Celery and Redis. No other package imports either."""
