"""Predicting each stage's memory and time, with no accelerator and no weights.

One layer of each kind is run on fake tensors (`layer_memory`). The engine's own copies of the trained weights follow
from its settings (`state_memory`). Both are added up along a stage's schedule (`stage_memory`), which is quick enough
to compare many layouts (`planner`, `search`).
"""
