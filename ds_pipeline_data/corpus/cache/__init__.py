"""The cache of prepared corpora: folders that are built once, shared, and verified as they are read."""
