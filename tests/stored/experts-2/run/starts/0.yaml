output_dir: run
seed: 0
model:
  name: base
  config: {}
  stages: 2
  partition: parameters
  activation_checkpointing: false
  attention: null
  factory: null
  arguments: {}
  lora:
    r: 2
    target_modules:
    - q_proj
    - in_proj_qkv
  adapter: null
  quantize: nf4
  freeze: []
data:
  sources:
    rows:
      path: rows.jsonl
      format: null
      encoding: null
      subset: null
      split: train
      text: text
      prompt: null
      completion: null
      separator: ''
      messages: null
      documents: file
      parse_special_tokens: false
      packing: none
      validation: 0.0
      streaming: false
      shape: null
      template: null
      tools: tools
      input_ids: null
      labels: null
      on_bad: raise
      on_long: cut
      revision: null
      data_files: null
      dtype: null
      row_version: null
      weight: 1.0
      factory: null
      arguments: {}
  tokenizer: null
  chat_template: null
  sequence_length: 16
  cache_dir: cache
  shards: null
  skip_steps: []
  stall_warning: 60.0
  stall_timeout: 900.0
  pin_memory: true
  added_tokens:
  - <sum>
  added_special_tokens: []
  end_token: null
  mix_per: micro_batch
  inputs: null
  labels: null
  shuffle: false
  prepare: null
  item: micro_batch
  group_rows: 1
  sharded: null
  pad: null
  pad_side: right
  pad_multiple: 1
  regroup: false
  varying: []
  optional: []
  loss_terms: null
  on_error: raise
  max_skips: 100
train:
  steps: 2
  epochs: null
  global_batch_size: 2
  micro_batch_size: 2
  lr: 0.01
  lr_scale: 1.0
  betas:
  - 0.9
  - 0.95
  weight_decay: 0.0
  warmup_steps: 0
  warmup_ratio: null
  decay: none
  decay_steps: null
  final_lr_ratio: 0.1
  decay_ratio: null
eval:
  sets: {}
  every: null
  at_start: false
  max_samples: null
  metrics: null
checkpoint:
  every: 2
  every_minutes: 30.0
  keep: 3
  background: true
  request_file: null
  on_mismatch: raise
  best: null
  best_mode: min
  start_from: null
  start_with_optimizer: false
stop:
  signals:
  - SIGTERM
  - SIGINT
  - SIGUSR1
  file: null
  after_minutes: null
deepspeed: {}
python_path: []
