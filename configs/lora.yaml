# LoRA adapters for SmolLM2, on question and answer pairs such as GSM8K's, with the loss on the answers alone.
# One JSON object a line: {"question": "...", "answer": "..."}. It needs peft: the extra lora.
#   ds-pipeline-data train configs/lora.yaml data.sources.pairs.path=my.jsonl
output_dir: runs/lora

model:
  name: HuggingFaceTB/SmolLM2-135M
  stages: 2
  partition: compute
  # Settings of peft's LoraConfig. Without target_modules, every linear layer of the decoder gets an adapter.
  lora:
    r: 8
    lora_alpha: 16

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
  lr: 5e-4
  warmup_steps: 2
  decay: linear

eval:
  at_start: true

checkpoint:
  every: 4
  keep: 2
