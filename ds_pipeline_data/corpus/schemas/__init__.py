"""From a record's columns to what is trained on: the common shapes, and the checks of each record."""
