"""From a loader's batch to the engine's pair: fields, whole steps, padding and the loss scale."""
