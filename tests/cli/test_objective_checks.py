"""What `check` and `plan` say of an objective."""

import pytest
import torch
from commands import ask
from manual import examples
from toy_corpora import sums, write_lines
from toy_pairs import DPO, LORA, REWARD, WHOLE, settings_in
from transformers import AutoModelForSequenceClassification

from ds_pipeline_data.cli.main import main
from ds_pipeline_data.corpus import load_tokenizer
from ds_pipeline_data.train.config.loading import load_config


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("objective_checks")
    write_lines(root / "sums.jsonl", sums(3))
    (root / "prose.txt").write_text("Words.")
    common = settings_in(root, f"data.cache_dir={root / 'cache'}")
    AutoModelForSequenceClassification.from_pretrained(root / "base", num_labels=1).save_pretrained(
        root / "reward_model"
    )
    load_tokenizer("bytes").save_pretrained(root / "reward_model")
    return lambda *more: [*common, f"output_dir={root / 'run'}", *(word.replace("ROOT", str(root)) for word in more)]


@pytest.mark.parametrize(
    ("config", "override", "reference"), [(DPO, LORA, "without_adapters"), (DPO, WHOLE, "stored"), (REWARD, LORA, None)]
)
def test_check_names_the_reference_and_shows_a_pair(settings, capsys, config, override, reference):
    found = ask(capsys, "check", config, *settings(override), "--steps", 2)
    assert (found["objective"]["reference"], found["objective"]["terms"]) == (reference, "pairs")
    assert (found["steps_per_epoch"], found["sources"]["pairs"]["rows"], found["resume"]["exact"]) == (5, 40, True)
    example = found["examples"]["sources"]["pairs"]
    assert [example[answer]["trained_on"] for answer in ("chosen", "rejected")] == [" That is 0.<|end|>", " No<|end|>"]


def own(name):
    return f"objective.type=user_objectives:{name}"


REFUSALS = [
    (DPO, ["objective.type=causal_lm"], "set objective.type to dpo or reward"),
    (DPO, ["objective.type=causal_lm", "data.sources.pairs.chosen=good"], "objective.type is causal_lm"),
    (DPO, ["data.sources.pairs.path=ROOT/sums.jsonl"], "no column 'chosen'"),
    (DPO, ["data.sources.pairs.path=ROOT/prose.txt"], "have no columns"),
    (DPO, ["eval.sets.held_out.path=null"], "eval.sets.held_out.path is None"),
    (DPO, ["model.name=ROOT/reward_model"], "its head would be dropped"),
    (DPO, ["objective.type=kto"], "Use one of causal_lm, dpo, reward, or module:Class"),
    (DPO, ["objective.loss_type=ipo"], "Here it is objective.loss"),
    (DPO, ["objective.beta=0"], "objective.beta is 0"),
    (REWARD, ["objective.beta=0.3"], "objective.beta is 0.3, which would do nothing"),
    (DPO, ["objective.arguments={beta: 1}"], "which takes objective.beta and objective.loss"),
    (
        DPO,
        ["data.sources.pairs.packing=best_fit", "data.regroup=false"],
        "packing is 'best_fit', but the records are pairs",
    ),
    (DPO, ["data.sources.pairs.on_long=cut"], "on_long is 'cut', but the records are pairs"),
    (DPO, ["data.labels=input_ids"], "data.labels is 'input_ids', but objective.type is dpo"),
    (
        DPO,
        [WHOLE, "data.sources.pairs.streaming=true", "train.steps=9"],
        "streaming is True, but objective.type is dpo",
    ),
    (DPO, [WHOLE, "data.prepare=copy:copy"], "data.prepare is 'copy:copy', but objective.type is dpo"),
    (DPO, ["checkpoint={best: held_out.accuracy, best_mode: null}"], "Say which way is better"),
    (DPO, ["data.group_rows=2"], "a pair is one row already"),
    (DPO, [own("Mean")], "isn't a sum over the rows"),
    (DPO, [own("PartlyMean")], "isn't a sum over the rows"),
    (REWARD, [own("Undeclared")], "give the class additive = False"),
    (DPO, [own("SmallMean")], "it doesn't double for twice the rows"),
    (DPO, [own("Centred"), "train.micro_batch_size=2"], "a row alone gets another gradient"),
    (DPO, [own("InTwos"), "train.micro_batch_size=2"], "must take any rows alone unless"),
    (DPO, [own("ByPaddedLength")], "changes with more padding"),
    (DPO, [own("OneTerm")], "loss_terms is 1, and 1 for twice the rows"),
    (DPO, [own("RandomTerms")], "loss_terms draws random numbers"),
    (DPO, [own("MeanAsMetric")], "the metric 'again' as a mean and a count"),
    (DPO, [own("Counting")], "changes self.calls from one call to the next"),
    (DPO, [own("CountingForLater")], "a schedule can read outputs.step"),
    (DPO, [own("LateBound")], "such as a loop's variable"),
    (DPO, [own("Capturing")], "Pass it as a field"),
    (DPO, [own("Rewrapped")], "doesn't depend on the model"),
    (DPO, [own("Overwriting")], "it changes batch['labels']"),
    (DPO, [own("Replacing")], "it changes batch['labels']"),
    (DPO, [own("WithScalarField")], "bind anything else to the function with functools.partial"),
    (DPO, [own("AsDataclass"), "objective.beta=0.3"], "Give your class objective.arguments.beta"),
    (DPO, [own("OwnGenerator")], "only from the global generators"),
    (DPO, [own("OfLogits")], "Use per_token(function)"),
    (DPO, [own("OfInputs")], "the batch has ['labels'], and no 'input_ids'"),
    (DPO, [own("ReducedInside")], "with an entry for each token"),
    (DPO, [own("WithWeights")], "whose temperature has weights"),
    (REWARD, ["model.config.output_router_logits=true"], "has no routers' loss"),
    (DPO, ["checkpoint.best=held_out.perplexity"], "use one of held_out.loss, held_out.accuracy"),
    (DPO, ["model.lora.task_type=SEQ_CLS"], "this is a language model"),
    (DPO, ["stop.patience=2"], "Set checkpoint.best and eval.every"),
    (DPO, ["eval.generate.max_new_tokens=5"], "eval.generate.prompts is empty"),
    (DPO, ["eval.generate.prompts=[{Question: one}]"], "in quotes if it holds a colon"),
    (DPO, ["eval.generate={prompts: [Hi], max_new_tokens: 5000}"], "more than the model's 2,048 positions"),
    (REWARD, ["eval.generate.prompts=[Hi]"], "gives scores and no text"),
    (DPO, ["objective.type=json:JSONDecoder"], "Make that a subclass"),
    (DPO, [own("SimPO"), "objective.arguments={gamma: 1}"], "can't be made with ['gamma']"),
    (DPO, [own("OfText")], "whose column 'rating' has the type 'str'"),
    (DPO, [own("Unsummed")], "Return the sum of its terms"),
    (DPO, [own("Detached")], "doesn't depend on the model"),
    (DPO, [own("Clashing")], "a metric called 'step'"),
    (DPO, [own("Averaged")], "{name: (sum, count)}"),
    (DPO, [own("WithoutReference")], "needs_reference = True"),
]


@pytest.mark.parametrize(("config", "overrides", "words"), REFUSALS, ids=[" ".join(case[1]) for case in REFUSALS])
def test_what_an_objective_cant_work_with_is_refused_by_name(settings, capsys, config, overrides, words):
    assert main(["check", str(config), *settings(*overrides), "--steps", "1"]) in (1, 2)
    assert words in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("seed", range(4))
def test_a_random_sum_is_never_taken_for_a_mean_and_is_said_to_be_unchecked(settings, caplog, seed):
    torch.manual_seed(seed)
    assert main(["check", str(DPO), *settings(own("HalfThePairs"), "train.micro_batch_size=1"), "--steps", "1"]) == 0
    assert "draws random numbers, so it can't be checked" in caplog.text


def test_a_loss_that_overflows_on_the_stand_in_is_said_to_be_unchecked(settings, caplog):
    assert main(["check", str(DPO), *settings(own("Overflowing")), "--steps", "1"]) == 0
    assert "isn't finite with random logits or scores, so it can't be checked" in caplog.text


@pytest.mark.parametrize(
    ("name", "regroups"),
    [("Caching", True), ("Focal", True), ("Decaying", True), ("ByPaddedLength", False)],
)
def test_an_unusual_sum_passes_every_check(settings, caplog, name, regroups):
    overrides = settings(own(name), "train.micro_batch_size=2", f"data.regroup={regroups}", "data.sequence_length=40")
    assert main(["check", str(DPO), *overrides, "--steps", "1"]) == 0
    assert "can't be checked" not in caplog.text


def test_rows_may_depend_on_each_other_if_the_objective_says_so(settings, capsys):
    assert (
        ask(capsys, "check", REWARD, *settings(own("InBatchNegatives")), "--steps", 1)["objective"]["terms"] == "pairs"
    )


def test_plan_counts_both_answers_and_a_score_head_and_needs_no_data(settings, capsys):
    def stages(config, *overrides):
        overrides = settings(*overrides, "data.sources.pairs.path=absent.jsonl", "model.partition=[2,1]")
        return ask(capsys, "plan", config, *overrides, "--gpus", 2, "--gpu-memory", "1GB")["stages"]

    of_text = ["objective.type=causal_lm", "data.sources.pairs.packing=none", "eval.sets.held_out.packing=none"]
    two_rows = stages(DPO, WHOLE, *of_text, "train.micro_batch_size=2")
    dpo, reward = stages(DPO, WHOLE), stages(REWARD)
    for found in (dpo, reward):
        assert found[0]["activation_memory"] == pytest.approx(two_rows[0]["activation_memory"], rel=1e-3)
    # In place of a copy of the tied embedding, of 257 rows, a head of one row.
    assert dpo[1]["weight_memory"] - reward[1]["weight_memory"] == 256 * 24 * 4


def test_the_guides_settings_for_samples_and_early_stopping_are_valid(tmp_path, settings):
    (example,) = examples("objectives.md", "Samples and early stopping", "yaml")
    (tmp_path / "run.yaml").write_text(DPO.read_text().partition("\neval:")[0] + "\n" + example)
    config = load_config(tmp_path / "run.yaml", ["data.sources.pairs.path=my.jsonl"])
    assert (len(config.eval.generate.prompts), config.stop.patience) == (2, 3)
