# LoRA of Qwen3 30B-A3B, a mixture of 128 experts, on four 48 GB cards. The experts get adapters too.
# It has not been run on a GPU. That it fits is a prediction, which `plan` repeats for your cards:
#   ds-pipeline-data plan configs/experts_30b.yaml --gpus 4 --gpu-memory 48GB
#   ds-pipeline-data train configs/experts_30b.yaml data.sources.pairs.path=my.jsonl
# It needs the extra lora. With the extra qlora and model.quantize=nf4, it fits four 24 GB cards.

output_dir: runs/experts_30b

model:
  name: Qwen/Qwen3-30B-A3B
  stages: 4
  partition: compute
  activation_checkpointing: auto
  lora:
    r: 8
    lora_alpha: 16
    target_parameters: [experts.gate_up_proj, experts.down_proj]

data:
  sequence_length: 4096
  sources:
    pairs:
      path: ???
      prompt: question
      completion: answer
      separator: "\n"
      validation: 0.02

train:
  steps: 500
  global_batch_size: 32
  micro_batch_size: 1
  lr: 1e-4
  warmup_steps: 20
  decay: cosine

eval:
  every: 100
  max_samples: 128

deepspeed:
  bf16: {enabled: true}
  data_types: {grad_accum_dtype: fp32}
  zero_optimization: {stage: 1}
