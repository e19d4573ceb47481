output_dir: prepared
seed: 3
model:
  stages: 1
  config:
    model_type: llama
    hidden_size: 4
    intermediate_size: 4
    num_hidden_layers: 1
    num_attention_heads: 1
    tie_word_embeddings: true
    initializer_range: 0.5
data:
  tokenizer: bytes
  sequence_length: 48
  cache_dir: cache
  sources:
    answers:
      path: answers.jsonl
      prompt: q
      completion: a
      separator: ' '
train:
  steps: 8
  global_batch_size: 4
  micro_batch_size: 2
  lr: 0.01
