"""`wrap`, `steps` and `evaluate`: sources, batches and ranks, composed."""
