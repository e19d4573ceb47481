output_dir: rotary
model:
  name: llama
  config: {rope_theta: 2.0}
  lora: {r: 2, target_modules: [q_proj]}
data:
  sequence_length: 16
  shuffle: false
  cache_dir: cache
  sources:
    rows: {path: rows.jsonl, packing: none}
train: {steps: 4, global_batch_size: 2, micro_batch_size: 2, lr: 0.01}
checkpoint: {every: 2}
