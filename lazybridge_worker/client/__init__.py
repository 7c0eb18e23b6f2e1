"""Runs and batches as callers hold them, and the deployment that they run on."""
