"""Anything that a user has, as resumable micro-batches. Nothing here knows of ranks or of the engine."""
