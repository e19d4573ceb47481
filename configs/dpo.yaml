# DPO of SmolLM2 with LoRA, on preference pairs. The reference is the model without its adapters.
# One JSON object a line: {"prompt": "...", "chosen": "...", "rejected": "..."}. It needs peft: the extra lora.
#   ds-pipeline-data train configs/dpo.yaml data.sources.pairs.path=my.jsonl
output_dir: runs/dpo

model:
  # For pairs of conversations, take a model with a chat template, such as HuggingFaceTB/SmolLM2-135M-Instruct.
  name: HuggingFaceTB/SmolLM2-135M
  stages: 2
  partition: compute
  # With model.lora=null all weights are trained. The reference then scores every pair once, before the first step.
  lora:
    r: 8
    lora_alpha: 16

objective:
  type: dpo
  beta: 0.1

data:
  # For the prompt and one answer.
  sequence_length: 1024
  regroup: true
  sources:
    pairs:
      path: ???
      validation: 0.05

# The batch sizes count pairs.
train:
  epochs: 1
  global_batch_size: 8
  micro_batch_size: 1
  lr: 1e-4
  warmup_steps: 5
  decay: linear

eval:
  at_start: true
  every: 50

checkpoint:
  every: 50
  keep: 2
