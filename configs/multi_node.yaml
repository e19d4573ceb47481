# A 7B-parameter Llama on the hosts of configs/hostfile: 4 stages, and as many replicas as the GPUs allow.
# output_dir and data.cache_dir must be on storage that all hosts share.
#   ds-pipeline-data prepare configs/multi_node.yaml output_dir=/shared/run 'data.sources.web.path=/shared/*.idx'
#   deepspeed --hostfile configs/hostfile --module ds_pipeline_data.train configs/multi_node.yaml <the same overrides>
# If the hosts have several network interfaces, put GLOO_SOCKET_IFNAME=<interface> in ~/.deepspeed_env.
output_dir: ???

model:
  stages: 4
  partition: compute
  activation_checkpointing: true
  config:
    model_type: llama
    hidden_size: 4096
    intermediate_size: 11008
    num_hidden_layers: 32
    num_attention_heads: 32
    max_position_embeddings: 4096

data:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  sequence_length: 4096
  cache_dir: ${output_dir}/cache
  sources:
    web:
      path: ???
      validation: 0.0005

train:
  steps: 50000
  global_batch_size: 512
  micro_batch_size: 1
  lr: 3e-4
  weight_decay: 0.1
  warmup_steps: 2000
  decay: cosine

eval:
  every: 1000
  max_samples: 1024

checkpoint:
  every_minutes: 20
  keep: 3

stop:
  # For a scheduler that allows a day.
  after_minutes: 1420

deepspeed:
  bf16: {enabled: true}
  data_types: {grad_accum_dtype: fp32}
  zero_optimization: {stage: 1}
  gradient_clipping: 1.0
  # Needs `pip install tensorboard`. For Weights & Biases: wandb: {enabled: true, project: my-project}
  tensorboard: {enabled: true, output_path: "${output_dir}", job_name: tensorboard}
