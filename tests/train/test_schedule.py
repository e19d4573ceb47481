"""The learning rate's schedule, against transformers'; and that every key has a rule for a resume."""

import math
from fractions import Fraction

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from ds_pipeline_data.train.config import schema
from ds_pipeline_data.train.config.keys import key_paths, resume_rule
from ds_pipeline_data.train.config.schema import Train
from ds_pipeline_data.train.schedule import BatchSizes, plan_run


def factors(train, steps):
    plan = plan_run(train, BatchSizes(((0, 8),)), [], step=0, epoch_rows=None, epochs_done=None)
    return [plan.schedule.factor(done) for done in range(steps)]


def factors_of_transformers(make_scheduler, steps, **settings):
    """Theirs begins with a step at the rate 0, which ours leaves out."""
    scheduler = make_scheduler(torch.optim.SGD([torch.zeros(1)], lr=1), **settings)
    return [scheduler.lr_lambdas[0](step) for step in range(1, steps + 1)]


@given(st.integers(4, 200), st.integers(0, 40), st.sampled_from(["linear", "cosine"]))
def test_a_warm_up_ratio_and_a_decay_give_transformers_curve(steps, percent, decay):
    train = Train(steps=steps, warmup_ratio=percent / 100, decay=decay, final_lr_ratio=0)
    make_scheduler = getattr(transformers, f"get_{decay}_schedule_with_warmup")
    settings = {"num_warmup_steps": math.ceil(Fraction(percent * steps, 100)), "num_training_steps": steps}
    assert factors(train, steps) == pytest.approx(factors_of_transformers(make_scheduler, steps, **settings))


@given(st.integers(10, 200), st.integers(1, 4), st.integers(1, 50), st.sampled_from(["linear", "cosine"]))
def test_warm_up_stable_decay_gives_transformers_curve(steps, warmup, percent, decay):
    train = Train(steps=steps, warmup_steps=warmup, decay=decay, decay_ratio=percent / 100, final_lr_ratio=0)
    settings = {
        "num_warmup_steps": warmup,
        "num_decay_steps": math.ceil(Fraction(percent * steps, 100)),
        "num_training_steps": steps,
        "decay_type": decay,
    }
    expected = factors_of_transformers(transformers.get_wsd_schedule, steps, **settings)
    assert factors(train, steps) == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 9)), min_size=1, max_size=4), st.integers(1, 9))
def test_through_any_batch_sizes_an_epochs_rate_falls_with_its_rows(stretches, last_size):
    epoch_rows = 200
    sizes = BatchSizes(())
    step = 0
    rows = 0
    for steps, size in stretches:
        sizes = sizes.going_on(step, size)
        step += steps
        rows += steps * size
    train = Train(epochs=1, global_batch_size=last_size, decay="linear", final_lr_ratio=0)
    plan = plan_run(train, sizes.going_on(step, last_size), [], step=step, epoch_rows=epoch_rows, epochs_done=None)
    ends = list(range(rows + last_size, epoch_rows + last_size, last_size))
    assert plan.last_step == step + len(ends)
    found = [plan.schedule.factor(done) for done in range(step, plan.last_step)]
    assert found == pytest.approx([1 - end / ends[-1] for end in ends])


def test_every_key_has_a_rule_for_a_resume():
    paths = list(key_paths(schema.Config))
    keys = [path for path in paths if not any(other.startswith(f"{path}.") for other in paths)]
    assert len(keys) > 70
    assert [key for key in keys if resume_rule(schema.Config, key) is None] == []
