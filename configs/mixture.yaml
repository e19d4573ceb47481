# Three parts of Python's help pages to one of your own text, which is streamed. The weights may change at a resume.
#   ds-pipeline-data train configs/mixture.yaml 'data.sources.own.path=docs/*.md'
output_dir: runs/mixture

model:
  stages: 2
  partition: compute
  config:
    model_type: qwen3
    hidden_size: 128
    intermediate_size: 256
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 32

data:
  tokenizer: bytes
  sequence_length: 128
  sources:
    docs:
      path: builtin:python-docs
      weight: 3
      validation: 0.1
    own:
      path: ???
      weight: 1
      streaming: true

train:
  steps: 200
  global_batch_size: 16
  micro_batch_size: 2
  lr: 3e-3
  warmup_steps: 10
  decay: cosine

eval:
  every: 50
  max_samples: 64
