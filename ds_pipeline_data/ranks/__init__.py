"""Who reads, who receives, and the channel between them."""
