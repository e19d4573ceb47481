"""Position to index, as pure integer functions. Their results are part of the checkpoint format."""
