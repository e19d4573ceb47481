"""Conversations: reading them from records, and finding their tokens and the assistant's part through a template."""
