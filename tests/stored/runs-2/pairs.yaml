output_dir: pairs-run
model:
  config: {model_type: llama, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 2, num_attention_heads: 2, tie_word_embeddings: true}
data:
  tokenizer: bytes
  sequence_length: 48
  cache_dir: cache
  sources:
    pairs: {path: pairs.jsonl}
train: {steps: 8, global_batch_size: 4, micro_batch_size: 2, lr: 0.01}
checkpoint: {keep: 1}
