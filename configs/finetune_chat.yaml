# Conversations, one JSON object a line: {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", ...}]}
#   ds-pipeline-data train configs/finetune_chat.yaml data.sources.chats.path=my.jsonl
output_dir: runs/finetune_chat

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  stages: 2
  partition: compute
  activation_checkpointing: true

data:
  sequence_length: 1024
  sources:
    chats:
      path: ???
      messages: messages
      validation: 0.05

train:
  epochs: 2
  global_batch_size: 16
  micro_batch_size: 1
  lr: 5e-5
  warmup_steps: 10
  decay: cosine

eval:
  at_start: true
  every: 100
