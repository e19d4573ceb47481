"""Sources that are made of other sources: mixtures, shards, whole steps and content keys."""
