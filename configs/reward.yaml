# A reward model from SmolLM2, on preference pairs. Its export loads with AutoModelForSequenceClassification.
# One JSON object a line: {"prompt": "...", "chosen": "...", "rejected": "..."}.
#   ds-pipeline-data train configs/reward.yaml data.sources.pairs.path=my.jsonl
output_dir: runs/reward

model:
  # For pairs of conversations, take a model with a chat template, such as HuggingFaceTB/SmolLM2-135M-Instruct.
  name: HuggingFaceTB/SmolLM2-135M
  stages: 2
  partition: compute

objective:
  type: reward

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
  lr: 2e-5
  warmup_steps: 5
  decay: linear

eval:
  at_start: true
  every: 50

checkpoint:
  every: 50
  keep: 2
  best: pairs.accuracy
  best_mode: max
