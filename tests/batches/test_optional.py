"""Fields that a batch may lack."""

from contextlib import closing

import pytest
import torch
from harness import launch
from torch import nn
from torch.utils.data import DataLoader, default_collate
from toys import WIDTH, Block, adamw, make_engine, sample

import ds_pipeline_data as dpd

X = torch.ones(2, 3)


def first_pairs(source, size=2, micro_batches=1, **options):
    with closing(dpd.Rehearsal(source, size, micro_batches, **options)) as run:
        return next(run.steps())[1]


def shapes(pair):
    return [[tuple(field.shape) for field in (side if isinstance(side, tuple) else [side])] for side in pair]


@pytest.mark.parametrize(
    ("batch", "options", "name", "expected"),
    [
        ({"x": X, "m": None}, {"inputs": ("x", "m"), "labels": "x"}, "m", [[(2, 3), (0,)], [(2, 3)]]),
        ({"x": X}, {"inputs": "x", "labels": ("x", "m")}, "m", [[(2, 3)], [(2, 3), (0,)]]),
        ({"x": X}, {"inputs": "x", "labels": "a.m"}, "a.m", [[(2, 3)], [(0,)]]),
        ((X, (X, None)), {}, "1.1", [[(2, 3)], [(2, 3), (0,)]]),
        (X, {"inputs": lambda x: (x, None), "labels": lambda x: x}, "inputs.1", [[(2, 3), (0,)], [(2, 3)]]),
    ],
)
def test_a_field_that_is_none_or_absent_is_refused_until_it_is_called_optional(batch, options, name, expected):
    with pytest.raises(dpd.DataError, match=rf"optional=\['{name}'\]"):
        first_pairs([batch], **options)
    assert shapes(first_pairs([batch], optional=[name], **options)[0]) == expected


def test_an_absent_field_is_neither_padded_nor_split():
    options = {"inputs": ("x", "m"), "labels": "x", "optional": "m", "pad": {"x": 0, "m": 0}, "pad_multiple": 4}
    mixed = first_pairs([{"x": X}, {"x": X, "m": X}], micro_batches=2, **options)
    assert [shapes(pair)[0] for pair in mixed] == [[(2, 4), (0,)], [(2, 4), (2, 4)]]
    split = first_pairs([{"x": X}], 1, 2, item="step", **options)
    assert [shapes(pair)[0] for pair in split] == [[(1, 4), (0,)]] * 2


def test_an_optional_field_must_be_a_selected_one():
    with pytest.raises(dpd.DataError, match=r"optional= names \['mask'\]"):
        first_pairs([{"x": X}], inputs="x", optional=["mask"])


@pytest.mark.parametrize("without", [{}, {"m": None}])
def test_default_collation_takes_a_field_that_all_rows_lack_and_never_drops_one_that_some_have(without):
    options = {"inputs": ("x", "m"), "labels": "x", "optional": ["m"]}
    lacking, having = {"x": X[0], **without}, {"x": X[0], "m": X[0]}
    assert shapes(first_pairs(DataLoader([lacking] * 2, 2), **options)[0])[0] == [(2, 3), (0,)]
    for rows in ([lacking, having], [having, lacking]):
        with pytest.raises(dpd.DataError, match=r"'m' is in 1 of the batch's 2 rows.*neutral value"):
            first_pairs(DataLoader(rows, 2), **options)


class Masked(Block):
    """Passes its mask on to the next layer."""

    def forward(self, inputs):
        x, mask = inputs
        x = super().forward(x)
        return (x * mask if mask.numel() else x), mask


def weighted_error(outputs, labels):
    y, weights = labels
    errors = (outputs[0] - y).square()
    return (errors * weights if weights.numel() else errors).mean()


def masked_steps():
    steps = [default_collate([sample(row) for row in range(first, first + 4)]) for first in range(0, 16, 4)]
    for step in steps[1:3]:
        step["mask"] = torch.arange(4 * WIDTH).view(4, WIDTH) % 5 > 0
    for index, step in enumerate(steps):
        step["weights"] = step["x"].abs() if index % 2 else None
    return steps


def masked_job():
    options = {"inputs": ("x", "mask"), "labels": ("y", "weights"), "optional": ["mask", "weights"]}
    found = []
    for dynamic_shape in (False, True):
        engine = make_engine(3, layers=list(map(Masked, range(3))), loss_fn=weighted_error, dynamic_shape=dynamic_shape)
        with dpd.wrap(masked_steps(), engine, item="step", sharded=False, **options) as data:
            found.append([engine.train_batch(data).item() for _ in data.steps(epochs=1)])
    return found


def test_optional_inputs_and_labels_cross_three_stages_and_train_like_plain_torch():
    model = nn.Sequential(*map(Masked, range(3)))
    optimizer = adamw(model)
    nothing = torch.empty(0)
    expected = []
    for step in masked_steps():
        weights = nothing if step["weights"] is None else step["weights"]
        loss = weighted_error(model((step["x"], step.get("mask", nothing))), (step["y"], weights))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert launch(3, masked_job).results[0] == [pytest.approx(expected, rel=1e-5)] * 2
