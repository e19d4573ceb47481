"""What a YAML run optimizes: the protocol, the objectives that come with it, and what runs one on a pipeline."""

from .causal_lm import CausalLM
from .dpo import DPO
from .outputs import Outputs
from .protocol import Objective
from .reward import Reward

__all__ = ["DPO", "CausalLM", "Objective", "Outputs", "Reward"]
