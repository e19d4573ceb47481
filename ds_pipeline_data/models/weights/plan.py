"""Matching a pretrained model's stored tensors with the model's own, and refusing all that doesn't match."""

import copy
import re
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch

from ...errors import DataError
from ..split.skeleton import Skeleton
from ..split.weightless import Parts, is_within, on_meta_device
from ..upstream import Conversion, not_ignored, plan_conversions
from .files import WeightFiles

# What quantisers store beside a weight, or in its place.
_QUANTISER_TENSOR = re.compile(
    r"(\.scales?|(weight|input)_scale|_scales|scale_inv|qweight|qzeros|absmax|quant_map|SCB|_packed|_blocks)$"
)
# Masks and tables that older releases of transformers stored, and that a model now computes.
_COMPUTED_TENSOR = re.compile(r"\.(masked_bias|causal_mask|inv_freq|attn\.bias|attention\.bias)$")
# Whole parts of a larger model that next-token prediction on text doesn't use: other heads, and other senses.
_OTHER_PART = re.compile(
    r"^(model\.)?(v_head|value_head|score|classifier|multiple_choice_head|mtp|visual|vision_model|vision_tower"
    r"|audio_tower|embed_vision|embed_audio|multi_modal_projector|mm_projector)\."
)
_NAMES_SHOWN = 4


def vocabulary_tensors(skeleton: Skeleton) -> list[str]:
    """Return the names of the tensors that have a row for each token."""
    of_head = [] if skeleton.scores else [f"{skeleton.head_name}.weight", f"{skeleton.head_name}.bias"]
    return [f"{skeleton.embedding_name}.weight", *of_head, *(f"{table}.weight" for table in skeleton.token_tables)]


class WeightPlan:
    """The source of each of a model's tensors. The stored names are checked at once, and no further file is opened.

    Attributes:
        files: The stored weights.
        conversion_of: By the model's name for a tensor, how it is made. One that needn't be stored may have no entry.
        expected: The model's tensors by their names, with its parameters on the meta device.
        warnings: What is left out or made up, in words.

    Raises:
        DataError: If the model is quantised, or a tensor is missing, unexpected or stored twice.
    """

    def __init__(self, skeleton: Skeleton, files: WeightFiles | str) -> None:
        self.files = WeightFiles(files) if isinstance(files, str) else files
        self.warnings: list[str] = []
        self._skeleton = skeleton
        self.expected = skeleton.model.state_dict()
        conversions, unexpected = plan_conversions(skeleton.model, self.files.file_of)
        self.conversion_of = {target: conversion for conversion in conversions for target in conversion.targets}
        # The head's own copy of a weight that is tied to the embedding, if both are stored.
        self._second_copy: Conversion | None = None
        if skeleton.tied:
            self._share_tied_weight()

        self._refuse_quantised(unexpected)
        # Training needs nothing of a tower, so one that isn't stored just stays out of the export too.
        absent = [name for name in self.expected if name not in self.conversion_of and not skeleton.in_tower(name)]
        if skeleton.scores:
            # A reward model usually begins as a language model, whose head makes way for a new one.
            absent = [name for name in absent if not is_within(name, skeleton.head_name)]
            unexpected = self._without_language_head(unexpected)
        missing, reported = not_ignored(skeleton.model, absent, unexpected.values())
        self._check_missing(absent, missing, unexpected)
        self._check_unexpected({stored: name for stored, name in unexpected.items() if name in reported})
        for conversion in conversions:
            self._check_sources(conversion)

    def check_tensors(self, names: Collection[str], may_resize: bool) -> None:
        """Open the files that these tensors of the model come from, and check the shapes and dtypes in their headers.

        With `may_resize`, the embedding and the head may be stored with another number of rows.
        """
        for name in names:
            if name in self.conversion_of:
                self._check_tensor(name, self.conversion_of[name], may_resize)
        head = f"{self._skeleton.head_name}.weight"
        # Only the head's stage compares, so that no other needs the second copy's file.
        if self._second_copy is not None and head in names:
            self._check_tensor(head, self._second_copy, may_resize)
            # One row is enough to tell weights that were trained apart.
            if not torch.equal(self._first_row(self.conversion_of[head]), self._first_row(self._second_copy)):
                raise DataError(
                    f"{self.files.name} ties its embedding and head, but stores two. Set "
                    "model.config.tie_word_embeddings: false."
                )

    # By the names

    def _share_tied_weight(self) -> None:
        """Make the embedding and the head from one stored tensor, under whichever name that has."""
        embedding, head, *_ = vocabulary_tensors(self._skeleton)
        if embedding in self.conversion_of:
            self._second_copy = self.conversion_of.get(head)
            self.conversion_of[head] = replace(self.conversion_of[embedding], targets=[head])
        elif head in self.conversion_of:
            self.conversion_of[embedding] = replace(self.conversion_of[head], targets=[embedding])

    def _without_language_head(self, unexpected: dict[str, str]) -> dict[str, str]:
        config = copy.deepcopy(self._skeleton.model.config)
        config.architectures = None
        language_model = on_meta_device(config, torch.float32)
        head = Parts.of(language_model).head
        conversions, _ = plan_conversions(language_model, unexpected)
        of_head = {source for found in conversions if is_within(found.targets[0], head) for source in found.sources}
        return {stored: name for stored, name in unexpected.items() if stored not in of_head}

    def _refuse_quantised(self, unexpected: Iterable[str]) -> None:
        config = self._skeleton.model.config
        for name in unexpected:
            if _QUANTISER_TENSOR.search(name) and getattr(config, "quantization_config", None):
                raise self._quantised(f"stores {name}")
        if getattr(config, "quantization_config", None):
            raise DataError(
                f"{self.files.name} is quantised, by the quantization_config in its config.json. Name the model that "
                "it was made from; or, if its tensors are plain ones, set model.config.quantization_config=null."
            )

    def _quantised(self, evidence: str) -> DataError:
        return DataError(
            f"{self.files.name} is quantised: it {evidence}. Name the model that it was made from, or save a "
            "dequantised copy: for FP8, load it with from_pretrained(..., quantization_config="
            "FineGrainedFP8Config(dequantize=True)) and save_pretrained it."
        )

    def _check_missing(self, absent: list[str], missing: set[str], unexpected: Iterable[str]) -> None:
        """Refuse the `absent` tensors that are needed. `missing` are those that transformers doesn't excuse."""
        # Some families excuse the head, because it is usually tied. A random one is never meant.
        needed = [name for name in absent if name in missing or name in vocabulary_tensors(self._skeleton)]
        in_their_place = [name for name in unexpected if _QUANTISER_TENSOR.search(name)]
        if needed and in_their_place:
            raise self._quantised(f"stores {in_their_place[0]}")
        if needed:
            raise DataError(
                f"{self.files.name} lacks the weights {_some(needed)}. Use a causal language model, with its own "
                "config."
            )
        # In the skeleton only parameters are on the meta device.
        drawn = [name for name in absent if self.expected[name].is_meta]
        if drawn:
            self.warnings.append(f"{self.files.name} doesn't store {_some(drawn)}, which start as in a new model.")

    def _check_unexpected(self, unexpected: dict[str, str]) -> None:
        """Refuse stored tensors that have no place. `unexpected` has the name that each was looked for by."""
        buffers = dict(self._skeleton.model.named_buffers(remove_duplicate=False))
        left_out = []
        refused = []
        for stored_name, name in unexpected.items():
            if name in buffers or _COMPUTED_TENSOR.search(name):
                continue
            if _OTHER_PART.match(name) or self._skeleton.in_tower(name) or self._is_of_later_layer(name):
                left_out.append(stored_name)
            else:
                refused.append(stored_name)
        scales = [name for name in refused if _QUANTISER_TENSOR.search(name)]
        if scales:
            raise self._quantised(f"stores {scales[0]}")
        if refused:
            raise DataError(
                f"{self.files.name} stores {_some(refused)}, which {self._skeleton.model.config.model_type} has no "
                "place for with this config. Leave model.config as the model has it; or, to train without them, load "
                "the model with transformers and save_pretrained it to a folder."
            )
        if left_out:
            self.warnings.append(f"{self.files.name} also stores {_some(left_out)}, which this model doesn't use.")

    def _is_of_later_layer(self, name: str) -> bool:
        """Return True for a tensor of a decoder layer after the config's last, as when only a few are trained."""
        layers = self._skeleton.layers_name
        # A base model is stored without its prefix.
        for prefix in (layers, layers.removeprefix(f"{self._skeleton.model.base_model_prefix}.")):
            found = re.match(rf"{re.escape(prefix)}\.(\d+)\.", name)
            if found:
                return int(found[1]) >= self._skeleton.layer_count
        return False

    def _check_sources(self, conversion: Conversion) -> None:
        """Refuse two tensors for one place, and a gap among experts, which transformers would close up in silence."""
        sources = conversion.sources
        if len(sources) > 1 and None in sources.values():
            raise DataError(
                f"{self.files.name} stores {conversion.targets[0]} more than once, as {_some(list(sources))}. Save the "
                "model again, to an empty folder."
            )
        counts: dict[str | None, int] = {}
        for source, pattern in sources.items():
            count = counts.get(pattern, 0)
            counts[pattern] = count + 1
            found = re.fullmatch(r"(.*experts\.)(\d+)(\..*)", source)
            if found and "*" in (pattern or "") and int(found[2]) != count:
                raise DataError(
                    f"{self.files.name} lacks the weights {found[1]}{count}{found[3]}. Copy or save the model again."
                )

    # By the headers

    def _check_tensor(self, name: str, conversion: Conversion, may_resize: bool) -> None:
        expected = self.expected[name]
        stored = {source: self._described(source) for source in conversion.sources}
        for source, tensor in stored.items():
            if expected.is_meta and expected.is_floating_point() and not tensor.is_floating_point():
                raise self._quantised(f"stores {source} as {tensor.dtype}")
        first, *others = stored
        described = f"{self.files.name} stores {first} as {list(stored[first].shape)}"
        if others:
            described += f", with {len(others)} more of its kind"
        remedy = "Leave the sizes in model.config as the model has them"
        try:
            shape = list(conversion.apply(self._skeleton.model, stored)[name].shape)
        except Exception as error:
            raise DataError(
                f"{described}, from which transformers can't make {name} ({type(error).__name__}: {error}). {remedy}; "
                "if they are, copy or save the model again."
            ) from None
        expected_shape = list(expected.shape)
        if shape == expected_shape:
            return
        if name in vocabulary_tensors(self._skeleton) and shape[1:] == expected_shape[1:]:
            if may_resize:
                return
            remedy += "; or, for another vocabulary, pass resize_embeddings=True"
        if conversion.rule is not None:
            described += f", which gives {shape}"
        raise DataError(f"{described}, and the config asks for {name} of {expected_shape}. {remedy}.")

    def _described(self, source: str) -> torch.Tensor:
        """Return a stored tensor on the meta device."""
        file_name = self.files.file_of[source]
        contents = self.files.open(file_name).contents
        if source not in contents:
            raise DataError(
                f"{file_name} of {self.files.name} lacks {source}, though the index lists it. Save the model again."
            )
        return contents[source]

    def _first_row(self, conversion: Conversion) -> torch.Tensor:
        source = next(iter(conversion.sources))
        return self.files.open(self.files.file_of[source]).first_row(source).float()


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        return f"{shown} and {len(names) - _NAMES_SHOWN} more"
    return shown
