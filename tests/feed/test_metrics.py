"""`evaluate(metrics=)`, and a last layer that computes the loss, against one plain PyTorch process."""

import math
import re

import deepspeed
import manual
import numpy as np
import pytest
import torch
from harness import launch
from torch import nn
from torch.utils.data import DataLoader
from toy_engines import classifier, classify
from toy_text import language_model, ragged_rows
from toys import FIELDS, WIDTH, Block, Rows, RowStream, error_of, make_engine, sample

import ds_pipeline_data as dpd
from ds_pipeline_data.feed.evaluation.metrics import ratios_of
from ds_pipeline_data.ratios import Ratio, add_ratios

dual_pipe = pytest.mark.skipif(not hasattr(deepspeed.pipe, "DualPipeVModule"), reason="needs DualPipeV")
TEXT = {"inputs": "ids", "pad": {"ids": 0, "labels": -100}}
SIZES = (1, 37)


def row_metrics(outputs, labels):
    targets, rows = labels
    found = {
        # Each row is a bit of its own, so that one counted twice or never shows.
        "rows": (sum(2**row for row in rows.tolist()), int(0 in rows)),
        "error": ((outputs - targets).abs().sum(), targets.numel()),
        "never": (0, 0),
    }
    if 0 in rows:
        found["only in one micro-batch"] = (np.float32(3), torch.tensor([2]))
    return found


def token_accuracy(logits, labels):
    targets = labels[:, 1:]
    return {"accuracy": ((logits[:, :-1].argmax(-1) == targets).sum(), (targets >= 0).sum())}


def sources(count):
    return {
        "dataset": (Rows(count), {}),
        "stream": (DataLoader(RowStream(range(count)), 3), {"sharded": False}),
        "whole steps": (DataLoader(Rows(count), 8), {"item": "step"}),
        "steps of all replicas": (DataLoader(Rows(count), 7), {"item": "global_step"}),
        "limited": (DataLoader(Rows(99), 4), {"max_samples": count}),
    }


def fails_on_row_20(outputs, labels):
    return {"share": (1 / (20 not in labels[1]), 1)}


def measure(**layout):
    engine = make_engine(2, 2, 4, **layout)
    endless = Rows(10**9)
    errors = [
        error_of(dpd.evaluate, engine, endless, **FIELDS, metrics=metrics)
        for metrics in (fails_on_row_20, lambda outputs, labels: {"mean": outputs.mean()}, "accuracy")
    ]
    found = {}
    for count in SIZES:
        for kind, (source, options) in sources(count).items():
            found[count, kind] = dpd.evaluate(engine, source, **FIELDS, **options, metrics=row_metrics)
    engine = make_engine(2, 2, 4, layers=language_model(), loss_fn=dpd.causal_lm_loss, **layout)
    text = {**TEXT, "metrics": token_accuracy, "loss_terms": dpd.causal_lm_terms}
    accuracies = [dpd.evaluate(engine, DataLoader(ragged_rows(21, 30, {1}), 2), **text, labels="labels")]
    text.update(metrics=lambda logits, labels: token_accuracy(logits, *labels))
    text.update(loss_terms=lambda labels: dpd.causal_lm_terms(*labels))
    accuracies.append(dpd.evaluate(engine, DataLoader(ragged_rows(21, 30, {1}), 2), **text, labels=("labels",)))
    return found, errors, accuracies


@pytest.mark.parametrize("layout", [{}, {"tensor_ranks": 2}, pytest.param({"dual": True}, marks=dual_pipe)], ids=str)
def test_metrics_count_each_row_once_and_their_failures_are_named_on_every_rank(layout):
    results = launch(4, measure, **layout).results
    assert len({repr(result) for result in results}) == 1
    found, (raised, rubbish, no_function), accuracies = results[0]
    blocks = nn.Sequential(*map(Block, range(4)))
    for (count, kind), result in found.items():
        error = sum((blocks(row["x"]) - row["y"]).abs().mean().item() for row in map(sample, range(count))) / count
        assert math.isnan(result.metrics.pop("never"))
        expected = {"rows": 2**count - 1, "error": pytest.approx(error, abs=1e-5), "only in one micro-batch": 1.5}
        assert result.metrics == expected, kind

    model = nn.Sequential(*language_model())
    hits = []
    for row in ragged_rows(21, 30, {1}):
        targets = row["labels"][1:]
        hits += (model(row["ids"][None])[0, :-1].argmax(-1) == targets)[targets >= 0].tolist()
    assert 0 < sum(hits) < len(hits)
    assert [result.metrics for result in accuracies] == [{"accuracy": sum(hits) / len(hits)}] * 2

    assert "in metrics=fails_on_row_20: ZeroDivisionError" in raised
    assert "for 'mean', which isn't a pair" in rubbish
    assert "metrics='accuracy' isn't a function" in no_function


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (None, "it returned None"),
        (torch.ones(2, 3), "a Tensor of the shape [2, 3]"),
        ({1: (1, 1)}, "it returned {1: (1, 1)}"),
        ({"a": 0.5}, "0.5 for 'a'"),
        ({"a": (1, 2, 3)}, "isn't a pair"),
        ({"a": (torch.ones(4), 4)}, "the sum of 'a' is a Tensor of the shape [4]"),
        ({"a": ("1", 4)}, "the sum of 'a' is '1'"),
        ({"a": (1, None)}, "the count of 'a' is None"),
        ({"a": (1, -1)}, "the count of 'a' is -1.0"),
        ({"a": (1, math.nan)}, "the count of 'a' is nan"),
    ],
)
def test_what_is_not_a_sum_and_a_count_is_named(returned, words):
    with pytest.raises(dpd.DataError, match=re.escape(words)):
        ratios_of(returned)


def test_a_sum_that_is_not_a_number_spoils_a_metric_only_if_something_was_counted():
    total = add_ratios({"a": Ratio(1, 2), "b": Ratio(1, 2)}, ratios_of({"a": (math.nan, 0), "b": (math.nan, 1)}))
    assert total["a"].value == 0.5
    assert math.isnan(total["b"].value)


# The micro-batches have 0, 1 or 2 targets.
TARGETS = torch.tensor([-100 if row % 7 in (2, 3, 5) else row % WIDTH for row in range(24)])
INPUTS = torch.stack([sample(row)["x"] for row in range(24)])


def summed(inputs):
    return nn.functional.cross_entropy(*inputs, reduction="sum")


def without_loss_fn():
    def loader(count):
        return DataLoader(torch.utils.data.TensorDataset(INPUTS[:count], TARGETS[:count]), 2)

    def hit_rate(outputs, labels):
        return {"accuracy": (outputs[1].sum(), (labels >= 0).sum())}

    fields = {"inputs": (0, 1), "labels": 1, "loss_terms": lambda labels: (labels >= 0).sum()}
    engine = make_engine(2, layers=classifier(), loss_fn=None)
    result = dpd.evaluate(engine, loader(21), **fields, metrics=hit_rate)
    refusal = error_of(dpd.wrap, loader(24), engine, **fields)

    engine = make_engine(2, layers=classifier(summed), loss_fn=lambda total, labels: total * labels[-1])
    remedied = dpd.evaluate(engine, loader(21), **fields)
    data = dpd.wrap(loader(24), engine, **fields)
    losses = [engine.train_batch(data).item() for _ in data.steps(epochs=1)]

    engine = make_engine(2, loss_fn=nn.MSELoss(reduction="none"))
    vector = error_of(dpd.evaluate, engine, Rows(5), inputs="x", labels="y")
    return result, refusal, remedied, losses, vector, type(engine.module.loss_fn)


def test_loss_terms_where_the_last_layer_computes_the_loss():
    model = nn.Sequential(*classifier()[:-1])
    held_out_loss, hits = classify(model((INPUTS[:21], TARGETS[:21])))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    expected = []
    for batch in zip(INPUTS.split(8), TARGETS.split(8), strict=True):
        optimizer.zero_grad()
        loss, _ = classify(model(batch))
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    for result, refusal, remedied, losses, vector, loss_fn in launch(4, without_loss_fn).results:
        assert (result.loss, remedied.loss) == pytest.approx((held_out_loss.item(),) * 2, abs=1e-5)
        assert (result.loss_terms, result.metrics) == (len(hits), pytest.approx({"accuracy": hits.mean().item()}))
        assert "loss_fn=lambda total, labels: total * labels[-1]" in refusal
        assert losses == pytest.approx(expected, abs=1e-5)
        assert "one number for a micro-batch" in vector
        assert loss_fn is nn.MSELoss


def in_pairs():
    def metrics(outputs, labels):
        return {"pairs": (sum(first % 2 == 0 and second == first + 1 for first, second in labels[1].view(-1, 2)), 1)}

    engine = make_engine(2, dynamic_shape=True)
    options = {**FIELDS, "item": "global_step", "group_rows": 2, "metrics": metrics}
    refusal = error_of(dpd.evaluate, engine, DataLoader(Rows(40), 6), **options, max_samples=9)
    return refusal, dpd.evaluate(engine, DataLoader(Rows(40), 6), **options, max_samples=10)


def test_max_samples_parts_no_rows_that_belong_together():
    for refusal, result in launch(4, in_pairs).results:
        assert "Use a multiple of group_rows=2" in refusal
        assert (result.samples, result.metrics) == (10, {"pairs": 1})


def documented():
    examples = manual.examples("evaluation.md")
    rows = [{"input_ids": row["ids"], "labels": row["labels"]} for row in ragged_rows(21, 30)]
    givens = [
        {"engine": make_engine(2, layers=language_model(), loss_fn=dpd.causal_lm_loss), "held_out": rows},
        {
            "engine": make_engine(2, layers=classifier(), loss_fn=None),
            "held_out": list(zip(INPUTS, TARGETS.abs() % WIDTH, strict=True)),
        },
    ]
    results = []
    for code, given in zip(examples, [givens[0], *givens], strict=True):
        exec(code, scope := {"dpd": dpd, "torch": torch, "DataLoader": DataLoader, **given})
        results.append(scope["result"] if "result" in scope else scope["losses"])
    return results


def test_the_examples_of_the_page_on_evaluation_run():
    text, losses, classes = launch(2, documented).results[0]
    assert text.samples == len(losses) == 21
    assert losses.min() < text.loss < losses.max()
    assert 0 < text.metrics["top_1"] < text.metrics["top_5"] < 1
    _, hits = classify(nn.Sequential(*classifier()[:-1])((INPUTS, TARGETS.abs() % WIDTH)))
    assert classes.metrics == pytest.approx({"accuracy": hits.mean().item()})
