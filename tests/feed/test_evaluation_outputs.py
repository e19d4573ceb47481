"""`evaluate(outputs=)` and `loss_terms=` with a batch function, on the real engine, against plain torch."""

import pytest
import torch
from harness import launch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, TensorDataset
from toy_engines import ThinEngine, subclassed_engine
from toys import FIELDS, WIDTH, Block, Rows, error_of, make_engine, squared_error

import ds_pipeline_data as dpd

LAYOUTS = {"1x1": (1, 1, {}), "2x2": (4, 2, {}), "1x3": (3, 1, {}), "tensor ranks": (4, 2, {"tensor_ranks": 2})}
COUNT = 53
PAD = {"pad": {"x": 0, "y": -100}, "pad_dim": {"x": 0}}


def rows(count=COUNT):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(2, 12, (count,), generator=generator).tolist()
    return [
        {
            "x": torch.randn(length, WIDTH, generator=generator),
            "y": torch.randint(WIDTH, (length,), generator=generator),
        }
        for length in lengths
    ]


def per_row(logits, labels):
    losses = nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return {"loss": losses.sum(1), "first": logits[:, 0].bfloat16(), "length": (labels >= 0).sum(1).numpy()}


def plain_outputs():
    model = nn.Sequential(*map(Block, range(4)))
    with torch.no_grad():
        found = [per_row(model(row["x"][None]), row["y"][None]) for row in rows()]
    return {name: torch.cat([torch.as_tensor(one[name]) for one in found]) for name in found[0]}


def evaluations(stages, options):
    engine = make_engine(stages, loss_fn=dpd.causal_lm_loss, dynamic_shape=True, **options)
    data = Subset(rows(), range(COUNT))

    def run(source, outputs=per_row, **more):
        fields = {"inputs": "x", "labels": "y", "loss_terms": dpd.causal_lm_terms, **PAD}
        return dpd.evaluate(engine, source, outputs=outputs, progress=False, **fields, **more).outputs

    found = {
        "dataset": run(data),
        "regrouped": run(DataLoader(data, 3), regroup=True),
        "whole steps": run(DataLoader(data, 12), item="global_step", regroup=True),
        "stream": run((row for row in data), item="sample", sharded=False),
        "mixture": run(
            dpd.mix({"a": Subset(data, range(20)), "b": Subset(data, range(20, COUNT))}, epochs={"a": 3, "b": 1})
        ),
        "shards": run(lambda shard: DataLoader(rows()[shard.index :: 6], 1), shards=6),
        "limited": run(DataLoader(data, 3), regroup=True, max_samples=31),
    }
    errors = {
        "a sum": error_of(run, data, lambda logits, labels: {"total": logits.sum()}),
        "padded": error_of(run, data, lambda logits, labels: {"tokens": logits.argmax(-1)}, regroup=True),
    }
    told = run(data, lambda logits, labels: {"step": labels[:, 0]}, prepare=label_with_step)
    return found, errors, told


def label_with_step(batch, *, step):
    return {**batch, "y": torch.full_like(pad_sequence(list(batch["y"]), True), step)}


@pytest.fixture(scope="module", params=LAYOUTS)
def evaluated(request):
    ranks, stages, options = LAYOUTS[request.param]
    return launch(ranks, evaluations, stages, options).results


def test_every_rank_has_each_row_once_and_in_order(evaluated):
    expected = plain_outputs()
    for found, _, _ in evaluated:
        for case, outputs in found.items():
            count = 31 if case == "limited" else COUNT
            torch.testing.assert_close(outputs, {name: tensor[:count] for name, tensor in expected.items()}, msg=case)


def test_entries_that_cannot_be_joined_are_refused_on_every_rank(evaluated):
    for _, errors, told in evaluated:
        assert "one entry for each row" in errors["a sum"]
        assert "reduce or pad each row's entry to a fixed shape" in errors["padded"]
        assert told["step"].tolist() == [1] * COUNT


def padded(samples):
    return {name: pad_sequence([one[name] for one in samples], True, fill) for name, fill in PAD["pad"].items()}


def cut(batch, *, step):
    return {name: field[:, : 2 + 2 * step] for name, field in batch.items()}


def with_batch_fn(stages, per_step):
    engine = make_engine(stages, per_step=per_step, loss_fn=dpd.causal_lm_loss)
    engine.set_batch_fn(lambda batch: (batch["x"], batch["y"]))
    options = {"loss_terms": dpd.causal_lm_terms, **PAD}
    before = dpd.evaluate(engine, DataLoader(rows(), 2), outputs=per_row, progress=False, **options)
    with dpd.wrap(DataLoader(rows(), 2, collate_fn=padded), engine, prepare=cut, **options) as data:
        return before, [
            (engine.train_batch(data_iter=data).item(), step.loss_terms) for step in data.steps(max_steps=4)
        ]


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (4, 2), (3, 3)])
def test_a_batch_function_and_a_length_curriculum_train_as_one_big_batch(ranks, stages):
    model = nn.Sequential(*map(Block, range(4)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def loss_of(batch):
        return nn.functional.cross_entropy(model(batch["x"])[:, :-1].transpose(1, 2), batch["y"][:, 1:])

    held_out_loss = loss_of(padded(rows())).item()
    expected = []
    for step in range(1, 5):
        batch = cut(padded(rows()[8 * step - 8 : 8 * step]), step=step)
        loss = loss_of(batch)
        expected.append((pytest.approx(loss.item(), abs=1e-5), (batch["y"][:, 1:] >= 0).sum().item()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    for before, steps in launch(ranks, with_batch_fn, stages, 4 * stages // ranks).results:
        assert steps == expected
        assert before.loss == pytest.approx(held_out_loss, abs=1e-5)
        torch.testing.assert_close(before.outputs, plain_outputs())


def with_penalty(logits, labels):
    return dpd.causal_lm_loss(logits, labels) + logits.square().sum() * labels[1]


def mean_times_terms(logits, labels):
    mean = nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[0][:, 1:])
    return mean * (labels[0][:, 1:] >= 0).sum() * labels[1]


def half_unlabelled():
    batch = cut(padded(rows(12)), step=1)
    batch["y"][:6] = -100
    return batch["x"], batch["y"]


def losses_by_micro_batch_size():
    data = TensorDataset(*half_unlabelled())
    return [
        dpd.evaluate(make_engine(2, size, loss_fn=loss_fn), data, loss_terms=dpd.causal_lm_terms, progress=False).loss
        for loss_fn in (with_penalty, mean_times_terms)
        for size in (1, 4, 12)
    ]


def test_a_micro_batch_without_terms_adds_its_penalty_and_not_its_mean_of_nothing():
    inputs, labels = half_unlabelled()
    logits = nn.Sequential(*map(Block, range(4)))(inputs)
    mean = nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
    penalized = mean + logits.square().sum() / (labels[:, 1:] >= 0).sum()
    for losses in launch(2, losses_by_micro_batch_size).results:
        assert losses == pytest.approx([penalized.item()] * 3 + [mean.item()] * 3, rel=1e-5)


def with_random_labels():
    engine = make_engine(2, loss_fn=dpd.causal_lm_loss)
    engine.set_batch_fn(lambda batch: (batch["x"], batch["y"].masked_fill(torch.rand(batch["y"].shape) < 0.5, -100)))
    with dpd.wrap(DataLoader(rows(), 2), engine, loss_terms=dpd.causal_lm_terms, **PAD) as data:
        return error_of(next, data.steps())


def test_labels_that_a_batch_function_draws_at_random_cannot_be_counted():
    for error in launch(2, with_random_labels).results:
        assert "Draw the random numbers in prepare=" in error


def rows_in_order(kind):
    if kind == "subclass":
        engine = subclassed_engine(ThinEngine, 2, list(map(Block, range(4))), loss_fn=squared_error)
    else:
        engine = make_engine(2, per_step=4, dual=True)
    found = dpd.evaluate(engine, Rows(COUNT), outputs=lambda _, labels: {"row": labels[1]}, progress=False, **FIELDS)
    return found.outputs["row"].tolist()


@pytest.mark.parametrize("kind", ["subclass", "DualPipeV"])
def test_the_copies_that_fill_another_engines_calls_are_left_out(kind):
    if kind == "DualPipeV":
        pytest.importorskip("deepspeed.runtime.pipe.dualpipev")
    assert launch(4, rows_in_order, kind).results == [list(range(COUNT))] * 4
