"""The YAML file's keys, with their types and defaults. docs/yaml.md describes each."""

from dataclasses import dataclass, field
from typing import Any

from ..corpus import CorpusSpec


@dataclass
class Model:
    name: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    stages: int = 1
    partition: str = "parameters"
    activation_checkpointing: bool = False


@dataclass
class Source(CorpusSpec):
    weight: float = 1.0


@dataclass
class Data:
    sources: dict[str, Source] = field(default_factory=dict)
    tokenizer: str | None = None
    chat_template: str | None = None
    sequence_length: int = 1024
    cache_dir: str | None = None
    shards: int | None = None
    skip_steps: list[list[int]] = field(default_factory=list)
    stall_warning: float = 60.0
    stall_timeout: float = 900.0


@dataclass
class Train:
    steps: int | None = None
    epochs: int | None = None
    global_batch_size: int = 8
    micro_batch_size: int = 1
    lr: float = 1e-4
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    weight_decay: float = 0.0
    warmup_steps: int = 0
    decay: str = "none"
    decay_steps: int | None = None
    final_lr_ratio: float = 0.1


@dataclass
class Eval:
    sets: dict[str, CorpusSpec] = field(default_factory=dict)
    every: int | None = None
    at_start: bool = False
    max_samples: int | None = None


@dataclass
class Checkpointing:
    every: int | None = None
    every_minutes: float | None = 30.0
    keep: int | None = 3
    on_mismatch: str = "raise"


@dataclass
class Stop:
    signals: list[str] = field(default_factory=lambda: ["SIGTERM", "SIGINT", "SIGUSR1"])
    file: str | None = None
    after_minutes: float | None = None


@dataclass
class Config:
    output_dir: str = ""
    seed: int = 0
    model: Model = field(default_factory=Model)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    eval: Eval = field(default_factory=Eval)
    checkpoint: Checkpointing = field(default_factory=Checkpointing)
    stop: Stop = field(default_factory=Stop)
    deepspeed: dict[str, Any] = field(default_factory=dict)
