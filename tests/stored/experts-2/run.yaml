output_dir: run
model:
  name: base
  stages: 2
  quantize: nf4
  lora: {r: 2, target_modules: [q_proj, in_proj_qkv]}
data:
  sequence_length: 16
  shuffle: false
  added_tokens: [<sum>]
  cache_dir: cache
  sources:
    rows: {path: rows.jsonl, packing: none}
train: {steps: 4, global_batch_size: 2, micro_batch_size: 2, lr: 0.01}
checkpoint: {every: 2}
