"""A pretrained model's files, and giving one module at a time its weights."""
