"""The configurations that GPUs run: a small language model trained in one of them, and the same in plain torch."""

import itertools
import logging
from dataclasses import dataclass, field

import torch
from torch import nn

import ds_pipeline_data as dpd

# An odd number of blocks, so that the two stages have the tied table in flat buffers of different lengths.
VOCABULARY, WIDTH, LENGTH, BLOCKS = 23, 10, 5, 3
ROWS_IN_STEP, ROWS_IN_MICRO_BATCH = 12, 2
STEPS, SAVED_AFTER = 8, 4
ADAM = {"lr": 0.004, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.5}
# The gradients' norm is below this in ordinary steps, in which a wrong scale therefore shows.
MAX_NORM = 3.0
# By step, the weight in the loss of that step's last row. Steps with 100 are clipped, and those with 1e6 overflow fp16.
# The save falls where the loss scaler has used up its hysteresis, which it must remember.
HEAVY_ROWS = {2: 100.0, 4: 1e6, 5: 1e6, 7: 100.0}
OVERFLOWS = [4, 5]
MOMENTS = ("exp_avg", "exp_avg_sq")
TABLE = "tied_modules.table.weight"
FP16 = {"enabled": True, "initial_scale_power": 7, "loss_scale_window": 2, "hysteresis": 2}


@dataclass(frozen=True)
class Case:
    precision: str = "fp32"
    zero: int = 0
    fp32_accumulation: bool = False
    offload: bool = False
    # "torch": the user's own. "config": DeepSpeed builds torch's. "compiled": it builds FusedAdam or DeepSpeedCPUAdam.
    optimizer: str = "torch"
    tied: bool = True
    checkpointing: bool = False
    zero_bubble: bool = False
    # What lies outside the product.
    stages: int = 2
    dual: bool = False
    frozen_embedding: bool = False
    more_config: dict = field(default_factory=dict, hash=False)

    @property
    def row(self):
        """The four settings that decide which of DeepSpeed's optimizer wrappers runs, and how."""
        return self.precision, self.zero, self.fp32_accumulation, self.offload

    def __str__(self):
        flags = [name for name, value in vars(self).items() if value is True]
        return "-".join([self.precision, f"zero{self.zero}", self.optimizer, *flags, *self.more_config])

    def config(self, replicas):
        config = {
            "train_micro_batch_size_per_gpu": ROWS_IN_MICRO_BATCH,
            "gradient_accumulation_steps": ROWS_IN_STEP // ROWS_IN_MICRO_BATCH // replicas,
            "gradient_clipping": MAX_NORM,
            "zero_optimization": {"stage": self.zero},
        }
        if self.precision != "fp32":
            config[self.precision] = FP16 if self.precision == "fp16" else {"enabled": True}
        if self.fp32_accumulation:
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        if self.offload:
            config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
            config["zero_force_ds_cpu_optimizer"] = False
        if self.optimizer != "torch":
            config["optimizer"] = {"type": "AdamW", "params": {**ADAM, "torch_adam": self.optimizer == "config"}}
        for section, settings in self.more_config.items():
            config[section] = {**config.get(section, {}), **settings}
        return config


def whole_product():
    both = (False, True)
    axes = [("fp32", "bf16", "fp16"), (0, 1), both, both, ("torch", "config", "compiled"), both, both, both]
    cases = [Case(*values) for values in itertools.product(*axes)]
    # fp32 accumulates in fp32 anyway.
    return [case for case in cases if not (case.precision == "fp32" and case.fp32_accumulation)]


# The model and its data


def drawn(seed, *shape):
    """Values that bf16 and fp16 both hold exactly, so that all precisions start from the same weights."""
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 24).round().clamp(-127, 127) / 128


class Table(nn.Embedding):
    def __init__(self, seed):
        super().__init__(VOCABULARY, WIDTH)
        self.weight.data = drawn(seed, VOCABULARY, WIDTH) * 2


class Block(nn.Linear):
    def __init__(self, seed):
        super().__init__(WIDTH, WIDTH)
        self.weight.data = drawn(seed, WIDTH, WIDTH)
        self.bias.data = drawn(seed + 100, WIDTH)

    def forward(self, hidden):
        return hidden + torch.tanh(super().forward(hidden))


def as_head(table, hidden):
    return hidden @ table.weight.T


class Head(Table):
    forward = as_head


def weighted_loss(logits, labels):
    targets, weights = labels
    losses = nn.functional.cross_entropy(logits.float().transpose(1, 2), targets, reduction="none")
    return (losses.mean(1) * weights).mean()


def rows():
    tokens = torch.randint(VOCABULARY, (STEPS * ROWS_IN_STEP, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    weights = torch.ones(len(tokens))
    for step, weight in HEAVY_ROWS.items():
        weights[step * ROWS_IN_STEP - 1] = weight
    return torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:], weights)


def two_groups(parameters):
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.ndim > 1]
    biases = [parameter for parameter in trained if parameter.ndim == 1]
    return [{"params": matrices}, {"params": biases, "weight_decay": 0.0}]


# Plain torch


def train_plainly(tied, frozen_embedding, skipped_steps):
    """One process in fp32, with each step as one batch. Its tensors have the names that the engine gives them."""
    table = Table(0).requires_grad_(not frozen_embedding)
    head = table if tied else Table(50)
    blocks = [Block(index) for index in range(1, BLOCKS + 1)]
    named = {TABLE: table.weight}
    if not tied:
        named = {"0.weight": table.weight, f"{BLOCKS + 1}.weight": head.weight}
    for index, block in enumerate(blocks, 1):
        named |= {f"{index}.weight": block.weight, f"{index}.bias": block.bias}
    start = {name: parameter.detach().clone() for name, parameter in named.items()}
    optimizer = torch.optim.AdamW(two_groups(named.values()), **ADAM)
    losses, norms = [], {}
    for step, (inputs, *labels) in enumerate(torch.utils.data.DataLoader(rows(), ROWS_IN_STEP), 1):
        loss = weighted_loss(nn.Sequential(table, *blocks)(inputs) @ head.weight.T, labels)
        losses.append(loss.item())
        if step not in skipped_steps:
            optimizer.zero_grad()
            loss.backward()
            norms[step] = nn.utils.clip_grad_norm_(named.values(), MAX_NORM).item()
            optimizer.step()
    state = {
        name: {"master": parameter.detach(), **optimizer.state[parameter]}
        for name, parameter in named.items()
        if parameter.requires_grad
    }
    return {"losses": losses, "norms": norms, "start": start, "state": state}


def distances(case, ranks):
    """How far the engine is from plain torch, as shares: the worst over all steps, or over all ranks' tensors."""
    plain = train_plainly(case.tied, case.frozen_embedding, OVERFLOWS if case.precision == "fp16" else [])
    assert {name for rank in ranks for name in rank["state"]} == set(plain["state"])
    found = {"loss": [], "moments": [], "update": []}
    for rank in ranks:
        found["loss"] += [
            abs(step["loss"] / loss - 1) for step, loss in zip(rank["whole"], plain["losses"], strict=True)
        ]
        for name, state in rank["state"].items():
            start = plain["start"][name].flatten()
            own = {key: torch.tensor(values) for key, values in state.items()}
            right = {key: value.flatten() for key, value in plain["state"][name].items()}
            found["moments"] += [(own[key] - right[key]).norm() / right[key].norm() for key in MOMENTS]
            found["update"].append((own["master"] - right["master"]).norm() / (right["master"] - start).norm())
    # Unlike Python's, torch's maximum passes a NaN on.
    return {kind: torch.tensor(values).max().item() for kind, values in found.items()}


# The real engine


def allow_fp16():
    """DeepSpeed refuses fp16 on most CPUs, though torch computes in it."""
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    if accelerator.device_name() != "cpu":
        return
    accelerator.is_fp16_supported = lambda: True
    accelerator.supported_dtypes = lambda: [torch.float, torch.bfloat16, torch.half]


def build(case):
    import deepspeed
    from deepspeed import pipe

    allow_fp16()
    ends = [pipe.LayerSpec(Table, 0), pipe.LayerSpec(Head, 50)]
    if case.tied:
        ends = [pipe.TiedLayerSpec("table", Table, 0), pipe.TiedLayerSpec("table", Table, 0, forward_fn=as_head)]
    blocks = [pipe.LayerSpec(Block, index) for index in range(1, BLOCKS + 1)]
    kind = pipe.DualPipeVModule if case.dual else pipe.PipelineModule
    with torch.no_grad():
        module = kind(
            [ends[0], *blocks, ends[1]],
            case.stages,
            loss_fn=weighted_loss,
            partition_method="uniform",
            activation_checkpoint_interval=int(case.checkpointing),
        )
    if case.frozen_embedding:
        module.tied_modules.requires_grad_(False)
    groups = two_groups(module.parameters())
    optimizer = torch.optim.AdamW(groups, **ADAM) if case.optimizer == "torch" else None
    config = case.config(torch.distributed.get_world_size() // case.stages)
    return deepspeed.initialize(model=module, optimizer=optimizer, model_parameters=groups, config=config)[0]


def wrap(engine, zero_bubble=False):
    schedule = "zero_bubble" if zero_bubble else "1f1b"
    return dpd.wrap(rows(), engine, inputs=0, labels=(1, 2), shuffle=False, pipeline_schedule=schedule)


def loss_scale(engine):
    scaler = getattr(engine.optimizer, "loss_scaler", None) or getattr(engine.optimizer, "loss_scale_config", None)
    return getattr(scaler, "cur_scale", None)


def take_steps(engine, data, last):
    """After each step: its loss, the skipped steps so far, the loss scale, and this rank's weights."""
    trace = []
    for _ in data.steps(max_steps=last):
        loss = engine.train_batch(data).item()
        weights = {name: parameter.tolist() for name, parameter in engine.module.named_parameters()}
        trace.append({"loss": loss, "skipped": engine.skipped_steps, "scale": loss_scale(engine), "weights": weights})
    return trace


def optimizer_state(engine):
    """The master weights and Adam's moments by parameter name, through DeepSpeed alone."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    wrapper = engine.optimizer

    def of_slot(slot):
        return {"master": slot, **{key: engine.basic_optimizer.state[slot][key] for key in MOMENTS}}

    found = {}
    if hasattr(wrapper, "fp16_groups") and hasattr(wrapper, "fp32_groups_flat"):
        for group, flat in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):
            parts = {key: value.split([held.numel() for held in group]) for key, value in of_slot(flat).items()}
            found |= {held: {key: parts[key][index] for key in parts} for index, held in enumerate(group)}
    elif hasattr(wrapper, "fp16_groups"):
        pairs = zip(itertools.chain(*wrapper.fp16_groups), itertools.chain(*wrapper.fp32_groups), strict=True)
        found = {parameter: of_slot(master) for parameter, master in pairs}
    else:
        if wrapper is not engine.basic_optimizer:
            # ZeRO has linked the state once it had stepped the first group, when the second had none yet.
            wrapper._hp_optimizer_states_linked = False
            wrapper._lazy_init_hp_params_optimizer_state()
        for parameter in engine.module.parameters():
            if parameter.requires_grad and wrapper is engine.basic_optimizer:
                found[parameter] = of_slot(parameter)
            elif parameter.requires_grad:
                found[parameter] = {key: safe_get_full_optimizer_state(parameter, key) for key in MOMENTS}
                found[parameter]["master"] = safe_get_full_fp32_param(parameter)
    return {
        name: {key: value.flatten().tolist() for key, value in found[parameter].items()}
        for name, parameter in engine.module.named_parameters()
        if parameter in found
    }


class Warnings(logging.Handler):
    """While it is entered, it keeps the library's warnings in `texts`."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.texts = []

    def emit(self, record):
        self.texts.append(record.getMessage())

    def __enter__(self):
        logging.getLogger("ds_pipeline_data").addHandler(self)
        return self.texts

    def __exit__(self, *_):
        logging.getLogger("ds_pipeline_data").removeHandler(self)


def run_case(case, folder, wait):
    """A whole run that saves on its way, and a new engine that goes on from that save."""
    try:
        engine = build(case)
    except NotImplementedError as error:
        return {"refusal": str(error)}
    with Warnings() as warnings:
        with wrap(engine, case.zero_bubble) as data:
            whole = take_steps(engine, data, SAVED_AFTER)
            data.save_checkpoint(folder, wait=wait)
            whole += take_steps(engine, data, STEPS)
        state = optimizer_state(engine)
        engine = build(case)
        with wrap(engine, case.zero_bubble) as data:
            data.load_checkpoint(folder)
            resumed = take_steps(engine, data, STEPS)
    return {
        "whole": whole,
        "state": state,
        "resumed": resumed,
        "resumed state": optimizer_state(engine),
        "optimizer": type(engine.basic_optimizer).__name__,
        "wrapper": "none" if engine.optimizer is engine.basic_optimizer else type(engine.optimizer).__name__,
        "warnings": warnings,
        "devices": {parameter.device.type for parameter in engine.module.parameters()},
    }


def run_cases(cases, root):
    """On every rank of a launch. Every other case saves in the background."""
    return [run_case(case, root / str(number), wait=number % 2 == 0) for number, case in enumerate(cases)]
