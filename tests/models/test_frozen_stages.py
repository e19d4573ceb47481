"""Any module with frozen stages: it trains as in one process, and its checkpoints know the base that they leave out."""

import gc

import pytest
import torch
from harness import launch
from toys import FIELDS, Block, Rows, error_of, losses, make_engine, sample, squared_error, train

import ds_pipeline_data as dpd
from ds_pipeline_data.checkpoint.reshard.weights import read_weights
from ds_pipeline_data.engines.fingerprints import fingerprint
from ds_pipeline_data.models import freeze_parameters, trainable_groups

ZERO = {"zero_optimization": {"stage": 1}}
CLIP = 0.2
STEPS = 6
# On two stages: the first is frozen; the last is; and the first lacks one of the two groups.
FROZEN = {"first": ["[01]"], "last": ["[23]"], "group": ["0", "1.linear.bias"]}


def groups_of(module):
    parameters = list(module.parameters())
    return [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1], "weight_decay": 0.3},
        {"params": [parameter for parameter in parameters if parameter.ndim == 1], "weight_decay": 0.0},
    ]


def decaying(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 0.8**done)


def train_plainly(frozen_names):
    model = torch.nn.Sequential(*(Block(index) for index in range(4)))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen_names))
    # Not Adam, which would hide a wrong norm.
    optimizer = torch.optim.SGD(groups_of(model), lr=0.3, momentum=0.9)
    scheduler = decaying(optimizer)
    found = []
    for step in range(STEPS):
        rows = [sample(row) for row in range(8 * step, 8 * step + 8)]
        loss = squared_error(model(torch.stack([row["x"] for row in rows])), torch.stack([row["y"] for row in rows]))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def run(stages, patterns, last_step, load=None, save=None, config=None, base=0, loading=None, **module_options):
    gc.collect()

    def optimizer(module):
        freeze_parameters(module, patterns)
        return torch.optim.SGD(trainable_groups(module, groups_of(module)), lr=0.3, momentum=0.9)

    engine = make_engine(
        stages,
        per_step=4 * stages // torch.distributed.get_world_size(),
        layers=[Block(base), Block(1), Block(2), Block(3)],
        optimizer=optimizer,
        scheduler=decaying,
        config={"gradient_clipping": CLIP, **(config or {})},
        **module_options,
    )
    with dpd.wrap(Rows(64), engine, shuffle=False, **FIELDS) as data:
        if load and (refusal := error_of(data.load_checkpoint, load, **(loading or {}))):
            return refusal
        trace = train(engine, data, max_steps=last_step)
        if save:
            data.save_checkpoint(save)
    return losses(trace)


def move_between_layouts(root, name):
    patterns = FROZEN[name]
    found = run(2, patterns, 2, save=root, config=ZERO)
    found += run(2, patterns, 3, root, root, config=ZERO)
    found += run(4, patterns, 4, root, root)
    found += run(1, patterns, 5, root, root, config=ZERO, activation_checkpoint_interval=1)
    return found + run(4, patterns, 6, root, root, config=ZERO)


@pytest.mark.parametrize(
    ("name", "frozen_names"), [("first", ("0", "1")), ("last", ("2", "3")), ("group", ("0", "1.linear.bias"))]
)
def test_frozen_stages_train_as_one_process_does_through_changes_of_layout(tmp_path, name, frozen_names):
    for found in launch(4, move_between_layouts, tmp_path, name).results:
        assert found == pytest.approx(train_plainly(frozen_names), abs=1e-5)
    saved = dict(read_weights(dpd.find_checkpoint(tmp_path)))
    everything = [f"{layer}.linear.{kind}" for layer in range(4) for kind in ("weight", "bias")]
    assert set(saved) == {each for each in everything if not each.startswith(frozen_names)}


def meet_other_bases(root):
    return {
        "saved": run(2, ["0"], 2, save=root / "a"),
        "other": run(1, ["0"], 3, root / "a", base=9),
        "forced": run(1, ["0"], 3, root / "a", base=9, loading={"load_module_strict": False}),
        # Layer 1 has been trained, so from now on its frozen weights aren't those that the model is built with.
        "frozen later": run(2, ["[01]"], 3, root / "a", root / "b"),
        "continued": run(1, ["[01]"], 4, root / "b"),
        "no match": error_of(run, 2, ["linear.wieght"], 1),
        "all": error_of(run, 2, ["linear"], 1),
    }


def test_another_base_is_refused_and_frozen_weights_that_were_trained_are_kept(tmp_path):
    job = launch(2, meet_other_bases, tmp_path)
    for found in job.results:
        assert "another frozen base: 0.linear.weight has other values" in found["other"]
        assert len(found["forced"]) == len(found["continued"]) == 1
        assert "'linear.wieght', which matches no parameter" in found["no match"]
        assert "nothing to train" in found["all"]
    assert "With load_module_strict=False it is loaded" in job.log
    before, after = (dict(read_weights(dpd.find_checkpoint(tmp_path / name))) for name in "ab")
    assert set(before) == set(after)
    assert torch.equal(before["1.linear.weight"], after["1.linear.weight"])


def test_a_fingerprint_sees_one_bit_and_holds_from_float32_to_bfloat16():
    weight = torch.randn(5, 7)
    changed = weight.clone()
    changed.view(torch.int32)[2, 3] ^= 1
    saved = fingerprint(weight)
    assert saved.difference(fingerprint(weight.T.contiguous().T)) is None
    assert saved.difference(fingerprint(weight.bfloat16())) is None
    assert saved.difference(fingerprint(changed)) == "has other values"
    assert "in bfloat16 than it had in float32" in saved.difference(fingerprint(weight.flip(0).bfloat16()))
    assert fingerprint(torch.tensor(1.0)) != fingerprint(torch.empty(0))
