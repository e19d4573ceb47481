# A small model on Python's own help pages. It needs no download, GPU or compiler.
#   ds-pipeline-data train configs/quickstart.yaml
output_dir: runs/quickstart

model:
  stages: 2
  partition: compute
  config:
    model_type: llama
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 4
    num_attention_heads: 4
    tie_word_embeddings: true

data:
  tokenizer: bytes
  sequence_length: 64
  sources:
    docs:
      path: builtin:python-docs

train:
  steps: 30
  global_batch_size: 12
  micro_batch_size: 3
  lr: 5e-3
  warmup_steps: 3

checkpoint:
  every: 10
