"""From a loader's batch to the engine's pair: fields, padding and the loss scale."""
