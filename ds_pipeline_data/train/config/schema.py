"""The YAML file's keys: a dataclass for each section, with each key's type, default, meaning and rule at a resume.

pydantic validates against these classes, and the manual's reference of keys is generated from them. The annotations are
read while running, so they must stay real types. Rules that involve several keys are in `checks`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError, WrapValidator

from ...corpus import CorpusSpec
from .keys import OnResume, key

APPLIED = OnResume.APPLIED
DATA = OnResume.DATA
MOVED = OnResume.MOVED
START = OnResume.START
REFUSED = OnResume.REFUSED


def _not_a_switch(value: object) -> object:
    """Refuse YAML's `yes` and `on`, which pydantic would take for the number 1."""
    if isinstance(value, bool):
        raise ValueError("Give a number")
    return value


_NUMBER = BeforeValidator(_not_a_switch)
Count = Annotated[int, Field(ge=0), _NUMBER]
PositiveCount = Annotated[int, Field(gt=0), _NUMBER]
Amount = Annotated[float, Field(ge=0), _NUMBER]
PositiveAmount = Annotated[float, Field(gt=0), _NUMBER]
Share = Annotated[float, Field(ge=0, le=1), _NUMBER]


def _one_remedy(remedy: str) -> WrapValidator:
    """For a key that takes several forms. pydantic would name only what the first of them lacks."""

    def validate(value: object, validate_forms: Callable[[object], object]) -> object:
        try:
            return validate_forms(value)
        except ValidationError:
            raise ValueError(remedy) from None

    return WrapValidator(validate)


def size_in_bytes(text: str) -> int:
    """Return the bytes of a size such as "24GB" or "22.5GiB". Raises `ValueError` without a unit of bytes."""
    try:
        size = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size = 0
    if size <= 0 or not text.strip().lower().endswith("b"):
        raise ValueError("Give a size with its unit, such as 24GB or 22.5GiB")
    return size


def _a_size(value: object) -> object:
    if value is not None:
        size_in_bytes(str(value))
    return value


Partition = Annotated[
    Literal["parameters", "layers", "compute"] | list[PositiveCount],
    _one_remedy("Use one of parameters, layers, compute; or list each stage's number of decoder layers, 1 or more"),
]
Recomputation = Annotated[
    bool | Literal["auto"] | list[Share],
    _one_remedy("Give true, false, auto, or a list with a share from 0 to 1 for each stage"),
]
Weight = Annotated[
    Amount | dict[Count, Amount],
    _one_remedy(
        "Give a number of 0 or more; or one for each step, as in {1: 3, 9000: 0}, with a space after each colon"
    ),
]
Item = Literal["sample", "micro_batch", "step", "replica_step", "global_step"]
Signal = Literal["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"]
NAMED_OPTIMIZERS = {
    "adamw": "torch.optim:AdamW",
    "adamw_8bit": "bitsandbytes.optim:AdamW8bit",
    "sgd": "torch.optim:SGD",
}
# Each one's class, and the keys of `objective` that it takes.
NAMED_OBJECTIVES = {
    "causal_lm": ("ds_pipeline_data.train.objectives:CausalLM", ()),
    "dpo": ("ds_pipeline_data.train.objectives:DPO", ("beta", "loss")),
    "reward": ("ds_pipeline_data.train.objectives:Reward", ()),
}

# A field's key or position, or a `module:function`; or a list of them.
Selector = Any


DROPOUT_SETTINGS = ("*dropout*", "*pdrop")
# These change no weight's shape or meaning, so a run may go on with other values.
_CHANGEABLE_MODEL_SETTINGS = (
    *(*DROPOUT_SETTINGS, "rope_*", "text_config.rope_*", "*rotary*", "*use_cache", "architectures"),
    *("*output_router_logits", "*aux_loss_coef"),
)


@dataclass
class Model:
    """Which model to train, and how to spread it over the ranks."""

    name: str | None = key(None, MOVED, "A hub name or a folder with pretrained weights. Without it the model is new.")
    config: dict[str, Any] = key(
        {},
        REFUSED,
        "Edits of the model's config.json. A new model needs `model_type`.",
        inside=dict.fromkeys(_CHANGEABLE_MODEL_SETTINGS, APPLIED),
    )
    stages: PositiveCount = key(
        1, APPLIED, "Pipeline stages, at most one for each decoder layer. The other ranks become replicas."
    )
    partition: Partition = key(
        "parameters",
        APPLIED,
        "What to even out among the stages: `parameters`, `layers` or `compute`. Or a list with each stage's number of "
        "decoder layers.",
    )
    activation_checkpointing: Recomputation = key(
        False,
        APPLIED,
        "Recompute each decoder layer in the backward pass. `auto` recomputes only what doesn't fit, and a list gives "
        "the share of each stage's layers.",
    )
    gpu_memory: Annotated[str | None, BeforeValidator(_a_size)] = key(
        None, APPLIED, "The memory that `auto` plans for on each rank, such as `24GB`. By default all of its device's."
    )
    compile: bool = key(False, APPLIED, "Run each decoder layer through `torch.compile`.")
    attention: str | None = key(
        None,
        APPLIED,
        "One of transformers' implementations, such as `sdpa`, `eager` or `flash_attention_2`. By default the "
        "family's.",
    )
    factory: str | None = key(
        None, REFUSED, "A `module:function` that returns your own `PipelineModule`, given `stages`."
    )
    arguments: dict[str, Any] = key({}, REFUSED, "The factory's other keyword arguments.")
    lora: dict[str, Any] | None = key(
        None, REFUSED, "Settings of peft's `LoraConfig`. `{}` takes its defaults.", inside={"lora_dropout": APPLIED}
    )
    adapter: str | None = key(None, MOVED, "A folder or hub name of a peft adapter to start from.")
    quantize: str | None = key(None, REFUSED, "`nf4` or `int8`, for the frozen base under adapters.")
    freeze: list[str] = key([], REFUSED, "Patterns of the names of parameters that aren't trained.")
    new_vocabulary: bool = key(
        False,
        APPLIED,
        "Accept a `data.tokenizer` whose token ids mean other text than the pretrained model's own. The model then "
        "has to learn every token anew.",
    )


@dataclass
class ObjectiveConfig:
    """What the run optimizes. See [Objectives](../guides/objectives.md)."""

    type: str = key("causal_lm", REFUSED, "`causal_lm`, `dpo`, `reward`, or one of your own as `module:Class`.")
    beta: PositiveAmount = key(0.1, APPLIED, "For `dpo`: the larger, the nearer the model stays to its reference.")
    loss: Literal["sigmoid", "ipo"] = key("sigmoid", APPLIED, "For `dpo`: the loss of a pair.")
    arguments: dict[str, Any] = key({}, APPLIED, "The keyword arguments of your own class.")


@dataclass
class SourceConfig(CorpusSpec):
    """One of `data.sources`: a corpus, or in its place whatever a function of the user's returns."""

    weight: Weight | None = key(
        None,
        DATA,
        "Its share of a mixture, relative to the other sources' weights; by default 1. Or `{step: weight}`, with each "
        "weight from that step on.",
    )
    epochs: Amount | None = key(
        None, DATA, "In place of weights: the passes over it in each of the mixture's epochs; by default 1."
    )
    factory: str | None = key(
        None, DATA, "A `module:function` that returns your own dataset or loader, in place of a corpus."
    )
    arguments: dict[str, Any] = key({}, DATA, "The factory's keyword arguments.")

    @property
    def is_drawn(self) -> bool:
        """Whether it is trained on at some step."""
        weights = self.weight.values() if isinstance(self.weight, dict) else [self.weight]
        return self.epochs != 0 and any(weight != 0 for weight in weights)


@dataclass
class EvaluationSet(CorpusSpec):
    """One of `eval.sets`: a corpus or a factory, as in `SourceConfig`."""

    factory: str | None = key(None, APPLIED, "As for a source.")
    arguments: dict[str, Any] = key({}, APPLIED, "As for a source.")
    metrics: str | None = key(None, APPLIED, "In place of `eval.metrics`.")
    options: dict[str, Any] = key({}, APPLIED, "Options of `evaluate`, in place of the same keys under `data`.")


@dataclass
class BatchOptions:
    """The keys of `data` that say how a batch becomes inputs and labels. An evaluation set may have its own."""

    inputs: Selector = key(None, DATA, "The fields that the first stage gets. For a corpus, tokens and positions.")
    labels: Selector = key(None, DATA, "The fields that the loss gets. For a corpus, `labels`.")
    prepare: str | None = key(
        None, DATA, "A `module:function` that is applied to each batch first. It may take `step`."
    )
    item: Item | None = key(None, DATA, "What one item of a factory's loader is, where that can't be told.")
    group_rows: PositiveCount = key(1, DATA, "How many consecutive rows must stay in one micro-batch.")
    pad: dict[Any, int | float] | None = key(None, DATA, "The fill value of each field whose rows differ in length.")
    pad_dim: dict[Any, int] | None = key(
        None, DATA, "For a padded field, the dimension of a row to pad, if not its last."
    )
    pad_side: Literal["right", "left"] = key("right", DATA, "Where the padding goes.")
    pad_multiple: PositiveCount = key(1, DATA, "Pad to a multiple of this length.")
    regroup: bool = key(
        False, APPLIED, "With `packing: none` or `data.pad`, cut each step into micro-batches of similar length."
    )
    varying: Selector = key([], DATA, "Selected fields whose shape may differ between micro-batches.")
    optional: Selector = key([], DATA, "Selected fields that a batch may lack.")
    loss_terms: str | None = key(
        None,
        APPLIED,
        "A `module:function` that counts a micro-batch's loss terms, or `none`. For a corpus, its tokens.",
    )
    stall_warning: PositiveAmount = key(60.0, APPLIED, "Seconds of waiting for a batch, after which the run warns.")
    stall_timeout: PositiveAmount = key(900.0, APPLIED, "Seconds after which it saves and fails.")
    pin_memory: bool = key(
        True, APPLIED, "Pin batches, and copy the next one to the accelerator while the engine computes."
    )
    sharded: Any = key(
        None, DATA, "Whether a factory's loader already gives each replica its own part; for a mixture, by source."
    )
    shards: PositiveCount | None = key(
        None,
        DATA,
        "Split streamed sources into this many shards, which the replicas must divide. Without it each replica "
        "tokenizes the whole stream.",
    )


@dataclass
class _DataSources:
    """The keys of `data` that say what is read. They are a class of their own only to come first in `Data`."""

    sources: dict[str, SourceConfig] = key({}, DATA, "Sources by name. Several make a mixture.")
    tokenizer: str | None = key(None, MOVED, "A hub name, a folder, or `bytes`. By default `model.name`.")
    chat_template: str | None = key(
        None, DATA, "Jinja text, or the path of a file that holds it. By default the tokenizer's."
    )
    added_tokens: list[str] = key(
        [], REFUSED, "Strings that become one token each. The embedding and the head grow if they must."
    )
    added_special_tokens: list[str] = key([], REFUSED, "The same, as special tokens.")
    end_token: str | None = key(
        None, DATA, "The special token that ends a document or a completion. By default the tokenizer's."
    )
    sequence_length: Annotated[int, Field(ge=2)] = key(
        1024, DATA, "Tokens in a row; of a preference pair, in the prompt and one answer."
    )
    cache_dir: str | None = key(
        None, APPLIED, "Where prepared corpora go: a path, not a URL. By default `~/.cache/ds_pipeline_data`."
    )
    shuffle: bool | None = key(None, DATA, "Whether to shuffle map-style data. By default as its loader does, or yes.")
    mix_per: Literal["micro_batch", "step"] = key("micro_batch", DATA, "What a mixture draws from one source.")
    weights_count: Literal["rows", "tokens"] = key(
        "rows", DATA, "What the sources' weights are shares of: the rows, or the tokens that are trained on."
    )
    skip_steps: list[list[PositiveCount]] = key(
        [], APPLIED, "`[[first, last], ...]`: steps whose data is left out. A range that has begun stays."
    )
    on_error: Literal["raise", "skip"] = key("raise", APPLIED, "What to do when reading a sample raises.")
    max_skips: Count = key(100, APPLIED, "How many samples `on_error: skip` may replace.")


@dataclass
class Data(BatchOptions, _DataSources):
    """What to train on."""

    @property
    def has_streams(self) -> bool:
        """Whether any source is tokenized while training."""
        return any(spec.streaming for spec in self.sources.values())

    @property
    def has_factories(self) -> bool:
        """Whether any source is made by the user's code."""
        return any(spec.factory is not None for spec in self.sources.values())


@dataclass
class Train:
    """The run's length, its batch sizes, its optimizer and its schedules."""

    steps: PositiveCount | None = key(
        None, APPLIED, "The run's last step, counted from its start. This or `epochs` is needed."
    )
    epochs: PositiveAmount | None = key(
        None, APPLIED, "The run's length in epochs, which may be a fraction. With `steps`, the earlier end holds."
    )
    global_batch_size: PositiveCount = key(
        8,
        DATA,
        "Rows in a step, over all replicas; a preference pair is one row. The accumulation steps follow from it.",
    )
    micro_batch_size: PositiveCount = key(1, DATA, "Rows in a micro-batch.")
    pipeline_schedule: Literal["1f1b", "zero_bubble"] = key(
        "1f1b", APPLIED, "`zero_bubble` computes the weights' gradients where a stage would otherwise wait."
    )
    trace_steps: list[PositiveCount] = key(
        [], APPLIED, "`[first, last]`: write what all ranks do in these steps to `trace.json` in `output_dir`."
    )
    optimizer: str = key("adamw", REFUSED, "`adamw`, `adamw_8bit`, `sgd`, or any optimizer as `module:Class`.")
    optimizer_arguments: dict[str, Any] = key(
        {}, REFUSED, "Its keyword arguments, other than `lr`, `betas` and `weight_decay`.", inside={"eps": APPLIED}
    )
    lr: PositiveAmount = key(1e-4, APPLIED, "The peak learning rate.")
    lr_scale: PositiveAmount = key(
        1.0, APPLIED, "Multiplies the learning rate, that of `deepspeed.optimizer` too. Not with `deepspeed.scheduler`."
    )
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = key(
        [0.9, 0.95], APPLIED, "The betas, for an optimizer that has them."
    )
    weight_decay: Amount = key(0.0, APPLIED, "The weight decay. Biases and norms get none.")
    warmup_steps: Count = key(0, APPLIED, "The length of a linear warm-up.")
    warmup_ratio: Share | None = key(None, APPLIED, "The same, as a share of the run.")
    decay: Literal["none", "linear", "cosine"] = key("none", APPLIED, "How the rate falls after the warm-up.")
    decay_steps: PositiveCount | None = key(
        None, APPLIED, "The step at which the decay ends. By default the run's last."
    )
    final_lr_ratio: Amount = key(0.1, APPLIED, "The share of `lr` that is left at the decay's end.")
    decay_ratio: Annotated[float, Field(gt=0, le=1)] | None = key(
        None, APPLIED, "The share of the run, at its end, that the decay takes. By default all after the warm-up."
    )


@dataclass
class Generate:
    """The prompts that the model answers, greedily, at each evaluation."""

    prompts: list[Any] = key(
        [],
        APPLIED,
        "Strings, or lists of messages. If the run trains only on conversations, a string is a user's message.",
    )
    max_new_tokens: PositiveCount = key(64, APPLIED, "The most tokens in an answer.")


@dataclass
class Eval:
    """What to evaluate on, and when."""

    sets: dict[str, EvaluationSet] = key({}, APPLIED, "Sets by name. Each source's `validation` part is a set too.")
    every: PositiveCount | None = key(None, APPLIED, "Steps between evaluations. There is always one at the end.")
    at_start: bool = key(False, APPLIED, "Also evaluate before the first step.")
    max_samples: PositiveCount | None = key(None, APPLIED, "Rows of each set. By default all.")
    metrics: str | None = key(None, APPLIED, "A `module:function` that gives further metrics, as in `evaluate`.")
    generate: Generate = field(default_factory=Generate)


@dataclass
class Checkpointing:
    """When to save, and how to resume."""

    every: PositiveCount | None = key(None, APPLIED, "Steps between checkpoints. There is always one at the end.")
    every_minutes: PositiveAmount | None = key(30.0, APPLIED, "Minutes between checkpoints, or `null`.")
    keep: PositiveCount | None = key(
        3,
        APPLIED,
        "How many to keep; `null` keeps all. 1 keeps two, since no step has yet shown the newest to be good.",
    )
    background: bool = key(
        True, APPLIED, "Train on while a periodic save is written. It takes a copy of each rank's state in host memory."
    )
    request_file: str | None = key(
        None,
        APPLIED,
        "When rank 0 sees this file, the run saves and then removes it. By default `SAVE` in `output_dir`.",
    )
    on_mismatch: Literal["raise", "continue", "restart"] = key(
        "raise", APPLIED, "What a resume does if the data has changed: refuse, keep the position, or begin afresh."
    )
    best: str | None = key(None, APPLIED, "Also keep the best checkpoint by this metric, such as `held_out.loss`.")
    best_mode: Literal["min", "max"] = key("min", APPLIED, "Which way is better.")
    start_from: str | None = key(
        None, START, "Another run's `output_dir` or checkpoint, from which a new run takes its weights."
    )
    start_with_optimizer: bool = key(False, START, "Take its optimizer's state too.")


@dataclass
class Stop:
    """What makes the run save and end early."""

    signals: list[Signal] = key(["SIGTERM", "SIGINT", "SIGUSR1"], APPLIED, "Any of these signals, on any rank.")
    file: str | None = key(
        None,
        APPLIED,
        "This file, which is then removed. By default `STOP` in `output_dir`. Only rank 0 looks at a URL.",
    )
    after_minutes: PositiveAmount | None = key(None, APPLIED, "This much time, counted from when the model is ready.")
    patience: PositiveCount | None = key(
        None,
        APPLIED,
        "This many evaluations in a row in which `checkpoint.best` hasn't improved. The run is then finished.",
    )


@dataclass
class Config:
    """The whole file."""

    output_dir: str = key("", APPLIED, "The run's folder: a path, or an fsspec URL.")
    seed: Annotated[Count, Field(lt=2**63)] = key(
        0, REFUSED, "For fresh weights, the data's order, dropout and other draws in training."
    )
    model: Model = field(default_factory=Model)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    eval: Eval = field(default_factory=Eval)
    checkpoint: Checkpointing = field(default_factory=Checkpointing)
    stop: Stop = field(default_factory=Stop)
    deepspeed: dict[str, Any] = key(
        {},
        APPLIED,
        "DeepSpeed's own config, without the batch sizes. An `optimizer` or a `scheduler` here replaces the run's. A "
        "key that DeepSpeed doesn't read is refused.",
        inside={
            # The optimizer's type and its other parameters decide what state it has.
            "optimizer": REFUSED,
            **{f"optimizer.params.{name}": APPLIED for name in ("lr", "betas", "eps", "weight_decay")},
        },
    )
    python_path: list[str] = key(
        [],
        APPLIED,
        "More folders in which to look for a `module:function`, besides the YAML file's and the working directory.",
    )

    def __post_init__(self) -> None:
        # No key: `load_config` puts here, by path, the free-form sections as they are safe to store.
        self.sections_to_store: dict[tuple[str, ...], Any] = {}

    @property
    def has_default_objective(self) -> bool:
        """Whether `objective.type` is as by default, so that the settings can be checked without importing it."""
        return self.objective.type == ObjectiveConfig().type

    @property
    def regroups(self) -> bool:
        """Whether the training data or any evaluation set is regrouped, so that micro-batches differ in shape."""
        return self.data.regroup or any(spec.options.get("regroup") for spec in self.eval.sets.values())

    @property
    def checkpoint_interval(self) -> Any:
        """DeepSpeed's own `pipeline.activation_checkpoint_interval`, or 0."""
        section = self.deepspeed.get("pipeline")
        return section.get("activation_checkpoint_interval", 0) if isinstance(section, dict) else 0

    @property
    def passes(self) -> dict[str, float] | None:
        """For a mixture by epochs, the passes over each source in one of them. None for any other data."""
        sources = self.data.sources
        if all(spec.epochs is None for spec in sources.values()) and not (self.train.epochs and len(sources) > 1):
            return None
        return {name: 1.0 if spec.epochs is None else spec.epochs for name, spec in sources.items()}

    @property
    def is_mixture(self) -> bool:
        """Whether the data is several sources, or one with `epochs` of its own."""
        return len(self.data.sources) > 1 or self.passes is not None

    @property
    def why_no_zero_bubble(self) -> str | None:
        """The setting that rules that schedule out, as a sentence; or None."""
        zero = self.deepspeed.get("zero_optimization")
        if isinstance(zero, dict) and zero.get("stage") and zero.get("overlap_comm"):
            return "deepspeed.zero_optimization.overlap_comm would average gradients before they are complete"
        if self.model.compile:
            return "With model.compile a layer computes all its gradients at once"
        return None

    @property
    def corpora(self) -> dict[str, SourceConfig | EvaluationSet]:
        """Every corpus that the run reads, by its dotted path: the sources, and then the evaluation sets."""
        specs: dict[str, SourceConfig | EvaluationSet] = {
            **{f"data.sources.{name}": spec for name, spec in self.data.sources.items()},
            **{f"eval.sets.{name}": spec for name, spec in self.eval.sets.items()},
        }
        return {path: spec for path, spec in specs.items() if spec.factory is None}

    def has_metrics_function(self, set_name: str) -> bool:
        """Return True if a function of the user's gives an evaluation set metrics, whose names only it knows."""
        return bool(self.eval.metrics or (set_name in self.eval.sets and self.eval.sets[set_name].metrics))

    @property
    def evaluated_sets(self) -> list[str]:
        """The names of all that is evaluated: the sources that hold a part out, and then `eval.sets`."""
        return [*(name for name, spec in self.data.sources.items() if spec.validation), *self.eval.sets]
