"""Cutting a model into pipeline layers, and proving that this changes nothing."""
