# All weights of Qwen3 8B on eight 80 GB cards, as two stages with four replicas, on plain text.
# It has not been run on a GPU. That it fits is a prediction, which `plan` repeats for your cards:
#   ds-pipeline-data plan configs/full_8b.yaml --gpus 8 --gpu-memory 80GB
#   ds-pipeline-data train configs/full_8b.yaml 'data.sources.text.path=corpus/*.jsonl'

output_dir: runs/full_8b

model:
  name: Qwen/Qwen3-8B
  stages: 2
  partition: compute
  activation_checkpointing: auto

data:
  sequence_length: 4096
  sources:
    text:
      path: ???
      packing: concatenate
      validation: 0.001

train:
  steps: 2000
  global_batch_size: 128
  micro_batch_size: 1
  lr: 2e-5
  weight_decay: 0.1
  warmup_steps: 100
  decay: cosine

eval:
  every: 250
  max_samples: 256

deepspeed:
  bf16: {enabled: true}
  data_types: {grad_accum_dtype: fp32}
  zero_optimization: {stage: 1}
