"""LoRA for a model that no rank holds whole.

peft adapts a copy of the whole model that has no weights, and so decides by its own rules which modules get adapters,
what is trained and how it is saved. A rank then has peft adapt just those modules, one by one, as it builds them.

Tensors have peft's names, but for `modules_to_save`: these are trained in place, with no frozen copy beside them.
"""

from __future__ import annotations

import copy
import dataclasses
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...errors import DataError
from ...order.keys import key
from ..split.skeleton import Skeleton
from ..split.weightless import weightless
from .adapter_files import AdapterFiles
from .extras import import_extra
from .lora_settings import SCALE_SETTINGS, given_settings, lora_config
from .quantization import is_transposed
from .targets import default_targets, excluding_towers, expert_weights, is_bypassed, linear_layers, shortest_targets

_ADAPTER = "default"
# What peft's model and its files put before the names of the base model.
_PEFT_PREFIX = "base_model.model."
_TRAINED_ROWS = "trainable_tokens_delta"
# peft lists both in every classifier's `modules_to_save`, though a model has only one.
_PEFT_CLASSIFIER_HEADS = ("classifier", "score")


def base_name(name: str) -> str:
    """Return the base model's name for a tensor, without the wrappers that LoRA has put around its module."""
    return re.sub(r"\.(base_layer|token_adapter)(?=\.)", "", name)


class LoraPlan:
    """Where a model's adapters go. It holds no weights, and is the same on every rank.

    Args:
        skeleton: The model.
        lora: Settings of peft's `LoraConfig`, or one.
        adapter: The folder or hub name of an adapter to start from.

    Attributes:
        config: The `LoraConfig`, as it is to be saved.
        shapes: The shapes of the adapted model's tensors, by name. A tied weight is there under both its names.
        parameter_names: The names of those that are parameters.
        trained: The names of those that peft trains.
        file_keys: For each key of the adapter's file, the name of its tensor. A tied one goes by the embedding's.

    Raises:
        DataError: If a setting can't be used on this model, or the adapter doesn't fit it.
    """

    def __init__(self, skeleton: Skeleton, lora: Any, adapter: str | None) -> None:
        self._skeleton = skeleton
        self._start = None if adapter is None else AdapterFiles(adapter)
        self.config = lora_config(lora, self._start)
        self._fit_task_to_head()
        self._use_own_names_for_rows()
        self._peft = import_extra("peft", "model.lora")
        # By module: the rank and alpha of its adapter; and the rows of its weight that are trained.
        self._targets: dict[str, tuple[int, float]] = {}
        self._rows: dict[str, list[int]] = {}
        # By module, and then by the name of a bare parameter such as its experts': the rank and alpha. Innermost first.
        self._parameter_targets: dict[str, dict[str, tuple[int, float]]] = {}
        self.shapes: dict[str, list[int]] = {}
        self.parameter_names: list[str] = []
        self.trained: set[str] = set()
        self.file_keys: dict[str, str] = {}

        whole = self._adapt_whole_model()
        self._tie_saved_ends(whole)
        self._find_modules(whole.get_base_model())
        self._check_all_are_found(given_settings(lora), whole.peft_config[_ADAPTER].target_modules)
        self._find_tensors(whole)
        self._check_places()
        if self._start is not None:
            self._check_start(self._start)

    # Planning

    def _fit_task_to_head(self) -> None:
        """Have peft train and save a score head whole, as it does a classifier's."""
        config = self.config
        if self._skeleton.scores:
            config.task_type = "SEQ_CLS"
            others = [name for name in config.modules_to_save or [] if name not in _PEFT_CLASSIFIER_HEADS]
            config.modules_to_save = list(dict.fromkeys([*others, self._skeleton.head_name]))
        elif config.task_type == "SEQ_CLS":
            raise DataError(
                "the task_type of model.lora or model.adapter is SEQ_CLS, but this is a language model. Use CAUSAL_LM; "
                "or, for a reward model, set objective.type=reward."
            )

    def _use_own_names_for_rows(self) -> None:
        """Let `trainable_token_indices` name a multimodal model's embedding and head as its text model does."""
        rows = self.config.trainable_token_indices
        if isinstance(rows, dict):
            ends = {
                self._skeleton.text_name(end): end for end in (self._skeleton.embedding_name, self._skeleton.head_name)
            }
            self.config.trainable_token_indices = {ends.get(name, name): indices for name, indices in rows.items()}

    def _adapt_whole_model(self) -> Any:
        config = self.config
        skeleton = self._skeleton
        linear = linear_layers(skeleton)
        if config.target_modules is None:
            config.target_modules = shortest_targets(skeleton, default_targets(skeleton))
        config.fan_in_fan_out = any(map(is_transposed, linear.values()))
        config.base_model_name_or_path = skeleton.model.config.name_or_path or None
        in_towers = [name for name, _ in skeleton.model.named_modules() if skeleton.in_tower(name)]
        if in_towers and (
            config.target_modules == "all-linear"
            or any(self._peft.tuners.tuners_utils.check_target_module_exists(config, name) for name in in_towers)
        ):
            # A tower's layers have the same short names as the decoder's, and text would never train their adapters.
            config.exclude_modules = excluding_towers(skeleton, config.exclude_modules)
        with torch.device("cpu"), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            model = weightless(copy.deepcopy(skeleton.model.config))
            warnings.simplefilter("ignore")
            # peft only warns of a pattern that it ignores.
            warnings.filterwarnings("error", ".*(did not match any|no modules were excluded|no parameter was matched)")
            try:
                return self._peft.get_peft_model(model, copy.deepcopy(config), low_cpu_mem_usage=True)
            except Exception as error:
                leaves = sorted({name.rpartition(".")[2] for name in linear})
                experts = f", and whose experts are the target_parameters {self._experts()}" if self._experts() else ""
                raise DataError(
                    f"model.lora: peft can't apply these settings to {model.config.model_type}, whose linear layers "
                    f"are {leaves}{experts}. {str(error)[:400]}"
                ) from None

    def _experts(self) -> list[str]:
        """Return the endings of the names of the experts' weights."""
        return sorted({".".join(name.split(".")[-2:]) for name in expert_weights(self._skeleton)})

    def _tie_saved_ends(self, whole: Any) -> None:
        """Tie peft's copies of the embedding and the head. Without weights, `ensure_weight_tying` loses the tie."""
        if not getattr(whole.peft_config[_ADAPTER], "modules_to_tie", None):
            return
        model = whole.get_base_model()
        embedding = model.get_submodule(f"{self._skeleton.embedding_name}.modules_to_save.{_ADAPTER}")
        model.get_submodule(f"{self._skeleton.head_name}.modules_to_save.{_ADAPTER}").weight = embedding.weight

    def _check_all_are_found(self, given: dict[str, Any], kept_modules: Any) -> None:
        """Raise `DataError` for a target or a layer that doesn't exist. peft is content if any one matches.

        `kept_modules` are the target modules that peft hasn't taken for older names of the experts' weights.
        """
        adapted = [f".{name}.{weight}" for name, weights in self._parameter_targets.items() for weight in weights]
        for target in given.get("target_parameters") or []:
            if not any(name.endswith(f".{target}") for name in adapted):
                raise DataError(
                    f"model.lora.target_parameters has {target!r}, and no parameter's name ends so. The experts' "
                    f"weights are {self._experts() or 'none'}. Correct it, or leave it out."
                )
        modules = self._skeleton.model.named_modules(remove_duplicate=False)
        names = [name for name, _ in modules if not self._skeleton.in_tower(name)]
        targets = given.get("target_modules") or []
        for target in [] if isinstance(targets, str) else targets:
            means_experts = self._parameter_targets and target not in kept_modules
            if not means_experts and not any(f".{name}".endswith(f".{target}") for name in names):
                found = sorted({name.rpartition(".")[2] for name in self._targets})
                raise DataError(
                    f"model.lora.target_modules has {target!r}, and no module's name ends so; only {found} are found. "
                    "Correct it; or leave out target_modules, to adapt every linear layer of the decoder."
                )
        layers = given.get("layers_to_transform") or []
        count = self._skeleton.layer_count
        if not all(0 <= layer < count for layer in ([layers] if isinstance(layers, int) else layers)):
            raise DataError(f"model.lora.layers_to_transform is {layers}. Use layers from 0 to {count - 1}.")

    def _find_modules(self, model: nn.Module) -> None:
        saved_whole = []
        for name, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, self._peft.tuners.lora.LoraLayer):
                size = (module.r[_ADAPTER], module.lora_alpha[_ADAPTER])
                if isinstance(module, self._peft.tuners.lora.ParamWrapper):
                    # peft puts one wrapper around another for each of a module's parameters.
                    inner = self._parameter_targets.get(base_name(f"{name}.")[:-1], {})
                    self._parameter_targets[base_name(f"{name}.")[:-1]] = {module.parameter_name: size, **inner}
                else:
                    self._targets[name] = size
            elif isinstance(module, self._peft.utils.TrainableTokensWrapper):
                self._rows[name] = list(module.token_adapter.token_indices[_ADAPTER])
            elif isinstance(module, self._peft.utils.ModulesToSaveWrapper):
                saved_whole.append(name)
        for wanted in self.config.modules_to_save or []:
            if not any(name.endswith(wanted) for name in saved_whole):
                raise DataError(f"model.lora.modules_to_save has {wanted!r}, and no module's name ends so. Remove it.")

    def _find_tensors(self, whole: Any) -> None:
        state = whole.state_dict(keep_vars=True)
        # By a tensor's id, its first name.
        names: dict[int, str] = {}
        for peft_name, tensor in state.items():
            if ".original_module." in peft_name or ".tied_adapter." in peft_name:
                continue
            name = peft_name.removeprefix(_PEFT_PREFIX).replace(f".modules_to_save.{_ADAPTER}.", ".")
            names.setdefault(id(tensor), name)
            self.shapes[name] = list(tensor.shape)
            if isinstance(tensor, nn.Parameter):
                self.parameter_names.append(name)
            if tensor.requires_grad:
                self.trained.add(name)
        saved = self._peft.get_peft_model_state_dict(whole, state, save_embedding_layers=False)
        self.file_keys = {file_key: names[id(tensor)] for file_key, tensor in saved.items() if id(tensor) in names}
        unsaved = sorted(self.trained.intersection(names.values()) - set(self.file_keys.values()))
        if unsaved:
            raise DataError(
                f"model.lora.bias is {self.config.bias!r}, with which peft trains {unsaved[0]} but doesn't save it. "
                "Use another."
            )

    def _check_places(self) -> None:
        skeleton = self._skeleton
        ends = (skeleton.embedding_name, skeleton.head_name)
        untrained = sorted(name for name in self.trained if skeleton.in_tower(name))
        if untrained:
            raise DataError(
                f"model.lora reaches {untrained[0]}, which text never runs through, so it would never be trained. Name "
                "only parts of the text model."
            )
        for name in [*self._targets, *self._parameter_targets]:
            if name in ends and (skeleton.tied or name in self._rows):
                raise DataError(
                    f"model.lora.target_modules reaches {name}, whose weight is tied or has trained rows, so that its "
                    "adapter couldn't be merged. Take it out, and to train it use modules_to_save."
                )
            if name not in ends and not name.startswith(f"{skeleton.layers_name}."):
                raise DataError(
                    f"model.lora.target_modules reaches {name}, which lies outside the decoder layers. Leave out "
                    "target_modules, or add it to exclude_modules; to train it, use modules_to_save."
                )
        for name, rows in self._rows.items():
            if name not in ends:
                raise DataError(f"model.lora.trainable_token_indices names {name}. Name only {' or '.join(ends)}.")
            count = len(skeleton.model.get_parameter(f"{name}.weight"))
            if not all(0 <= row < count for row in rows):
                raise DataError(
                    f"trainable_token_indices of model.lora or model.adapter has {rows}. Use ids from 0 to "
                    f"{count - 1}; or, if they are added tokens, add them in this run too."
                )
        if skeleton.tied:
            self._check_still_tied()

    def _check_still_tied(self) -> None:
        """Raise `DataError` if the settings would untie the embedding and the head, which one layer serves as."""
        embedding = self._skeleton.embedding_name
        head = self._skeleton.head_name
        if self._rows.get(embedding) != self._rows.get(head):
            raise DataError(
                f"model.lora.trainable_token_indices differs for {embedding} and {head}, which are tied. Give one list."
            )
        trained_ends = {f"{embedding}.weight", f"{head}.weight"} & self.trained
        if trained_ends and (len(trained_ends) == 1 or f"{head}.weight" in self.file_keys.values()):
            raise DataError(
                f"model.lora.modules_to_save would untie {embedding} and {head}, which share a weight. Name both "
                "there, and set model.lora.ensure_weight_tying=true."
            )

    def _check_start(self, start: AdapterFiles) -> None:
        remedy = "Use it with the base, the added tokens and the model.lora that it was trained with."
        self._match_text_model(start)
        self._drop_towers(start)
        for file_key, shape in start.shapes.items():
            if file_key not in self.file_keys:
                # peft adds the base's embedding and head to the file if they were resized or adapted.
                name = file_key.removeprefix(_PEFT_PREFIX).replace(".original_module.", ".")
                if name not in self.shapes:
                    raise DataError(f"model.adapter {start.name} has {file_key}, and this model doesn't. {remedy}")
                if ".original_module." in file_key or ".modules_to_save." in file_key:
                    continue
                self.file_keys[file_key] = self._first_name(name)
            expected = self.shapes[self.file_keys[file_key]]
            if shape != expected:
                raise DataError(f"model.adapter {start.name} has {file_key} as {shape}, not {expected}. {remedy}")
        found = {name for file_key, name in self.file_keys.items() if file_key in start.shapes}
        for file_key, name in self.file_keys.items():
            # Rows that the adapter didn't train start as the base has them, and so does a score head.
            is_score_head = self._skeleton.scores and name.startswith(f"{self._skeleton.head_name}.")
            if name not in found and _TRAINED_ROWS not in name and not is_score_head:
                raise DataError(f"model.adapter {start.name} lacks {file_key}. {remedy}")

    def _match_text_model(self, start: AdapterFiles) -> None:
        """Have an adapter that was trained on a multimodal model's text model alone go by this model's names."""
        own_names = {self._skeleton.text_name(name): name for name, _ in self._skeleton.model.named_modules()}

        def own_key(file_key: str) -> str:
            module = file_key.removeprefix(_PEFT_PREFIX)
            while module and module not in own_names:
                module = module.rpartition(".")[0]
            if file_key in self.file_keys or module in ("", "model"):
                return file_key
            return file_key.replace(_PEFT_PREFIX + module, _PEFT_PREFIX + own_names[module], 1)

        start.rename(own_key)

    def _drop_towers(self, start: AdapterFiles) -> None:
        """Leave out the adapters that peft has put on a tower, if they do nothing, as after training on text."""
        for file_key in [name for name in start.shapes if self._skeleton.in_tower(name.removeprefix(_PEFT_PREFIX))]:
            if re.search(r"\.lora_(embedding_)?B\b", file_key) and start.read(file_key).any():
                raise DataError(
                    f"model.adapter {start.name} has trained {file_key}, in a part that text never runs through, and "
                    "an export would lose it. Merge the adapter with peft, give the result as model.name, and train "
                    "a new one."
                )
            del start.shapes[file_key]

    def _first_name(self, name: str) -> str:
        head = self._skeleton.head_name
        if self._skeleton.tied and name.startswith(f"{head}."):
            return self._skeleton.embedding_name + name.removeprefix(head)
        return name

    def bypassed_targets(self) -> list[str]:
        """Return the adapted layers whose weight the model may use directly, so that their adapters do nothing."""
        return [name for name in self._targets if is_bypassed(self._skeleton, name)]

    def checkpoint_settings(self) -> dict[str, Any]:
        """Return the settings that decide what the trained tensors mean, and that no name or shape shows."""
        rows = {self._skeleton.text_name(name): indices for name, indices in self._rows.items()}
        scale = {setting: getattr(self.config, setting) for setting in SCALE_SETTINGS}
        return {**scale, "trainable_token_indices": rows}

    def check_mergeable(self) -> None:
        """Raise `DataError` if the unsplit model has no place for a part of the adapters."""
        if not self.config.lora_bias:
            return
        for name in self._targets:
            if getattr(self._skeleton.model.get_submodule(name), "bias", None) is None:
                raise DataError(
                    f"the adapters were trained with lora_bias=true, and {name} has no bias to add theirs to. Export "
                    "the adapter alone: leave out --merge (merge=True)."
                )

    def keys_for(self, saved_names: Iterable[str]) -> dict[str, str]:
        """Return `file_keys`, plus keys for an embedding or a head that a checkpoint has from its first adapter."""
        ends = (f"{self._skeleton.embedding_name}.", f"{self._skeleton.head_name}.")
        others = set(saved_names).intersection(self.parameter_names).difference(self.file_keys.values())
        return self.file_keys | {_PEFT_PREFIX + name: name for name in sorted(others) if name.startswith(ends)}

    # One module at a time

    def adapts(self, name: str) -> bool:
        """Return True if the module `name` itself gets an adapter, or has rows that are trained."""
        return name in self._targets or name in self._rows or name in self._parameter_targets

    def adapt(self, name: str, module: nn.Module, seed: int) -> nn.Module:
        """Add new adapters to the model's module `name`, which has its weights. Returns it, or what wraps it.

        Each adapter is seeded by its own name, so it starts the same on any layout.
        """
        for inner_name, inner in list(module.named_modules(prefix=name)):
            if inner_name in self._targets:
                with _seeded(key(seed, "adapter", inner_name)):
                    adapted = self._with_adapter(inner, *self._targets[inner_name])
            elif inner_name in self._parameter_targets:
                adapted = inner
                for weight, (rank, alpha) in self._parameter_targets[inner_name].items():
                    with _seeded(key(seed, "adapter", f"{inner_name}.{weight}")):
                        wrapper = self._peft.tuners.lora.ParamWrapper
                        adapted = wrapper(adapted, _ADAPTER, weight, self.config, r=rank, lora_alpha=alpha)
            elif inner_name in self._rows:
                adapted = self._peft.utils.TrainableTokensWrapper(inner, _ADAPTER, token_indices=self._rows[inner_name])
            else:
                continue
            if inner is module:
                return adapted
            module.set_submodule(inner_name.removeprefix(f"{name}."), adapted)
        return module

    def _with_adapter(self, target: Any, rank: int, alpha: float) -> nn.Module:
        config = dataclasses.replace(
            self.config,
            target_modules=["target"],
            r=rank,
            lora_alpha=alpha,
            fan_in_fan_out=is_transposed(target),
            # The plan has settled all that these choose.
            exclude_modules=None,
            target_parameters=None,
            layers_to_transform=None,
            layers_pattern=None,
            rank_pattern={},
            alpha_pattern={},
            modules_to_save=None,
            trainable_token_indices=None,
            ensure_weight_tying=False,
        )
        holder: Any = nn.ModuleDict({"target": target})
        # peft asks the model, and not the layer, whether to use its layers for bitsandbytes.
        holder.is_loaded_in_4bit = target.weight.dtype == torch.uint8
        holder.is_loaded_in_8bit = target.weight.dtype == torch.int8
        return self._peft.inject_adapter_in_model(config, holder, _ADAPTER)["target"]

    def starting_tensors(self, name: str) -> dict[str, torch.Tensor]:
        """Return the initial adapter's tensors for the module `name`, by their names within that module."""
        if self._start is None:
            return {}
        return {
            tensor_name.removeprefix(f"{name}."): self._start.read(file_key)
            for file_key, tensor_name in self.file_keys.items()
            if tensor_name.startswith(f"{name}.") and file_key in self._start.shapes
        }


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Make the CPU the default device and seed it, so that peft draws the same adapter on any accelerator."""
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
