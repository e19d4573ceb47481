output_dir: run
seed: 3
model:
  name: null
  config:
    model_type: llama
    hidden_size: 4
    intermediate_size: 4
    num_hidden_layers: 1
    num_attention_heads: 1
    tie_word_embeddings: true
    initializer_range: 0.5
  stages: 1
  partition: parameters
  activation_checkpointing: false
data:
  sources:
    answers:
      path: answers.jsonl
      format: null
      encoding: null
      subset: null
      split: train
      text: text
      prompt: q
      completion: a
      separator: ' '
      messages: null
      documents: file
      parse_special_tokens: false
      packing: null
      validation: 0.0
      streaming: false
      weight: 1.0
    streamed:
      path: streamed.jsonl
      format: null
      encoding: null
      subset: null
      split: train
      text: text
      prompt: q
      completion: a
      separator: ' '
      messages: null
      documents: file
      parse_special_tokens: false
      packing: null
      validation: 0.0
      streaming: true
      weight: 1.0
  tokenizer: bytes
  chat_template: null
  sequence_length: 48
  cache_dir: cache
  shards: null
  skip_steps: []
  stall_warning: 60.0
  stall_timeout: 900.0
train:
  steps: 3
  epochs: null
  global_batch_size: 4
  micro_batch_size: 2
  lr: 0.01
  betas:
  - 0.9
  - 0.95
  weight_decay: 0.0
  warmup_steps: 0
  decay: none
  decay_steps: null
  final_lr_ratio: 0.1
eval:
  sets:
    held_out:
      path: held_out.jsonl
      format: null
      encoding: null
      subset: null
      split: train
      text: text
      prompt: q
      completion: a
      separator: ' '
      messages: null
      documents: file
      parse_special_tokens: false
      packing: null
      validation: 0.0
      streaming: true
  every: 2
  at_start: false
  max_samples: null
checkpoint:
  every: null
  every_minutes: 30.0
  keep: 3
  on_mismatch: raise
stop:
  signals:
  - SIGTERM
  - SIGINT
  - SIGUSR1
  file: null
  after_minutes: null
deepspeed: {}
