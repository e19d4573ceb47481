"""Engines with their own `train_batch` and `eval_batch`, against one plain PyTorch process."""

import itertools

import pytest
import torch
from harness import launch
from torch import nn
from torch.utils.data import DataLoader
from toy_engines import (
    BareEngine,
    PenalisingEngine,
    ReportingEngine,
    ThinEngine,
    classifier,
    classify,
    subclassed_engine,
)
from toys import WIDTH, error_of, sample

import ds_pipeline_data as dpd

FIELDS = {"inputs": ("x", "target"), "labels": "row"}
# With 2 replicas: one has nothing; one has a call more; several steps and a short batch.
SIZES = (1, 5, 37)
STEPS = 4


def rows(count):
    return [{"x": sample(row)["x"], "target": row * 5 % WIDTH, "row": row} for row in range(count)]


def hits_and_rows(outputs, labels):
    return {"accuracy": (outputs[1].sum(), len(outputs[1])), "row": (labels.sum(), len(labels))}


def rows_only(outputs, labels):
    return {"row": (labels.sum(), len(labels))}


def build(kind, stages):
    if kind == "reporting":
        return subclassed_engine(ReportingEngine, stages, classifier()), hits_and_rows
    return subclassed_engine(ThinEngine, stages, classifier(lambda inputs: classify(inputs)[0])), rows_only


def run(kind, stages, steps, folder):
    engine, metrics = build(kind, stages)
    found = []
    with dpd.wrap(held(40), engine, **FIELDS) as data:
        engine.set_dataiterator(data)
        data.load_checkpoint(folder / kind, missing_ok=True)
        for _ in data.steps(max_steps=steps):
            loss = engine.train_batch()[0].item()
            results = [dpd.evaluate(engine, held(size), **FIELDS, metrics=metrics, progress=False) for size in SIZES]
            found.append((loss, results))
        data.save_checkpoint(folder / kind)
    return found


def held(size):
    return DataLoader(rows(size), 2)


def forget_the_iterator(folder):
    """The engine still has the loader of the program that is being ported."""
    engine, _ = build("thin", 2)
    engine.set_dataiterator(itertools.repeat(((torch.ones(2, WIDTH), torch.ones(2).long()), torch.ones(2))))
    data = dpd.wrap(held(40), engine, **FIELDS)
    under_steps = error_of(lambda: [engine.train_batch() for _ in data.steps(max_steps=3)])
    return under_steps, error_of(dpd.wrap(held(40), engine, **FIELDS).save_checkpoint, folder / "forgot")


def first_job(folder):
    return {kind: run(kind, 2, 2, folder) for kind in ("reporting", "thin")}, forget_the_iterator(folder)


def second_job(folder):
    return {kind: run(kind, 3, STEPS, folder) for kind in ("reporting", "thin")}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("subclasses")
    return launch(4, first_job, folder).results, launch(3, second_job, folder).results


def plain_run():
    model = nn.Sequential(*classifier()[:-1])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    batch = next(iter(DataLoader(rows(40), 40)))
    for start in range(0, 8 * STEPS, 8):
        optimizer.zero_grad()
        loss, _ = classify(model((batch["x"][start : start + 8], batch["target"][start : start + 8])))
        loss.backward()
        optimizer.step()
        yield loss.item(), [classify(model((batch["x"][:size], batch["target"][:size]))) for size in SIZES]


@pytest.mark.parametrize("kind", ["reporting", "thin"])
def test_a_subclass_trains_evaluates_and_resumes_on_another_layout(jobs, kind):
    first, second = [found[kind] for found, _ in jobs[0]], [found[kind] for found in jobs[1]]
    assert first == [first[0]] * 4
    assert second == [second[0]] * 3
    for (loss, results), (plain_loss, plain_results) in zip(first[0] + second[0], plain_run(), strict=True):
        assert loss == pytest.approx(plain_loss, abs=1e-5)
        for size, result, (held_out_loss, hits) in zip(SIZES, results, plain_results, strict=True):
            assert (result.samples, result.loss) == (size, pytest.approx(held_out_loss.item(), abs=1e-5))
            accuracy = {"accuracy": hits.mean().item()} if kind == "reporting" else {}
            assert result.metrics == pytest.approx({"row": (size - 1) / 2, **accuracy})


def test_an_engine_that_trains_on_another_iterator_is_told_to_take_ours(jobs):
    """`run` follows the advice."""
    for _, (under_steps, in_a_bare_loop) in jobs[0]:
        assert "took step 1 without asking this data" in under_steps
        assert "engine.set_dataiterator(data)" in under_steps
        assert "restart" not in under_steps
        assert "engine.set_dataiterator(data)" in in_a_bare_loop


def other_subclasses():
    def evaluate(engine, **fields):
        return dpd.evaluate(engine, held(5), **fields, metrics=rows_only)

    def build(kind):
        return subclassed_engine(kind, 2, classifier()[:-1], loss_fn=lambda outputs, labels: classify(outputs)[0])

    bare = build(BareEngine)
    bare.passes = 2
    refusal = error_of(evaluate, bare, **FIELDS)
    bare.passes = 1
    found = [evaluate(build(PenalisingEngine), **FIELDS), evaluate(bare, **FIELDS)]
    bare.set_batch_fn(lambda batch: ((batch["x"], batch["target"]), batch["row"]))
    return refusal, [*found, evaluate(bare)]


def test_evaluation_takes_the_loss_of_the_subclass_or_says_why_it_cannot():
    batch = next(iter(DataLoader(rows(5), 5)))
    loss = classify(nn.Sequential(*classifier()[:-1])((batch["x"], batch["target"])))[0].item()
    for refusal, results in launch(4, other_subclasses).results:
        assert "doesn't compute one loss for each micro-batch" in refusal
        assert [result.loss for result in results] == pytest.approx([loss + 100, loss, loss], abs=1e-4)
        assert [result.metrics for result in results] == [{"row": 2}] * 3
