# SmolLM2 on question and answer pairs such as GSM8K's, packed, with the loss on the answers alone.
#   ds-pipeline-data train configs/finetune_answers.yaml data.sources.pairs.path=my.jsonl
output_dir: runs/finetune_answers

model:
  name: HuggingFaceTB/SmolLM2-135M
  stages: 2
  partition: compute

data:
  sequence_length: 640
  sources:
    pairs:
      path: ???
      prompt: question
      completion: answer
      separator: "\n"
      validation: 0.03

train:
  steps: 12
  global_batch_size: 4
  micro_batch_size: 1
  lr: 1e-4
  warmup_steps: 2
  decay: linear

eval:
  at_start: true

checkpoint:
  every: 4
  keep: 2
