"""On a device that isn't the CPU and refuses to mix with it; with a generator of its own, as a GPU has.

torch can't forget such a device, so all of this runs in one fresh process.
"""

import functools
import types

import pytest
import torch
from harness import launch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate
from toy_models import config_of

import ds_pipeline_data as dpd
from ds_pipeline_data.batches.loss import loss_scale
from ds_pipeline_data.corpus.packing.rows import PADDING
from ds_pipeline_data.models import split_model
from ds_pipeline_data.models.split.layers import tied_head
from ds_pipeline_data.models.weights.filling import FreshWeights

DEVICE = "toy:0"
MODELS = {
    "a tied model on bare tokens": ("llama", {}),
    "padded rows": ("llama", {"documents_per_row": 1}),
    "learned positions": ("gpt2", {"packed": True}),
    "sliding windows and a capped head": ("gemma3_text", {"packed": True}),
    "eager masks": ("mistral", {"packed": True, "attention": "eager"}),
    "projected embeddings": ("opt", {"documents_per_row": 1}),
    "alibi": ("bloom", {"documents_per_row": 1}),
}


def add_device():
    """Returns its generator, which `torch.manual_seed` reaches as it does a GPU's."""
    generator = torch.Generator()
    module = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=generator.get_state,
        set_rng_state=generator.set_state,
    )
    _setup_privateuseone_for_python_backend(rename="toy", backend_module=module)
    torch.get_device_module.cache_clear()
    return generator


def padded_micro_batch():
    """From the real reader: padded, and with its loss scale."""
    rows = [{name: torch.arange(length) for name in PADDING} for length in (5, 9)]
    options = {"inputs": ("input_ids", "position_ids"), "labels": "labels", "loss_terms": dpd.causal_lm_terms}
    rehearsal = dpd.Rehearsal(DataLoader(rows, 2), micro_batch_size=2, pad=PADDING, pin_memory=True, **options)
    _step, (pair,) = next(rehearsal.steps(max_steps=1))
    rehearsal.close()
    return pair


def layers_of(family, options):
    split = split_model(config_of(family), **options)
    return [split.build(plan, FreshWeights(split.skeleton, 0, torch.bfloat16)) for plan in split.plans]


def devices_in_a_step(layers, with_positions, pair):
    """Those of the loss and the gradients, in training and then in evaluation."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:

        def moved(tensor):
            return mode.from_tensor(tensor.detach()).to(DEVICE)

        # The skeleton's own stay on the CPU, for our code to move.
        for module in layers[0].skeleton.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = mode.from_tensor(buffer)
        # What DeepSpeed moves: the layers' weights and buffers, and the batch.
        for module in torch.nn.ModuleList(layers).modules():
            for name, parameter in module.named_parameters(recurse=False):
                module._parameters[name] = torch.nn.Parameter(moved(parameter))
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = moved(buffer)
        inputs, labels = (tuple(map(moved, half)) for half in pair)
        steps = list(layers)
        if layers[0].skeleton.tied:
            layers.pop()
            steps[-1] = functools.partial(tied_head, layers[0])

        def loss():
            output = functools.reduce(lambda given, step: step(given), steps, inputs if with_positions else inputs[0])
            return dpd.causal_lm_loss(output, labels)

        model = torch.nn.ModuleList(layers)
        found = [loss()]
        found += torch.autograd.grad(found[0], list(model.parameters()))
        with torch.no_grad():
            model.eval()
            found.append(loss())
    return {str(tensor.device) for tensor in found}


def refusal_to_mix():
    with FakeTensorMode(), pytest.raises(RuntimeError) as caught:
        torch.ones(2, device=DEVICE) + torch.ones(2)
    return str(caught.value)


def reseed(value):
    torch.manual_seed(7)
    return value


class Reseeding(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, row):
        return reseed((torch.ones(2), torch.ones(2)))


class ReseedingStream(IterableDataset):
    def __iter__(self):
        return (Reseeding()[row] for row in range(8))


def generator_is_kept(generator):
    """For each place where the user's code may reseed, whether the device's generator is as it was afterwards."""
    rows = TensorDataset(torch.ones(8, 2), torch.ones(8, 2))
    cases = {
        "nothing of ours": lambda: reseed(None),
        "dataset": lambda: read(Reseeding()),
        "stream": lambda: read(DataLoader(ReseedingStream(), 2), sharded=False),
        "collate_fn": lambda: read(DataLoader(rows, 2, collate_fn=lambda rows: reseed(default_collate(rows)))),
        "prepare": lambda: read(rows, prepare=reseed),
        "inputs": lambda: read(rows, inputs=lambda batch: reseed(batch[0])),
    }
    kept = {}
    for name, case in cases.items():
        generator.manual_seed(1)
        torch.rand(3, generator=generator)
        before = generator.get_state()
        case()
        kept[name] = torch.equal(generator.get_state(), before)
    return kept


def read(source, **options):
    rehearsal = dpd.Rehearsal(source, micro_batch_size=2, seed=0, **options)
    batches = [pair for _step, pairs in rehearsal.steps(max_steps=3) for pair in pairs]
    rehearsal.close()
    return batches


def noise_from_the_device(generator, seed):
    generator.manual_seed(seed)
    rows = TensorDataset(torch.ones(8, 2), torch.ones(8, 2))
    batches = read(rows, prepare=lambda batch: (torch.rand(2, 1, generator=generator), batch[1]))
    return [inputs[0].item() for inputs, _labels in batches]


def everything():
    generator = add_device()
    pair = padded_micro_batch()
    return {
        "mixing": refusal_to_mix(),
        "read": {str(tensor.device) for half in pair for tensor in half} | {str(loss_scale(1, 1).device)},
        "models": {
            name: devices_in_a_step(layers_of(family, options), bool(options), pair)
            for name, (family, options) in MODELS.items()
        },
        "kept": generator_is_kept(generator),
        "noise": [noise_from_the_device(generator, seed) for seed in (1, 2)],
    }


@pytest.fixture(scope="module")
def found():
    return launch(1, everything).results[0]


def test_the_device_refuses_to_mix_with_the_cpu(found):
    assert DEVICE in found["mixing"]


def test_layers_and_the_loss_stay_on_the_device_in_training_and_evaluation(found):
    assert found["read"] == {"cpu"}
    assert found["models"] == {name: {DEVICE} for name in MODELS}


def test_data_that_calls_manual_seed_leaves_the_generator_of_dropout_alone(found):
    assert [name for name, is_kept in found["kept"].items() if not is_kept] == ["nothing of ours"]


def test_noise_that_data_draws_on_the_device_is_new_for_each_batch_and_set_by_the_runs_seed(found):
    first, second = found["noise"]
    assert first == second
    assert len(set(first)) == 3
