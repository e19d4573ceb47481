"""`regroup=True` changes which micro-batch a row is in, and nothing else."""

import json
from contextlib import closing

import deepspeed
import pytest
import torch
import torch.distributed as dist
from harness import launch
from hypothesis import given
from hypothesis import strategies as st
from simulation import Readers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from toy_models import saved_model
from transformers import AutoModelForCausalLM

import ds_pipeline_data as dpd
from ds_pipeline_data.models import model_config, pipeline_module, split_model

TOKENS = {"inputs": "tokens", "labels": "labels", "pad": {"tokens": 0, "labels": -100}}
LR = 0.1


class Uneven(torch.utils.data.Dataset):
    """A row's first token tells which it is. With `noisy`, its last is drawn afresh at each read."""

    def __init__(self, lengths, noisy=False):
        self.lengths, self.noisy = lengths, noisy

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, row):
        tokens = (torch.arange(self.lengths[row]) * 7 + row) % 250 + 1
        if self.noisy:
            tokens[-1] = torch.randint(1, 250, ())
        # Or padding on the left would make the first token a target.
        return {"tokens": tokens, "labels": torch.cat([torch.tensor([-100]), tokens[1:]])}


class Stored(Uneven):
    rows_are_stored = True


def collate_with_padding(samples):
    return {
        name: pad_sequence([sample[name] for sample in samples], True, fill) for name, fill in TOKENS["pad"].items()
    }


def unpadded(tokens):
    return [tuple(row[row != 0].tolist()) for row in tokens]


def rehearsed(source, size, per_step, **options):
    with closing(dpd.Rehearsal(source, size, per_step, digest=True, **options)) as run:
        return list(run.steps(max_steps=3)), json.dumps(run.state_dict())


@given(
    st.lists(st.integers(2, 40), min_size=5, max_size=30),
    st.integers(1, 4),
    st.integers(1, 5),
    st.sampled_from([None, dpd.causal_lm_terms]),
    st.sampled_from([{}, {"pad_side": "left"}, {"pad_multiple": 8}]),
    st.booleans(),
)
def test_a_step_keeps_its_rows_and_its_state_and_needs_no_more_memory(
    lengths, size, per_step, terms, padding, collates
):
    source = Uneven(lengths, noisy=True)
    if collates and "pad_side" not in padding:
        source = DataLoader(source, size, collate_fn=collate_with_padding)
    options = {**TOKENS, **padding, "loss_terms": terms}
    plain_steps, plain_state = rehearsed(source, size, per_step, **options)
    steps, state = rehearsed(source, size, per_step, regroup=True, **options)
    assert state == plain_state
    for (step, pairs), (plain_step, plain_pairs) in zip(steps, plain_steps, strict=True):
        batches = [tokens for tokens, _ in pairs]
        plain_batches = [tokens for tokens, _ in plain_pairs]
        assert sorted(unpadded(row for batch in batches for row in batch)) == sorted(
            unpadded(row for batch in plain_batches for row in batch)
        )
        assert (step.digest, step.loss_terms, len(pairs)) == (plain_step.digest, plain_step.loss_terms, per_step)
        assert max(batch.numel() for batch in batches) <= plain_batches[0].numel()
        for tokens, labels in pairs:
            longest = max(map(len, unpadded(tokens)))
            assert tokens.shape[1] == longest + -longest % padding.get("pad_multiple", 1)
            targets = (labels[0] if terms else labels).clamp(min=0)
            assert unpadded(targets) == [row[1:] for row in unpadded(tokens)]
            assert torch.equal(targets[targets > 0], tokens[targets > 0])
            assert terms or len(tokens) == size
        zeros = sum(int((batch == 0).sum()) for batch in batches)
        assert step.padding_share == pytest.approx(zeros / sum(batch.numel() for batch in batches))


def test_a_field_that_isnt_padded_stays_with_its_row_and_keeps_the_rows_few():
    rows = [{"tokens": torch.full((length,), length), "picture": torch.full((2, 2), length)} for length in range(1, 13)]
    options = {"inputs": ("tokens", "picture"), "labels": "tokens", "pad": {"tokens": 0}, "loss_terms": len}
    steps, _ = rehearsed(DataLoader(rows, 3, shuffle=True), 3, 4, regroup=True, **options)
    for (tokens, pictures), _ in steps[0][1]:
        assert torch.equal(tokens[:, 0], pictures[:, 0, 0])
        assert sorted(tokens[:, 0].tolist()) == list(range(tokens.shape[1] - 2, tokens.shape[1] + 1))


def test_parts_of_a_mixture_keep_micro_batches_of_their_own():
    parts = {name: [{"tokens": torch.full((n,), value)} for n in range(2, 12)] for name, value in [("a", 1), ("b", 2)]}
    options = {"inputs": "tokens", "labels": "tokens", "pad": {"tokens": 0}, "loss_terms": len}
    steps, _ = rehearsed(
        dpd.mix({name: DataLoader(rows, 2) for name, rows in parts.items()}, {"a": 1, "b": 1}),
        2,
        4,
        regroup=True,
        **options,
    )
    assert {len(set(tokens[:, 0].tolist())) for _, pairs in steps for tokens, _ in pairs} == {1}


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_token_at_a_rows_end_is_kept_though_it_is_also_the_fill(side):
    texts = [[0, 1, 2], [0, 1, 2, 3, 4]] if side == "left" else [[1, 2, 0], [1, 2, 3, 4, 0]]
    rows = [{"tokens": torch.tensor(text), "labels": torch.tensor([-100, *text[1:]])} for text in texts]
    options = TOKENS if side == "left" else {"inputs": "tokens", "labels": "tokens", "pad": {"tokens": 0}}
    steps, _ = rehearsed(DataLoader(rows, 1), 1, 2, regroup=True, pad_side=side, **options)
    assert [tokens[0].tolist() for tokens, _ in steps[0][1]] == texts


def test_empty_rows_that_come_together_get_a_position():
    rows = [{"tokens": torch.arange(length), "labels": torch.arange(length)} for length in (0, 5, 0, 4)]
    steps, _ = rehearsed(DataLoader(rows, 2), 2, 2, regroup=True, **TOKENS)
    _, pairs = steps[0]
    assert [tokens.shape for tokens, _ in pairs] == [(2, 1), (2, 5)]
    assert pairs[0][1].tolist() == [[-100], [-100]]


def test_a_batch_without_rows_leaves_the_step_as_it_is():
    def collate(counts):
        return dict.fromkeys(["tokens", "labels"], torch.ones(sum(counts), 3, dtype=torch.long))

    loader = DataLoader([0, 2], 1, collate_fn=collate)
    steps, _ = rehearsed(loader, 1, 2, regroup=True, loss_terms=dpd.causal_lm_terms, **TOKENS)
    assert [tokens.shape for tokens, _ in steps[0][1]] == [(0, 3), (2, 3)]


def test_a_field_without_rows_is_refused_in_the_name_of_the_option():
    loader = DataLoader(
        Uneven([3] * 4), 2, collate_fn=lambda rows: {**collate_with_padding(rows), "patches": torch.ones(5, 2)}
    )
    with pytest.raises(dpd.DataError, match=r"(?s)regroup=True moves single rows.*patches: float32\[5, 2\]"):
        rehearsed(loader, 2, 2, regroup=True, **{**TOKENS, "inputs": ("tokens", "patches")})


def test_a_row_that_its_new_reader_cant_read_is_named_on_every_reader():
    def make(replica):
        # Rows 4 and 5 are replica 0's before regrouping.
        return DataLoader(Stored([2, 3, 4, 5, *([None, None] if replica else [6, 7]), 8, 9]), 2)

    with (
        Readers(make, replicas=2, regroup=True, loss_terms=dpd.causal_lm_terms, **TOKENS) as readers,
        pytest.raises(dpd.DataError, match=r"replica 1.*gave this replica row [45] of the dataset, which it could not"),
    ):
        readers.steps(1)


def test_it_is_refused_without_fields_to_pad():
    with pytest.raises(dpd.DataError, match="regroup=True goes by the lengths of the fields that pad= names"):
        dpd.Rehearsal(Uneven([3] * 4), 2, inputs="tokens", labels="labels", regroup=True)


# On the engine

LENGTHS = [2 + row * row * 5 % 37 for row in range(50)]
STEP_ROWS = 12
STEPS = 4


def build(folder, dynamic_shape=True):
    split = split_model(model_config(folder))
    module = pipeline_module(split, 2, weights=folder, dynamic_shape=dynamic_shape, chunked_loss=True)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": STEP_ROWS // dist.get_world_size(),
        "gradient_clipping": 0.0,
    }
    return deepspeed.initialize(model=module, optimizer=torch.optim.SGD(module.parameters(), LR), config=config)[0]


def accuracy(logits, labels):
    return {"accuracy": ((logits.argmax(-1)[:, :-1] == labels[:, 1:]).sum(), dpd.causal_lm_terms(labels))}


def train_and_evaluate(folder):
    options = {**TOKENS, "loss_terms": dpd.causal_lm_terms, "shuffle": False}
    found = {}
    for kind in (Uneven, Stored):
        engine = build(folder)
        positions = []
        if engine.is_first_stage():
            engine.module.register_forward_pre_hook(lambda _, inputs, seen=positions: seen.append(inputs[0].numel()))
        losses = []
        state = None
        # It is switched at each resume.
        for regroup, last in [(True, 2), (False, 3), (True, STEPS)]:
            with dpd.wrap(kind(LENGTHS), engine, regroup=regroup, **options) as data:
                if state is not None:
                    data.load_state_dict(state)
                losses += [engine.train_batch(data_iter=data).item() for _ in data.steps(max_steps=last)]
                state = data.state_dict()
        work = sum(positions[: engine.micro_batches])
        result = dpd.evaluate(engine, kind(LENGTHS[:-1]), regroup=True, metrics=accuracy, **options)
        found[kind.__name__] = losses, result, work
    with pytest.raises(dpd.DataError, match="dynamic_shape=True"):
        dpd.wrap(Uneven(LENGTHS), build(folder, dynamic_shape=False), regroup=True, **options)
    return found


@pytest.fixture(scope="module")
def in_one_process(tmp_path_factory):
    """transformers' own losses, on each step as one batch."""
    folder = str(tmp_path_factory.mktemp("model"))
    saved_model("llama", folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.SGD(model.parameters(), LR)
    losses = []
    for start in range(0, STEPS * STEP_ROWS, STEP_ROWS):
        batch = collate_with_padding([Uneven(LENGTHS)[row] for row in range(start, start + STEP_ROWS)])
        loss = model(batch["tokens"], labels=batch["labels"]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    batch = collate_with_padding([Uneven(LENGTHS)[row] for row in range(len(LENGTHS) - 1)])
    output = model(batch["tokens"], labels=batch["labels"])
    hits, count = accuracy(output.logits, batch["labels"])["accuracy"]
    return folder, losses, output.loss.item(), hits.item() / count


@pytest.mark.parametrize("replicas", [1, 2])
def test_training_and_evaluation_equal_one_big_batch_in_one_process(in_one_process, replicas):
    folder, expected_losses, held_out_loss, held_out_accuracy = in_one_process
    job = launch(2 * replicas, train_and_evaluate, folder)
    for found in job.results:
        for losses, result, _ in found.values():
            assert losses == pytest.approx(expected_losses, abs=1e-5)
            assert (result.samples, result.loss) == (len(LENGTHS) - 1, pytest.approx(held_out_loss, abs=1e-5))
            assert result.metrics["accuracy"] == pytest.approx(held_out_accuracy)
    if replicas > 1:
        slowest = {kind: max(found[kind][2] for found in job.results) for kind in ("Uneven", "Stored")}
        assert slowest["Stored"] < slowest["Uneven"]
