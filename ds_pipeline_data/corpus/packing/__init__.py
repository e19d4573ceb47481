"""From examples to rows of one length, and the datasets that give those rows."""
