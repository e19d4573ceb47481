"""Files of tokens that are read in place: Megatron's pairs, and arrays without an index."""
