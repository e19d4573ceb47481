"""Other optimizers resume exactly, and move exactly or are refused by name. docs/guides/checkpoints.md lists them."""

import pytest
import torch
from harness import launch
from other_optimizers import engine_with, schedule_free
from toys import FIELDS, Block, Rows, adamw, error_of, make_engine, train

import ds_pipeline_data as dpd

SAVED_AT = 3
LAST = 6
MOVES = None
STATISTICS = "Prodigy keeps running statistics in its parameter groups: ['d', "
# By optimizer and ZeRO stage: what happens on other stages, and on other replicas.
CASES = {
    ("optimi", 0): (MOVES, MOVES),
    ("optimi", 1): (MOVES, MOVES),
    ("optimi in bf16", 0): (MOVES, MOVES),
    ("prodigy", 0): (STATISTICS, MOVES),
    ("prodigy", 1): (STATISTICS, STATISTICS),
    ("schedule-free", 0): (MOVES, MOVES),
    ("schedule-free", 1): (MOVES, MOVES),
    ("schedule-free, saved in eval mode", 0): (MOVES, MOVES),
    ("8-bit", 0): (MOVES, MOVES),
    ("8-bit", 1): ("AdamW8bit keeps '__bnb_optimizer_quant_state__'",) * 2,
    ("torch's muon", 0): (MOVES, MOVES),
    ("deepspeed's muon", 0): (MOVES, MOVES),
    ("deepspeed's muon", 1): ("MuonWithAuxAdam keeps 'momentum_buffer' in a layout of its own",) * 2,
    ("placeholder", 0): (MOVES, MOVES),
    ("placeholder with a dummy", 0): (MOVES, MOVES),
    ("counting", 0): (MOVES, MOVES),
    ("normalising", 0): ("Normalising keeps running statistics in its attributes: ['norm']", MOVES),
    ("wide momentum in bf16", 0): (MOVES, MOVES),
    ("one for each", 0): ("a state_dict of its own making",) * 2,
}


def weights(engine):
    return {name: parameter.tolist() for name, parameter in engine.module.named_parameters()}


def finish(engine, data, last=LAST):
    # Schedule-free optimizers refuse to step in eval mode, in which they are built and may have been saved.
    getattr(engine.basic_optimizer, "train", int)()
    train(engine, data, max_steps=last)
    return weights(engine)


def uninterrupted(engine, data, name, folder):
    finish(engine, data, SAVED_AT)
    if "eval mode" in name:
        engine.basic_optimizer.eval()
    data.save_checkpoint(folder, wait=False)
    return finish(engine, data)


def resumed(engine, data, name, folder):
    """The weights at the end, or the refusal."""
    before = weights(engine)
    error = error_of(data.load_checkpoint, folder)
    if error is None:
        assert engine.global_steps == SAVED_AT
        return finish(engine, data)
    assert weights(engine) == before
    # The other remedy, the layout that saved it, is a case of its own.
    assert "load_optimizer_states=False" in error
    data.load_checkpoint(folder, load_optimizer_states=False)
    assert finish(engine, data, SAVED_AT + 1) != before
    return error


def run_all(folder, name, zero, jobs):
    """Each job is what to do, the stages to do it on, and the checkpoint's name."""
    found = []
    for work, stages, checkpoint in jobs:
        engine = engine_with(name, stages, zero)
        with dpd.wrap(Rows(50), engine, **FIELDS, seed=0) as data:
            found.append(work(engine, data, name, folder / checkpoint))
    return found


def outcomes(world, *arguments):
    """For each job, all stages' weights, or the error that all ranks raised."""
    found = []
    for by_rank in zip(*launch(world, run_all, *arguments).results, strict=True):
        if isinstance(by_rank[0], str):
            assert len(set(by_rank)) == 1
            found.append(by_rank[0])
        else:
            found.append({name: value for held in by_rank for name, value in held.items()})
    return found


def check(found, uninterrupted_weights, refusal):
    if refusal is MOVES:
        assert found == uninterrupted_weights
    else:
        assert refusal in found
        assert "Group the parameters" not in found


@pytest.mark.parametrize(("name", "zero"), CASES)
def test_it_resumes_exactly_and_moves_exactly_or_is_refused(tmp_path, name, zero):
    on_other_stages, on_other_replicas = CASES[name, zero]
    jobs = [
        (uninterrupted, 2, "2x1"),
        (uninterrupted, 1, "1x2"),
        (resumed, 2, "2x1"),
        (resumed, 1, "1x2"),
        (resumed, 2, "1x2"),
    ]
    of_2x1, of_1x2, own_2x1, own_1x2, split = outcomes(2, tmp_path, name, zero, jobs)
    assert own_2x1 == of_2x1
    assert own_1x2 == of_1x2
    check(split, of_1x2, on_other_stages)
    joined, on_one_replica = outcomes(1, tmp_path, name, zero, [(resumed, 1, "2x1"), (resumed, 1, "1x2")])
    check(joined, of_2x1, on_other_stages)
    check(on_one_replica, of_1x2, on_other_replicas)


def rolled_back(engine, data, name, folder):
    data.save_checkpoint(folder)
    first = finish(engine, data)
    data.load_checkpoint(folder)
    assert finish(engine, data) == first
    return first


def test_going_back_to_the_start_undoes_what_training_did_to_attributes(tmp_path):
    assert outcomes(1, tmp_path, "counting", 0, [(rolled_back, 1, "start")])[0]


def in_and_out_of_zero(folder):
    found = []
    for name, zero, work in [
        ("optimi", 0, uninterrupted),
        ("optimi", 1, resumed),
        ("schedule-free", 1, uninterrupted),
        ("schedule-free", 0, resumed),
    ]:
        found += run_all(folder, name, zero, [(work, 1, name)])
    return found


def test_state_moves_into_zero_and_out_of_it(tmp_path):
    for plain, into_zero, under_zero, out_of_zero in launch(2, in_and_out_of_zero, tmp_path).results:
        assert into_zero == plain
        assert out_of_zero == under_zero


def regrouped(folder):
    def two_groups(module):
        first, *others = module.parameters()
        return torch.optim.AdamW([{"params": [first], "lr": 0.1}, {"params": others}])

    engine = make_engine(1, optimizer=two_groups)
    data = dpd.wrap(Rows(50), engine, **FIELDS)
    expected = uninterrupted(engine, data, "", folder)
    found = []
    for optimizer in (adamw, two_groups):
        engine = make_engine(1, optimizer=optimizer)
        found.append(resumed(engine, dpd.wrap(Rows(50), engine, **FIELDS), "", folder))
    return expected, *found


def test_the_advice_to_regroup_is_for_settings_and_works(tmp_path):
    ((expected, in_one_group, as_they_were),) = launch(1, regrouped, tmp_path).results
    assert "Group the parameters as they were" in in_one_group
    assert as_they_were == expected


def with_a_parameter_that_thaws(folder):
    found = []
    for zero, work in [(0, uninterrupted), (1, resumed)]:
        layers = [Block(index) for index in range(2)]
        layers[1].unused = torch.nn.Parameter(torch.ones(2), requires_grad=work is resumed)
        engine = make_engine(
            1,
            layers=layers,
            optimizer=lambda module: schedule_free(module.parameters()),
            config={"zero_optimization": {"stage": zero}},
        )
        found.append(work(engine, dpd.wrap(Rows(50), engine, **FIELDS), "", folder))
    return found


def test_state_that_a_parameter_lacks_is_not_made_up_of_zeros(tmp_path):
    ((_, error),) = launch(1, with_a_parameter_that_thaws, tmp_path).results
    assert "has 'z' for 0.linear.weight but none yet for 1.unused" in error


def limits_under_zero():
    engine = engine_with("schedule-free", 1, zero=1)
    before = finish(engine, dpd.wrap(Rows(50), engine, **FIELDS), SAVED_AT)
    engine.basic_optimizer.eval()
    assert weights(engine) == before
    engine = engine_with("torch's muon", 1, zero=1)
    with pytest.raises(ValueError, match="2D"):
        finish(engine, dpd.wrap(Rows(50), engine, **FIELDS))


def test_the_limits_that_the_docs_give_for_zero_still_hold():
    launch(1, limits_under_zero)
