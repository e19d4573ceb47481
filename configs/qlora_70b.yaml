# QLoRA of Llama 3.3 70B on four 24 GB cards, on question and answer pairs, with the loss on the answers alone.
# It has not been run on a GPU. That it fits is a prediction, which `plan` repeats for your cards:
#   ds-pipeline-data plan configs/qlora_70b.yaml --gpus 4 --gpu-memory 24GB
#   ds-pipeline-data train configs/qlora_70b.yaml data.sources.pairs.path=my.jsonl
# It needs the extra qlora, and the hub's access to the model. Its files take 141 GB of disk.

output_dir: runs/qlora_70b

model:
  name: meta-llama/Llama-3.3-70B-Instruct
  stages: 4
  partition: compute
  activation_checkpointing: auto
  quantize: nf4
  lora:
    r: 16
    lora_alpha: 32

data:
  sequence_length: 2048
  sources:
    pairs:
      path: ???
      prompt: question
      completion: answer
      separator: "\n"
      validation: 0.02

train:
  steps: 500
  global_batch_size: 32
  micro_batch_size: 1
  lr: 1e-4
  warmup_steps: 20
  decay: cosine

eval:
  every: 100
  max_samples: 128

deepspeed:
  bf16: {enabled: true}
  data_types: {grad_accum_dtype: fp32}
  zero_optimization: {stage: 1}
