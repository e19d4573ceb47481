"""The YAML file and its overrides."""

import pytest
from harness import ROOT

from ds_pipeline_data.train.config.checks import accumulation_steps
from ds_pipeline_data.train.config.errors import ConfigError
from ds_pipeline_data.train.config.loading import load_config
from ds_pipeline_data.train.config.schema import Train
from ds_pipeline_data.train.config.settings import dump_config
from ds_pipeline_data.train.schedule import Schedule

QUICKSTART = ROOT / "configs/quickstart.yaml"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=3", "train.stepz isn't a key. The nearest valid key is train.steps"),
        ("steps=3", "nearest valid key is train.steps"),
        ("data.sources.docs.wieght=1", "nearest valid key is data.sources.docs.weight"),
        ("train.steps=many", "train.steps is 'many'. Give a whole number"),
        ("train.steps=2.5", "train.steps is 2.5. Give a whole number"),
        ("train.steps=yes", "train.steps is True. Give a number"),
        ("train.betas=[0.9]", "train.betas is .0.9.. Give 2 values"),
        ("train=[1]", "puts a list where the file has keys"),
        ("data.item=batch", "data.item is 'batch'. Use one of sample, micro_batch"),
        ("eval.sets.a={path: a, options: {pad_side: up}}", "eval.sets.a.options.pad_side is 'up'"),
        ("eval.sets.a={path: a, options: {seed: 1}}", "eval.sets.a.options.seed isn't a key"),
        ("train.steps=0", "train.steps is 0. It must be above 0"),
        ("train.lr=.nan", "train.lr is nan"),
        ("train.lr_scale=0", "train.lr_scale is 0"),
        ("train.decay=cos", "train.decay is 'cos'. Use one of none, linear, cosine"),
        ("train.micro_batch_size=5", "multiple of train.micro_batch_size, 5"),
        ("seed=99999999999999999999999", "seed is 9+. It must be below"),
        ("data.sources.docs=null", "data.sources is {}"),
        ("train={decay: linear, final_lr_ratio: 2}", "The rate would rise"),
        ("train=3", "train must hold keys"),
        ("train.steps", "must be key=value"),
        ("train.betas=[1", "isn't valid YAML"),
        ("data.sources.docs.prompt=q", "prompt and data.sources.docs.completion go together"),
        ("data.sources.docs.validation=1", "data.sources.docs.validation is 1"),
        ("data.sources.more.weight=1", "data.sources.more.path is None"),
        ("data.skip_steps=[[5,2]]", "data.skip_steps is"),
        ("stop.signals=[SIGKILL]", "stop.signals is 'SIGKILL'"),
        ("model.attention=flash_attention_3", "model.attention is 'flash_attention_3'. It needs half precision"),
        ("data.pin_memory=maybe", "data.pin_memory is 'maybe'. Give true or false"),
        ("deepspeed.train_batch_size=8", "Set train.global_batch_size instead"),
        ("deepspeed.zero_optimization.stage=2", "only 0 or 1"),
    ],
)
def test_a_bad_key_or_value_is_refused_with_its_path(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(QUICKSTART, [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n\tsteps: 3\n", "line 2 isn't valid YAML.*Indent with spaces"),
        (b"seed: 1\nseed: 2\n", "line 2.*duplicate key.*Correct that line"),
        ("".join(f"{' ' * depth}a:\n" for depth in range(200)).encode(), "nested too deeply"),
        (b"data: {sources: {2024: {path: a}}}\n", "under data.sources.* 2024. Put quotes"),
        (b"- a\n", "keys and values"),
        (b"seed: 1\n# caf\xe9\n", "line 2 isn't UTF-8"),
        (b"output_dir: 2024_01\n", "output_dir must be text.*202401.*quotes"),
        (b"output_dir: ???\n", "output_dir"),
        (b"train: {lr: '???'}\n", "train.lr is [?]+, which stands for"),
        (b"seed: !!int x\n", "doesn't fit the type"),
        (b"seed: 1\n---\nseed: 2\n", "expected a single document"),
        (b"train.lr: 1\n", "on the lines below its name"),
        (b"model:\n  lora:\n  stages: 2\n", "model.lora has nothing below it"),
        (b"", "output_dir"),
        (b"#" * 2**21, "limit of 1 MiB"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "run.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=f"run.yaml.*{message}"):
        load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    (path := tmp_path / "run.yaml").write_bytes(
        (QUICKSTART.read_text() + "\neval:\n").replace("\n", "\r\n\r\n").encode(encoding)
    )
    assert load_config(path) == load_config(QUICKSTART)


def test_text_stays_text_in_overrides_and_in_the_saved_config(tmp_path):
    config = load_config(
        QUICKSTART, ["output_dir=007", "data.sources.docs.text=no", r"data.chat_template={{ a }}: \${b} #c"]
    )
    assert (config.output_dir, config.data.sources["docs"].text, config.data.chat_template) == (
        "007",
        "no",
        "{{ a }}: ${b} #c",
    )
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "saved.yaml") == config


@pytest.mark.parametrize(
    ("written", "value"), [(r'"\n"', "\n"), ("': '", ": "), (r"\n", r"\n"), ('"a" or "b"', '"a" or "b"')]
)
def test_quotes_in_an_override_mean_what_they_do_in_the_file(written, value):
    source = "data.sources.docs"
    config = load_config(QUICKSTART, [f"{source}={{prompt: q, completion: a}}", f"{source}.separator={written}"])
    assert config.data.sources["docs"].separator == value


def test_null_leaves_a_key_out_and_a_glob_needs_no_quotes():
    config = load_config(QUICKSTART, ["train.lr=null", "checkpoint.keep=null", "data.sources.docs.path=*.jsonl"])
    assert (config.train.lr, config.checkpoint.keep, config.data.sources["docs"].path) == (1e-4, None, "*.jsonl")


OPTIMIZER = "deepspeed.optimizer={type: Adam}"
SCHEDULER = "deepspeed.scheduler={type: WarmupLR, params: {warmup_max_lr: 0.1}}"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.lr=2e-5", OPTIMIZER], "train.lr is 2e-05, but deepspeed.optimizer.params.lr, which is left at its"),
        (["train.lr=1e-4", OPTIMIZER], "train.lr is 0.0001, but deepspeed.optimizer.params.lr"),
        (["train={lr: null, weight_decay: 0}", OPTIMIZER], "deepspeed.optimizer.params.weight_decay"),
        (["train.warmup_steps=0", SCHEDULER], "warmup_max_lr, which is 0.1, takes its place"),
        (["train.final_lr_ratio=0"], "train.final_lr_ratio is 0.0, which would do nothing: train.decay is none"),
        (["train.decay_steps=9"], "train.decay_steps is 9, which would do nothing"),
        (["eval.every=5"], "eval.every is 5, which would do nothing: nothing is evaluated"),
        (["checkpoint.best_mode=max"], "checkpoint.best isn't set"),
        (["data.max_skips=3"], "data.on_error isn't skip"),
        (["data.pad_multiple=8", "data.sources.docs.packing=concatenate"], "nothing is padded"),
        (["deepspeed.pipeline.stages=4"], "never uses. Set model.stages instead"),
        (["train={warmup_steps: 0, betas: [0.5, 0.6]}", "deepspeed.scheduler.type=OneCycle"], "sets them itself"),
        (["data.sources.docs.path=some/set", "eval.sets.test.path=some/set"], "it would be the training data"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config(QUICKSTART, overrides)


@pytest.mark.parametrize("rate", ["train.lr=null", "deepspeed.optimizer.params.lr=${train.lr}"])
def test_a_config_with_deepspeeds_optimizer_is_saved_as_one_that_loads(tmp_path, rate):
    config = load_config(QUICKSTART, [OPTIMIZER, rate])
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "saved.yaml") == config


def test_accumulation_steps_follow_from_the_global_batch():
    config = load_config(QUICKSTART)
    assert [accumulation_steps(config, ranks) for ranks in (2, 4, 8)] == [4, 2, 1]
    for ranks, message in [(3, "model.stages is 2.*3 ranks"), (6, "multiple of 9")]:
        with pytest.raises(ValueError, match=message):
            accumulation_steps(config, ranks)


def test_the_learning_rate_warms_up_and_decays():
    def factors(decay):
        return [Schedule(Train(warmup_steps=2, decay=decay, final_lr_ratio=0.2), 6).factor(done) for done in range(7)]

    assert factors("none") == [0.5, 1, 1, 1, 1, 1, 1]
    assert factors("linear") == pytest.approx([0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2])
    assert factors("cosine") == pytest.approx([0.5, 1, 0.883, 0.6, 0.317, 0.2, 0.2], abs=1e-3)
