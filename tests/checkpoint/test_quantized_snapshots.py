"""A background save holds quantized tensors as they were when it began, as a plain save does."""

import warnings

import torch
from harness import launch
from toys import FIELDS, Block, Rows, make_engine, train

import ds_pipeline_data as dpd

VALUES = torch.linspace(-1, 1, 12).reshape(3, 4)


def quantized(factor):
    scales = torch.tensor([0.01, 0.02, 0.04], dtype=torch.float64) * factor
    return {
        "per_tensor": torch.quantize_per_tensor(VALUES * factor, 0.01 * factor, 3, torch.qint8),
        "per_channel": torch.quantize_per_channel(VALUES * factor, scales, torch.tensor([0, 1, 2]), 0, torch.qint8),
    }


def described(tensors):
    return {
        name: (str(tensor.dtype), str(tensor.qscheme()), tensor.int_repr().tolist(), tensor.dequantize().tolist())
        for name, tensor in tensors.items()
    }


def save_change_and_load(root):
    warnings.filterwarnings("ignore", ".*(quantize|TypedStorage)")
    layers = [Block(index) for index in range(2)]
    for layer in layers:
        for name, tensor in quantized(1).items():
            layer.register_buffer(name, tensor)
    engine = make_engine(2, layers=layers)
    buffers = dict(layers[engine.stage_id].named_buffers())
    found = []
    with dpd.wrap(Rows(8), engine, **FIELDS) as data:
        train(engine, data, max_steps=1)
        # Twice in the background, since the second save fills the first one's memory again.
        for factor, wait in [(1, True), (2, False), (3, False)]:
            client_state = quantized(factor)
            for name, tensor in quantized(factor).items():
                buffers[name].copy_(tensor)
            data.save_checkpoint(root / str(factor), client_state={**client_state, "plain": VALUES}, wait=wait)
            for name, tensor in quantized(50).items():
                buffers[name].copy_(tensor)
                client_state[name].copy_(tensor)
            loaded = data.load_checkpoint(root / str(factor))
            assert torch.equal(loaded.pop("plain"), VALUES)
            found.append((described(loaded), described(buffers), described(quantized(factor))))
    return found


def test_quantized_tensors_in_the_client_state_and_in_buffers_come_back(tmp_path):
    for saves in launch(2, save_change_and_load, tmp_path).results:
        assert len(saves) == 3
        for client_state, buffers, saved in saves:
            assert client_state == saved
            assert buffers == saved
