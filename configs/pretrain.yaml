# A 125M-parameter Llama from scratch, on text files, JSON Lines, Parquet, or Megatron's .bin and .idx files.
#   ds-pipeline-data train configs/pretrain.yaml 'data.sources.web.path=corpus/*.jsonl'
output_dir: runs/pretrain

model:
  stages: 2
  partition: compute
  config:
    model_type: llama
    hidden_size: 768
    intermediate_size: 2048
    num_hidden_layers: 14
    num_attention_heads: 12
    num_key_value_heads: 4
    max_position_embeddings: 2048
    tie_word_embeddings: true

data:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  sequence_length: 2048
  sources:
    web:
      path: ???
      validation: 0.001

train:
  steps: 5000
  global_batch_size: 256
  micro_batch_size: 4
  lr: 6e-4
  weight_decay: 0.1
  warmup_steps: 200
  decay: cosine

eval:
  every: 500
  max_samples: 512

checkpoint:
  every: 1000
  every_minutes: 30

deepspeed:
  bf16: {enabled: true}
  data_types: {grad_accum_dtype: fp32}
  zero_optimization: {stage: 1}
  gradient_clipping: 1.0
  csv_monitor: {enabled: true, output_path: "${output_dir}", job_name: csv}
