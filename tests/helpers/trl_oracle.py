"""TRL's trainers in one plain process, with none of our code."""

import tempfile

import torch
from peft_oracle import base_model, with_adapter
from transformers import AutoModelForSequenceClassification, AutoTokenizer

STEPS = 10
PAIRS_IN_STEP = 4
LR = 2e-3
# The same optimizer and schedule for the YAML run.
OUR_SETTINGS = [
    f"train={{steps: {STEPS}, epochs: null, global_batch_size: {PAIRS_IN_STEP}, lr: {LR}, betas: [0.9, 0.999]}}",
    "train={warmup_steps: 0, decay: none}",
    "data.shuffle=false",
    "deepspeed.gradient_clipping=1.0",
]
_THEIR_NAMES = {
    "dpo": {
        "accuracy": "rewards/accuracies",
        "margin": "rewards/margins",
        "chosen_reward": "rewards/chosen",
        "rejected_reward": "rewards/rejected",
    },
    "reward": {"accuracy": "accuracy", "margin": "margin"},
}


def trl_run(objective, folder, records, held_out, adapter=None, quantize=None, **settings):
    """Each step's loss and metrics by our names, on consecutive records; and those of `held_out` at the end."""
    import datasets
    import trl

    if objective == "dpo":
        trainer_class, config_class = trl.DPOTrainer, trl.DPOConfig
        model = base_model(folder, quantize)
        others = {} if adapter else {"ref_model": base_model(folder)}
    else:
        trainer_class, config_class = trl.RewardTrainer, trl.RewardConfig
        model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
        others = {}
    if adapter:
        model = with_adapter(model, adapter, is_trainable=True)
    with tempfile.TemporaryDirectory() as output, torch.enable_grad():
        config = config_class(
            output,
            max_steps=STEPS,
            per_device_train_batch_size=PAIRS_IN_STEP,
            per_device_eval_batch_size=len(held_out),
            learning_rate=LR,
            lr_scheduler_type="constant",
            max_grad_norm=1.0,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            **settings,
        )
        trainer = trainer_class(
            model,
            args=config,
            train_dataset=datasets.Dataset.from_list(records),
            eval_dataset=datasets.Dataset.from_list(held_out),
            processing_class=AutoTokenizer.from_pretrained(folder),
            **others,
        )
        trainer.train()
        names = {"loss": "loss", **_THEIR_NAMES[objective]}
        steps = [{ours: line[name] for ours, name in names.items()} for line in trainer.state.log_history[:STEPS]]
        trainer.evaluate()
        return steps, {ours: trainer.state.log_history[-1][f"eval_{name}"] for ours, name in names.items()}
