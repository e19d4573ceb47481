output_dir: mixed
seed: 11
model:
  stages: 2
  config:
    model_type: llama
    hidden_size: 8
    intermediate_size: 16
    num_hidden_layers: 2
    num_attention_heads: 2
    tie_word_embeddings: true
    initializer_range: 0.5
train:
  steps: 16
  global_batch_size: 6
  micro_batch_size: 2
  lr: 0.01
  weight_decay: 0.1
  warmup_steps: 8
data:
  tokenizer: bytes
  sequence_length: 48
  cache_dir: cache
  sources:
    prose:
      path: prose.txt
      documents: paragraph
      validation: 0.25
      weight: 2
    answers:
      path: answers.jsonl
      prompt: q
      completion: a
      separator: '? '
      validation: 0.25
    chats:
      path: chats.jsonl
      messages: turns
      validation: 0.25
    web:
      path: web-*.jsonl
      streaming: true
      validation: 0.25
      weight: 3
  shards: 2
