"""What the settings of transformers' TrainingArguments, TRL, axolotl and LLaMA-Factory are called here."""

_SOURCE = "data.sources.NAME"

# Each entry has one of the run's keys, what to know about its value, and the others' names for it.
_EQUIVALENTS = (
    ("train.lr", "", "learning_rate max_lr peak_lr"),
    ("train.steps", "", "max_steps num_steps max_train_steps num_training_steps train_iters"),
    ("train.epochs", "", "num_train_epochs num_epochs max_epochs n_epochs"),
    (
        "train.micro_batch_size",
        "",
        "per_device_train_batch_size per_gpu_train_batch_size train_micro_batch_size_per_gpu",
    ),
    ("train.micro_batch_size", "evaluation uses it too", "per_device_eval_batch_size eval_batch_size"),
    ("train.global_batch_size", "the rows of one step, over all replicas", "batch_size train_batch_size"),
    (
        "train.global_batch_size",
        "the micro-batch's rows, times the accumulation steps, times the replicas",
        "gradient_accumulation_steps accumulate_grad_batches grad_accum_steps",
    ),
    ("train.betas", "a list of both", "adam_beta1 adam_beta2 beta1 beta2"),
    ("train.warmup_steps", "", "num_warmup_steps lr_warmup_steps"),
    ("train.decay", "none, linear or cosine", "lr_scheduler_type lr_scheduler lr_decay_style scheduler"),
    ("train.final_lr_ratio", "a share of train.lr", "min_lr min_lr_rate cosine_min_lr_ratio lr_scheduler_kwargs"),
    ("train.optimizer", "adamw, adamw_8bit, sgd or module:Class", "optim optimizer"),
    ("train.optimizer_arguments", "", "optim_args optimizer_kwargs"),
    ("train.optimizer_arguments", "as {eps: ...}", "adam_epsilon eps"),
    ("model.compile", "", "compile torch_compile"),
    ("deepspeed.gradient_clipping", "", "max_grad_norm gradient_clipping gradient_clip_val clip_grad"),
    ("deepspeed.bf16.enabled", "", "bf16 bfloat16 pure_bf16 mixed_precision precision torch_dtype dtype"),
    ("deepspeed.fp16.enabled", "", "fp16 float16"),
    ("deepspeed.zero_optimization.stage", "0 or 1", "zero_stage zero_optimization"),
    ("deepspeed.tensorboard", "or deepspeed.wandb, with enabled: true", "report_to use_tensorboard logging_dir"),
    ("deepspeed.wandb.project", "with deepspeed.wandb.enabled=true", "wandb_project"),
    ("deepspeed.wandb.team", "", "wandb_entity"),
    ("model.name", "", "model_name_or_path base_model model_name pretrained_model_name_or_path"),
    ("model.config", "", "overrides_of_model_config config_overrides model_config model_init_kwargs"),
    ("model.stages", "", "pipeline_parallel_size pipeline_model_parallel_size num_stages pipeline_stages"),
    ("model.activation_checkpointing", "", "gradient_checkpointing"),
    ("model.activation_checkpointing", "with the opposite value", "disable_gradient_checkpointing"),
    (
        "model.attention",
        "a name such as sdpa or flash_attention_2",
        "attn_implementation flash_attention flash_attn sdp_attention flex_attention",
    ),
    ("model.lora", "peft's LoraConfig", "use_peft peft_config finetuning_type"),
    ("model.lora.r", "", "lora_r lora_rank"),
    ("model.lora.lora_alpha", "", "lora_alpha"),
    ("model.lora.lora_dropout", "", "lora_dropout"),
    ("model.lora.target_modules", "", "lora_target_modules lora_target lora_target_linear target_modules"),
    ("model.adapter", "", "adapter_name_or_path lora_model_dir"),
    ("model.quantize", "nf4 or int8", "load_in_4bit load_in_8bit quantization_bit bnb_4bit_quant_type"),
    ("model.freeze", "patterns of what isn't trained", "unfrozen_parameters freeze_trainable_layers"),
    ("data.sequence_length", "", "max_length max_seq_length max_seq_len sequence_len seq_length cutoff_len block_size"),
    ("data.tokenizer", "", "tokenizer_name tokenizer_name_or_path tokenizer_config"),
    ("data.chat_template", "", "chat_template_jinja chat_template_path"),
    ("data.end_token", "", "eos_token"),
    ("data.added_tokens", "", "tokens add_tokens"),
    ("data.added_special_tokens", "", "special_tokens add_special_tokens new_special_tokens"),
    ("data.cache_dir", "", "dataset_prepared_path tokenized_path"),
    (f"{_SOURCE}.path", "", "dataset datasets dataset_name dataset_dir train_file train_dataset"),
    (f"{_SOURCE}.subset", "", "dataset_config dataset_config_name"),
    (f"{_SOURCE}.split", "", "dataset_train_split train_on_split"),
    (f"{_SOURCE}.text", "", "dataset_text_field text_column"),
    (f"{_SOURCE}.messages", "", "field_messages"),
    (f"{_SOURCE}.packing", "concatenate, best_fit or none", "packing sample_packing neat_packing packing_strategy"),
    (f"{_SOURCE}.streaming", "", "streaming dataset_streaming"),
    (f"{_SOURCE}.weight", "", "interleave_probs"),
    (f"{_SOURCE}.validation", "a share of the records", "val_set_size val_size validation_split_percentage"),
    (
        f"{_SOURCE}.shape",
        "the loss is on completions and on the assistant's turns, and on all of plain text",
        "train_on_inputs train_on_prompt completion_only_loss assistant_only_loss",
    ),
    (f"{_SOURCE}.shape", "such as alpaca, sharegpt or messages", "type formatting"),
    ("model.name", "a folder with that revision, as `hf download` makes it", "revision model_revision"),
    ("eval.sets", "", "eval_dataset test_datasets validation_file"),
    ("eval.every", "in steps", "eval_steps eval_strategy evaluation_strategy evals_per_epoch eval_interval"),
    ("eval.at_start", "", "eval_on_start"),
    ("eval.max_samples", "", "max_eval_samples"),
    ("checkpoint.every", "in steps", "save_steps save_strategy saves_per_epoch save_interval"),
    ("checkpoint.keep", "", "save_total_limit"),
    ("checkpoint.best", "", "metric_for_best_model load_best_model_at_end"),
    ("checkpoint.best_mode", "min or max", "greater_is_better"),
    (
        "checkpoint.start_from",
        "for another run's checkpoint; a run resumes from its own output_dir unasked",
        "resume_from_checkpoint auto_resume_from_checkpoints",
    ),
    ("data.regroup", "with packing: none", "group_by_length train_sampling_strategy"),
    ("data.prepare", "a module:function", "data_collator collate_fn"),
    ("seed", "", "data_seed"),
    ("objective.type", "causal_lm, dpo, reward, or module:Class for any other", "rl dpo kto orpo reward_model stage"),
    ("objective.beta", "with objective.type=dpo", "beta dpo_beta rl_beta pref_beta"),
    ("objective.loss", "sigmoid or ipo, with objective.type=dpo", "pref_loss loss_type dpo_loss_type"),
    (f"{_SOURCE}.chosen", "", "field_chosen"),
    (f"{_SOURCE}.rejected", "", "field_rejected"),
    (
        "stop.patience",
        "in evaluations, with checkpoint.best",
        "early_stopping early_stopping_patience early_stopping_steps patience",
    ),
    ("eval.generate.prompts", "which are answered greedily", "generate predict_with_generate generation_config"),
)
# Names that need no key here, by the reason.
_NEEDLESS = {
    "metrics.jsonl gets every step": "logging_steps logging_strategy logging_first_step log_interval",
    "a run resumes from its output_dir, and never overwrites it": "overwrite_output_dir",
    "a run always trains, and evaluates if it has something to evaluate on": "do_train do_eval",
    "DPO's reference is the model that the run begins with, and is never held beside it": (
        "ref_model precompute_ref_log_probs"
    ),
    "a model's own code is never run": "trust_remote_code",
    "there is one set of rules for rows, and a stored run is brought to it": "row_version",
    "a corpus is tokenized on all cores, and its rows are read without workers": (
        "dataloader_num_workers dataset_num_proc dataset_processes preprocessing_num_workers"
    ),
    "the head's loss is always computed in chunks": "cut_cross_entropy chunked_cross_entropy",
}
# Features that the YAML run doesn't have, each with others' names for it.
_LACKING = {
    "Reinforcement learning, such as PPO or GRPO,": "ppo grpo num_generations reward_funcs use_vllm vllm",
    "Running a teacher model beside the student": "kd_trainer teacher teacher_model distillation",
    "Sharding the weights among replicas, as FSDP and ZeRO 2 and 3 do,": "fsdp fsdp_config",
    "Tensor, sequence or expert parallelism": (
        "tensor_parallel tensor_parallel_size tensor_model_parallel_size tp_size sequence_parallel_degree "
        "context_parallel_size expert_parallel_size parallelism_config"
    ),
    "Choosing the compiler's backend or mode": "torch_compile_backend torch_compile_mode",
    "Replacing the model's kernels": "use_liger_kernel liger_kernel_config enable_liger_kernel use_unsloth plugins",
    "NEFTune": "neftune_noise_alpha",
    "Label smoothing": "label_smoothing label_smoothing_factor",
    "An average of the weights (EMA)": "ema use_ema ema_decay",
    "Uploading to the hub": "push_to_hub hub_model_id hub_strategy hub_token",
    "A search for the batch size": "auto_find_batch_size",
    "A learning rate for each part of the model": "loraplus_lr_ratio embedding_lr lr_groups",
}
_OUR_KEY = {name: (key, note) for key, note, names in _EQUIVALENTS for name in names.split()}
_FEATURE = {name: feature for feature, names in _LACKING.items() for name in names.split()}
_WHY_NEEDLESS = {name: reason for reason, names in _NEEDLESS.items() for name in names.split()}


def advice_for(name: str) -> str | None:
    """Return a sentence that says what to do about another trainer's setting, or None if it isn't known as one."""
    if name in _WHY_NEEDLESS:
        return f"Leave it out: {_WHY_NEEDLESS[name]}."
    if name in _FEATURE:
        return f"{_FEATURE[name]} isn't supported by the YAML run. Leave it out."
    if name not in _OUR_KEY:
        return None
    key, note = _OUR_KEY[name]
    return f"Here it is {key}: {note}." if note else f"Here it is {key}."
