"""Anything that a user has, as a cursor that can be resumed. `protocol` says what a source is.

`detect` works out what the user passed, `assembly` builds the cursors for it, and `workers` loads the samples.
Nothing here knows the fields of a batch, talks to another rank, or touches the engine.
"""
