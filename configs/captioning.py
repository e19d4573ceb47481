"""The factories of vision_language.yaml: a captioning model, and a folder of pictures with captions as its data.

The model is a frozen vision transformer, a projector and a causal language model, as one pipeline. A picture becomes
a few embeddings, which go before those of its caption. Keep this file beside the config, and change it as you like.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from ds_pipeline_data import DataError, causal_lm_loss, upstream
from ds_pipeline_data.corpus import load_tokenizer
from ds_pipeline_data.models import SplitModel, model_config, split_model
from ds_pipeline_data.models.partition import layer_costs
from ds_pipeline_data.models.split.dataflow import Tokens
from ds_pipeline_data.models.split.layers import Activations, DecoderLayer, Embedding, FillWeights, Packed, tied_head
from ds_pipeline_data.models.weights.filling import pretrained_weights

if TYPE_CHECKING:
    from deepspeed.pipe import LayerSpec, PipelineModule
    from transformers import PreTrainedConfig

# The model

# A tensor for each picture, and the tokens of its caption.
_WithTokens = tuple[torch.Tensor, torch.Tensor]


# With gradients on, DeepSpeed's broadcast of the tied weights would join the autograd graph.
@torch.no_grad()
def captioner(
    stages: int, vision_model: str, language_model: str, grid: int = 4, train_language_model: bool = True
) -> PipelineModule:
    """Return this rank's part of the model. It takes `(pixel_values, input_ids)`, and its loss is `causal_lm_loss`.

    Args:
        stages: At most the language model's decoder layers. The first stage has the vision model and the projector.
        vision_model: The hub name or folder of a vision transformer, such as ViT. It is never trained.
        language_model: The hub name or folder of a causal language model.
        grid: The picture's patches are averaged down to this many on each side, and each becomes one embedding.
        train_language_model: If false, only the projector is trained.
    """
    from deepspeed.pipe import LayerSpec
    from transformers import AutoConfig

    try:
        vision_config = AutoConfig.from_pretrained(vision_model)
    except (OSError, ValueError) as error:
        raise DataError(f"vision_model is {vision_model!r}, which can't be loaded: {error}") from None
    language = split_model(model_config(language_model), documents_per_row=1)
    if language.skeleton.routing.coefficient:
        raise DataError(
            f"{language_model} has output_router_logits, and this example has no auxiliary loss. Turn it off."
        )
    width = language.skeleton.model.get_input_embeddings().embedding_dim
    weights = _LanguageWeights(language, language_model, train_language_model)
    embedding, *body, head = _language_layers(language, weights.fill, train_language_model, grid * grid)
    # Drawn here, where all ranks have drawn the same so far, so that the projector starts alike on any layout.
    projector = Projector(vision_config.hidden_size, width)
    front = [LayerSpec(ImageEncoder, vision_model, vision_config, grid), projector]

    def build(own_layers: range, build_layers: Callable[[], None]) -> None:
        weights.download(range(own_layers.start - len(front), own_layers.stop - len(front)))
        build_layers()

    # A layer that costs nothing stays with its neighbour. So no stage ends with the frozen encoder, whose output has
    # no gradient to send back.
    costs = layer_costs(language, stages, "parameters")
    first_decoder = [plan.kind for plan in language.plans].index(DecoderLayer)
    # The weights of a transformer's layer are about twelve squares of its width.
    costs[first_decoder] += 12 * vision_config.num_hidden_layers * vision_config.hidden_size**2
    module = upstream.pipeline_module_with_costs(
        [0] * len(front) + costs,
        build,
        layers=[*front, embedding, *body, head],
        num_stages=stages,
        loss_fn=causal_lm_loss,
    )
    # Checkpoints then hold only a fingerprint of what is frozen.
    module.exclude_frozen_parameters = True
    return module


class ImageEncoder(nn.Module):
    """A frozen vision transformer that turns each picture into `grid * grid` feature vectors, without dropout."""

    def __init__(self, name: str, config: PreTrainedConfig, grid: int) -> None:
        from transformers import AutoModel

        super().__init__()
        # A classifier's files have no weights for ViT's pooler.
        options = {"add_pooling_layer": False} if config.model_type == "vit" else {}
        self.model = AutoModel.from_pretrained(name, config=config, dtype=torch.float32, **options)
        self.model.requires_grad_(False)
        self.grid = grid

    def forward(self, inputs: _WithTokens) -> _WithTokens:
        pixels, tokens = inputs
        self.model.eval()
        with torch.no_grad():
            hidden = self.model(pixel_values=pixels.to(self.model.dtype)).last_hidden_state
        # The class token comes before the patches.
        side = math.isqrt(hidden.shape[1])
        patches = hidden[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        features = nn.functional.adaptive_avg_pool2d(patches, self.grid)
        return features.flatten(2).transpose(1, 2), tokens


class Projector(nn.Module):
    """An MLP that maps a picture's features to embeddings of the language model's width."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, inputs: _WithTokens) -> _WithTokens:
        features, tokens = inputs
        return self.layers(features), tokens


class _LanguageWeights:
    """The language model's weights, of which a rank downloads and reads only those of its own layers."""

    def __init__(self, model: SplitModel, name: str, are_trained: bool) -> None:
        self._model = model
        self._name = name
        self._are_trained = are_trained
        self._fill: FillWeights | None = None

    def download(self, own_plans: range) -> None:
        skeleton = self._model.skeleton
        modules = [name for index, plan in enumerate(self._model.plans) if index in own_plans for name in plan.names]
        if skeleton.tied and skeleton.head_name in modules:
            modules.append(skeleton.embedding_name)
        self._fill = pretrained_weights(skeleton, self._name, torch.float32, modules)

    def fill(self, name: str, module: nn.Module) -> None:
        assert self._fill is not None
        self._fill(name, module)
        module.requires_grad_(self._are_trained)


def _language_layers(model: SplitModel, fill: FillWeights, is_trained: bool, picture_length: int) -> list[LayerSpec]:
    """Return the language model's layer specs. The first puts the picture before the caption; the last drops it."""
    from deepspeed.pipe import LayerSpec, TiedLayerSpec

    first, *body, last = model.plans
    embedding = (CaptionEmbedding, model.skeleton, first.names, fill)
    specs = [LayerSpec(plan.kind, model.skeleton, plan.names, fill, plan.decoder_index) for plan in body]
    # Frozen copies stay equal by themselves, and have no gradients for DeepSpeed to add up.
    if model.skeleton.tied and is_trained:
        tied = partial(TiedLayerSpec, "embedding", *embedding, tied_weight_attr="held.0.weight")
        return [tied(), *specs, tied(forward_fn=partial(_caption_logits, tied_head, picture_length))]
    head = LayerSpec(CaptionHead, partial(model.build, last, fill), picture_length)
    return [LayerSpec(*embedding), *specs, head]


class CaptionEmbedding(Embedding):
    """An embedding layer that puts the picture's embeddings before the caption's."""

    def forward(self, inputs: _WithTokens) -> Packed:  # type: ignore[override]
        picture, tokens = inputs
        embedded = torch.cat([picture, self.held[0](tokens)], dim=1)
        rows, length, _ = embedded.shape
        # The picture's positions have no tokens, so zeros stand in for their ids.
        ids = nn.functional.pad(tokens, (picture.shape[1], 0))
        positions = torch.arange(length, device=tokens.device).repeat(rows, 1)
        return Activations(embedded, [], None, Tokens(ids, positions)).packed()


class CaptionHead(nn.Module):
    """An untied head that returns the logits of the caption alone."""

    def __init__(self, build_head: Callable[[], nn.Module], picture_length: int) -> None:
        super().__init__()
        self.head = build_head()
        self.picture_length = picture_length

    def forward(self, inputs: Packed) -> torch.Tensor:
        return _caption_logits(nn.Module.__call__, self.picture_length, self.head, inputs)


def _caption_logits(
    run_head: Callable[..., torch.Tensor], picture_length: int, layer: nn.Module, inputs: Packed
) -> torch.Tensor:
    return run_head(layer, tuple(tensor[:, picture_length:] for tensor in inputs))


# The data

_IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_METADATA = "metadata.jsonl"


class _Example(NamedTuple):
    # Relative to the folder.
    file_name: str
    caption: str


def captioned_images(
    path: str,
    vision_model: str,
    tokenizer: str,
    held_out: float = 0.0,
    part: str = "train",
    max_tokens: int | None = None,
) -> Dataset[dict[str, torch.Tensor]]:
    """Return a dataset of `pixel_values`, `input_ids` and `labels`. Captions differ in length, so pad the last two.

    Args:
        path: A folder in which each image has a `.txt` file of the same name; or which has a `metadata.jsonl` with
            `file_name` and `text` on each line.
        vision_model: The hub name or folder whose preprocessor_config.json gives the size and the normalisation.
        tokenizer: A hub name, a folder, or "bytes".
        held_out: The share of the images that isn't trained on. It goes by a hash of each one's name.
        part: "train", or "held_out" for that share.
        max_tokens: If given, a row is cut to this many tokens, counting those that begin and end the caption. A row
            that is cut loses its end token.
    """
    if part not in ("train", "held_out") or not 0 <= held_out < 1:
        raise DataError(f"part is {part!r} and held_out {held_out!r}. Use train or held_out, and a share below 1.")
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise DataError("reading images needs Pillow. Run: pip install pillow") from None
    folder = Path(path).expanduser()
    found = _listed_examples(folder) if (folder / _METADATA).exists() else _paired_examples(folder)
    if not found:
        raise DataError(
            f"{folder} has no images. Give a folder of images, with their captions in .txt files or in {_METADATA}."
        )
    for example in found:
        _check_example(folder, example)
    examples = [example for example in found if _is_held_out(example, held_out) == (part == "held_out")]
    if not examples:
        raise DataError(f"with held_out={held_out}, none of the {len(found)} images is in the part {part}. Change it.")
    return CaptionedImages(folder, examples, _Preprocessing.of(vision_model), load_tokenizer(tokenizer), max_tokens)


def _check_example(folder: Path, example: _Example) -> None:
    image = folder / example.file_name
    if not image.is_file():
        raise DataError(f"{folder / _METADATA} has {example.file_name!r}, and {image} is no file. Fix that line.")
    if not example.caption:
        raise DataError(f"the caption of {image} is empty. Write one, or leave the image out.")


def _is_held_out(example: _Example, share: float) -> bool:
    return zlib.crc32(example.file_name.encode()) < share * 2**32


def _paired_examples(folder: Path) -> list[_Example]:
    examples = []
    for image in sorted(folder.rglob("*")):
        if image.suffix.lower() not in _IMAGE_SUFFIXES or image.name.startswith("."):
            continue
        try:
            caption = _read_text(image.with_suffix(".txt"))
        except FileNotFoundError:
            raise DataError(
                f"{image} has no caption. Write {image.with_suffix('.txt')}, or remove the image."
            ) from None
        examples.append(_Example(image.relative_to(folder).as_posix(), caption.strip()))
    return examples


def _listed_examples(folder: Path) -> list[_Example]:
    examples = []
    for number, line in enumerate(_read_text(folder / _METADATA).split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            examples.append(_Example(record["file_name"].strip(), record["text"].strip()))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise DataError(
                f'{folder / _METADATA}, line {number}, isn\'t like {{"file_name": "a.png", "text": "A cat."}}. '
                "Fix it, or remove it."
            ) from None
    return examples


def _read_text(file: Path) -> str:
    """Return the text of a UTF-8 file."""
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise DataError(f"{file} isn't UTF-8 ({error}). Save it as UTF-8.") from None


class _Preprocessing(NamedTuple):
    """A vision model's resizing and normalisation. transformers' own processors would need torchvision."""

    width: int
    height: int
    resample: int
    mean: torch.Tensor
    std: torch.Tensor

    @staticmethod
    def of(vision_model: str) -> _Preprocessing:
        from transformers import ImageProcessingMixin

        try:
            settings, _ = ImageProcessingMixin.get_image_processor_dict(vision_model)
            size = settings.get("crop_size") or settings["size"]
            if isinstance(size, int):
                size = {"width": size, "height": size}
            mean = torch.tensor(settings["image_mean"]).view(-1, 1, 1)
            std = torch.tensor(settings["image_std"]).view(-1, 1, 1)
            # Pillow's number for bilinear.
            return _Preprocessing(size["width"], size["height"], settings.get("resample", 2), mean, std)
        except (OSError, KeyError) as error:
            raise DataError(
                f"vision_model is {vision_model!r}, whose preprocessor_config.json gives no size, image_mean and "
                f"image_std ({error}). Use a vision transformer that has one."
            ) from None

    def pixels(self, file: Path) -> torch.Tensor:
        from PIL import Image, ImageOps

        with Image.open(file) as image:
            # A camera stores which way is up apart from the pixels.
            upright = ImageOps.exif_transpose(image).convert("RGB")
        resized = upright.resize((self.width, self.height), self.resample)
        values = torch.from_numpy(np.array(resized)).permute(2, 0, 1) / 255
        return (values - self.mean) / self.std


class CaptionedImages(Dataset[dict[str, torch.Tensor]]):
    """The dataset that `captioned_images` returns. A picture is read when its row is."""

    def __init__(
        self,
        folder: Path,
        examples: list[_Example],
        preprocessing: _Preprocessing,
        tokenizer: Any,
        max_tokens: int | None,
    ) -> None:
        self._folder = folder
        self._examples = examples
        self._preprocessing = preprocessing
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        example = self._examples[row]
        tokenizer = self._tokenizer
        # A row's first token is never predicted, so the caption's own can't be the first.
        first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        caption = tokenizer.encode(example.caption, add_special_tokens=False)
        tokens = torch.tensor([first, *caption, tokenizer.eos_token_id][: self._max_tokens])
        pixels = self._preprocessing.pixels(self._folder / example.file_name)
        return {"pixel_values": pixels, "input_ids": tokens, "labels": tokens}
