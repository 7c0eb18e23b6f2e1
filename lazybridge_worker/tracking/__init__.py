"""What the user's code depends on: its fingerprint, which is in a checkpoint's key, and all that is kept beside it."""
