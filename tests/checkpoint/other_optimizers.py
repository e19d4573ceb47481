"""Other people's optimizers, and stand-ins for kinds of optimizer that real projects write, each in an engine."""

import collections

import torch
from torch import nn
from toys import Block, make_engine


class Placeholder(torch.optim.Optimizer):
    """For a stage with nothing to train."""

    def __init__(self):
        self.param_groups = []
        self.state = collections.defaultdict(dict)

    def step(self, closure=None):
        return None

    def zero_grad(self, set_to_none=True):
        return None

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        return None


class Counting(torch.optim.SGD):
    """Counts its steps in an attribute, in an entry of its state dict, and in its state."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.05, momentum=0.9)
        self.calls = 0
        self.exported = collections.Counter()

    def step(self, closure=None):
        self.calls += 1
        self.exported["calls"] += 1
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["lr"] = 0.3 / (self.calls + self.exported["calls"] + self.state["calls"])
        super().step()

    def state_dict(self):
        return {**super().state_dict(), "exported": self.exported["calls"]}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.exported["calls"] = state_dict["exported"]


class Normalising(torch.optim.SGD):
    """Keeps a running norm of all its gradients in an attribute."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.05)
        self.norm = None

    def step(self, closure=None):
        gradients = [parameter.grad for group in self.param_groups for parameter in group["params"]]
        norm = torch.nn.utils.get_total_norm(gradients)
        self.norm = norm if self.norm is None else 0.9 * self.norm + 0.1 * norm
        for gradient in gradients:
            gradient /= self.norm
        super().step()


class WideMomentum(torch.optim.Optimizer):
    """Keeps fp32 momentum whatever the weights' dtype."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                momentum = self.state[parameter].setdefault("momentum", torch.zeros(parameter.shape))
                momentum.mul_(0.9).add_(parameter.grad)
                parameter.sub_(momentum, alpha=group["lr"])


class OneForEach(torch.optim.Optimizer):
    """An optimizer for each parameter, behind a state dict of its own making."""

    def __init__(self, parameters):
        self.inner = [torch.optim.AdamW([parameter], lr=0.01) for parameter in parameters]
        self.param_groups = [optimizer.param_groups[0] for optimizer in self.inner]

    def step(self, closure=None):
        for optimizer in self.inner:
            optimizer.step()

    def zero_grad(self, set_to_none=True):
        for optimizer in self.inner:
            optimizer.zero_grad()

    def state_dict(self):
        return {"inner": [optimizer.state_dict() for optimizer in self.inner]}

    def load_state_dict(self, state_dict):
        for optimizer, state in zip(self.inner, state_dict["inner"], strict=True):
            optimizer.load_state_dict(state)


def optimi_adamw(parameters):
    import optimi

    return optimi.AdamW(parameters, lr=0.01)


def prodigy(parameters):
    from prodigyopt import Prodigy

    return Prodigy(parameters, d0=1e-3)


def schedule_free(parameters):
    from schedulefree import AdamWScheduleFree

    return AdamWScheduleFree(parameters, lr=0.01, warmup_steps=3)


def eight_bit(parameters):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters, lr=0.01, min_8bit_size=16)


def deepspeed_muon(parameters):
    from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

    # Otherwise its update is compiled, which takes a minute.
    torch.compiler.set_stance("force_eager")
    for parameter in parameters:
        parameter.use_muon = parameter.ndim == 2
    matrices = {"params": [parameter for parameter in parameters if parameter.use_muon], "use_muon": True}
    others = {"params": [parameter for parameter in parameters if not parameter.use_muon], "use_muon": False}
    return MuonWithAuxAdam([matrices, others])


def adamw_or(placeholder):
    return lambda parameters: torch.optim.AdamW(parameters, lr=0.01) if parameters else placeholder()


OPTIMIZERS = {
    "optimi": optimi_adamw,
    "optimi in bf16": optimi_adamw,
    "prodigy": prodigy,
    "schedule-free": schedule_free,
    "schedule-free, saved in eval mode": schedule_free,
    "8-bit": eight_bit,
    "torch's muon": lambda parameters: torch.optim.Muon(parameters, lr=0.02),
    "deepspeed's muon": deepspeed_muon,
    "placeholder": adamw_or(Placeholder),
    "placeholder with a dummy": adamw_or(lambda: torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=0.0)),
    "counting": Counting,
    "normalising": Normalising,
    "wide momentum in bf16": WideMomentum,
    "one for each": OneForEach,
}


class Frozen(Block):
    """The engine sends a gradient back to every stage, so even this one's output must take one."""

    def __init__(self, index):
        super().__init__(index)
        self.requires_grad_(False)

    def forward(self, x):
        return super().forward(x).requires_grad_()


def layers_for(name):
    layers = [Block(index) for index in range(6)]
    if name.startswith("placeholder"):
        layers[:3] = [Frozen(index) for index in range(3)]
    for layer in layers:
        if name.endswith("in bf16"):
            # Cast by hand, because under DeepSpeed's own bf16 the optimizer sees fp32 masters.
            layer.bfloat16()
        if name == "torch's muon":
            layer.linear.bias.requires_grad = False
    return layers


def engine_with(name, stages, zero):
    """Its steps have 8 rows on any layout."""

    def optimizer(module):
        return OPTIMIZERS[name]([parameter for parameter in module.parameters() if parameter.requires_grad])

    def decay(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    replicas = torch.distributed.get_world_size() // stages
    return make_engine(
        stages,
        size=4,
        per_step=2 // replicas,
        layers=layers_for(name),
        optimizer=optimizer,
        scheduler=decay if name.startswith("placeholder") else None,
        config={"zero_optimization": {"stage": zero}},
    )
