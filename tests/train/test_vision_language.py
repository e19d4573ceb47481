"""vision_language.yaml as `init` writes it, on small stand-ins for its two models and on generated pictures."""

import json
import runpy

import pytest
import torch
from commands import ask
from harness import ROOT, launch
from PIL import Image
from safetensors.torch import load_file
from toy_models import saved_model
from transformers import AutoModelForCausalLM, ViTConfig, ViTForImageClassification, ViTImageProcessorPil
from yaml_runs import by_name, run_config

from ds_pipeline_data import DataError
from ds_pipeline_data.cli.init import init
from ds_pipeline_data.corpus import load_tokenizer

CONFIG = ROOT / "configs/vision_language.yaml"
captioned_images = runpy.run_path(str(CONFIG.with_name("captioning.py")))["captioned_images"]
COLOURS = ["red", "green", "blue", "yellow"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision_language")
    init(CONFIG.stem, str(root / "written"))
    saved_model("llama", root / "language")
    load_tokenizer("bytes").save_pretrained(root / "language")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    ViTForImageClassification(ViTConfig(image_size=16, patch_size=4, **sizes)).save_pretrained(root / "vision")
    ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(root / "vision")
    (root / "pictures").mkdir()
    for number in range(40):
        colour = COLOURS[number % 4]
        picture = Image.new("RGB", (20 + number, 30), colour)
        picture.paste("white", (0, 0, number // 2, 9))
        picture.save(root / f"pictures/{number}.png")
        (root / f"pictures/{number}.txt").write_text(f"It is {colour}.\n")
    return root


def run(root, folder, *overrides):
    return run_config(
        root / "written" / CONFIG.name,
        root / folder,
        f"model.arguments={{vision_model: {root}/vision, language_model: {root}/language, grid: 2}}",
        f"data.sources.pictures.arguments.path={root}/pictures",
        "train.lr=0.02",
        *overrides,
    )


def on_two_ranks(root):
    run(root, "moved", "train.steps=4", "train.decay_steps=12")
    return {
        "whole": run(root, "whole"),
        "moved": run(root, "moved", "model.stages=1", "deepspeed.zero_optimization.stage=1"),
        "projector": run(root, "projector", "model.arguments.train_language_model=false"),
    }


@pytest.fixture(scope="module")
def outcomes(root):
    return {name: ranks[0] for name, ranks in by_name(launch(2, on_two_ranks, root)).items()}


def test_its_loss_falls_and_it_resumes_on_another_layout(outcomes):
    whole = outcomes["whole"]
    assert whole.steps == list(range(1, 13)), whole.log
    assert whole.metrics[-1]["eval"]["held_out"]["loss"] < whole.metrics[0]["eval_at_start"]["held_out"]["loss"] - 2
    assert outcomes["moved"].losses == pytest.approx(whole.losses, abs=1e-4)


def test_with_a_frozen_language_model_its_loss_is_that_of_the_three_parts_joined(outcomes, root, capsys, tmp_path):
    ask(capsys, "export", root / "projector", tmp_path / "out")
    weights = load_file(tmp_path / "out/model.safetensors")
    projector = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.GELU(), torch.nn.Linear(24, 24))
    projector.load_state_dict({name.removeprefix("1.layers."): weight for name, weight in weights.items()})
    vision = ViTForImageClassification.from_pretrained(root / "vision").vit
    language = AutoModelForCausalLM.from_pretrained(root / "language")
    total = 0
    terms = 0
    for row in captioned_images(root / "pictures", root / "vision", "bytes", held_out=0.1, part="held_out"):
        patches = vision(row["pixel_values"][None]).last_hidden_state[0, 1:]
        picture = projector(patches.view(2, 2, 2, 2, 16).mean((1, 3)).view(4, 16))
        embeddings = torch.cat([picture, language.get_input_embeddings()(row["input_ids"])])
        labels = torch.tensor([-100] * 5 + row["input_ids"][1:].tolist())
        total += language(inputs_embeds=embeddings[None], labels=labels[None]).loss.item() * (len(labels) - 5)
        terms += len(labels) - 5
    assert outcomes["projector"].metrics[-1]["eval"]["held_out"]["loss"] == pytest.approx(total / terms, abs=1e-5)


def test_pictures_get_the_pixels_of_transformers_processor_from_either_kind_of_folder(root, tmp_path):
    Image.open(root / "pictures/9.png").save(tmp_path / "a.png")
    line = json.dumps({"file_name": "a.png", "text": "Grün"})
    (tmp_path / "metadata.jsonl").write_bytes(f"\ufeff{line}\r\n\r\n".encode())
    (row,) = captioned_images(tmp_path, root / "vision", "bytes")
    processor = ViTImageProcessorPil.from_pretrained(root / "vision")
    expected = processor(Image.open(tmp_path / "a.png"), return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(row["pixel_values"], expected)
    assert row["input_ids"].tolist() == [256, *"Grün".encode(), 256]

    (tmp_path / "metadata.jsonl").write_text(f"{line}\n[]\n")
    with pytest.raises(DataError, match=r"metadata\.jsonl, line 2"):
        captioned_images(tmp_path, root / "vision", "bytes")
    for name, text, words in [("b.png", "Grün", r"b\.png is no file"), ("a.png", " ", r"a\.png is empty")]:
        (tmp_path / "metadata.jsonl").write_text(json.dumps({"file_name": name, "text": text}))
        with pytest.raises(DataError, match=words):
            captioned_images(tmp_path, root / "vision", "bytes")
    (tmp_path / "metadata.jsonl").unlink()
    with pytest.raises(DataError, match=r"a\.png has no caption"):
        captioned_images(tmp_path, root / "vision", "bytes")
    (tmp_path / "a.txt").write_bytes("Grün".encode("cp1252"))
    with pytest.raises(DataError, match=r"a\.txt isn't UTF-8"):
        captioned_images(tmp_path, root / "vision", "bytes")


def test_a_long_caption_is_cut_only_on_request(root, tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("a" * 99)
    assert captioned_images(tmp_path, root / "vision", "bytes")[0]["labels"].tolist() == [256, *b"a" * 99, 256]
    assert captioned_images(tmp_path, root / "vision", "bytes", max_tokens=3)[0]["labels"].tolist() == [256, *b"aa"]
