# ruff: noqa: SLF001
"""Rules of transformers and peft that they offer only as a part of loading, saving or adapting a whole model.

`tests/models/test_stored_weights.py` fails when one of the names used here moves.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass
class Conversion:
    """How some stored tensors become some of a model's. Most often one becomes one, as it is.

    Attributes:
        targets: The model's names for the results.
        rule: transformers' `WeightConverter`, or None if only the name may differ.
        sources: The stored names in transformers' order, each with the pattern of the rule that it matches.
    """

    targets: list[str]
    rule: Any = None
    sources: dict[str, str | None] = field(default_factory=dict)

    def apply(self, model: PreTrainedModel, stored: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the model's tensors for the stored ones, which may be on the meta device to find the shapes."""
        if self.rule is None:
            (source,) = self.sources
            return dict.fromkeys(self.targets, stored[source])
        # A rule keeps the tensors that it is given.
        rule = copy.deepcopy(self.rule)
        for source, pattern in self.sources.items():
            rule.add_tensor(self.targets[0], source, pattern, stored[source])
        results = rule.convert(self.targets[0], model=model, config=model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


def plan_conversions(model: PreTrainedModel, stored_names: Iterable[str]) -> tuple[list[Conversion], dict[str, str]]:
    """Return the conversions that `from_pretrained` would apply to tensors of these names.

    Returns:
        The conversions; and for each stored name that the model has no place for, the name that it was looked for by.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    rule_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    expected = model.state_dict()
    conversions: dict[str, Conversion] = {}
    unexpected = {}
    # Experts are stacked in this order, in which 2 comes before 10.
    for stored_name in sorted(stored_names, key=dot_natural_key):
        name, pattern = rename_source_key(stored_name, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and stored_name in expected:
            name = stored_name
            pattern = None
        if name not in expected:
            unexpected[stored_name] = name
            continue
        if name not in conversions:
            rule = rule_of.get(pattern)
            conversions[name] = Conversion(_targets(name, rule, expected), rule)
        conversions[name].sources[stored_name] = pattern
    return list(conversions.values()), unexpected


def _targets(first: str, rule: Any, expected: Iterable[str]) -> list[str]:
    """Return the names of a rule's results, given the first. The others' names differ as its patterns do."""
    if rule is None or len(rule.target_patterns) == 1:
        return [first]
    names = [first.replace(rule.target_patterns[0], pattern) for pattern in rule.target_patterns]
    return [name for name in names if name in expected]


def not_ignored(model: PreTrainedModel, missing: Iterable[str], unexpected: Iterable[str]) -> tuple[set[str], set[str]]:
    """Return those of the missing and of the unexpected names that `from_pretrained` would report."""
    names = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    model._adjust_missing_and_unexpected_keys(names)
    return names.missing_keys, names.unexpected_keys


def as_stored(model: PreTrainedModel, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return some of a model's tensors in the form, and under the names, in which `save_pretrained` stores them."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def peft_refuses_target(model: PreTrainedModel, last_name: str) -> bool:
    """Return True if peft takes no LoRA on this model's modules of a name, as on those of some Mamba mixers."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, last_name)
    except ValueError:
        return True
    return False


def switch_adapters(layers: Iterable[Any], *, on: bool) -> None:
    """Turn peft's LoRA layers on or off. Their own method for that would also change which weights are trained."""
    for layer in layers:
        vars(layer)["_disable_adapters"] = not on
