# distilgpt2 on a text file of your own.
#   ds-pipeline-data train configs/finetune_text.yaml data.sources.text.path=my.txt
output_dir: runs/finetune_text

model:
  name: distilbert/distilgpt2
  stages: 2
  partition: compute

data:
  sequence_length: 128
  sources:
    text:
      path: ???
      validation: 0.02

train:
  steps: 40
  global_batch_size: 8
  micro_batch_size: 2
  lr: 1e-4
  warmup_steps: 4
  decay: cosine

eval:
  at_start: true
  every: 20
