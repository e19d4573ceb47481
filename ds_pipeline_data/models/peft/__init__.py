"""Parameter-efficient training: LoRA adapters, and frozen weights in 4 or 8 bits."""
