# Teaches SmolLM2 to caption pictures, which it sees through a frozen ViT and a new projector. It needs Pillow.
# The model and the dataset are made by configs/captioning.py.
# The data is a folder in which each image has its caption in a .txt file of the same name, or one with a
# metadata.jsonl of {"file_name": ..., "text": ...}.
#   deepspeed --num_gpus 2 --module ds_pipeline_data.train configs/vision_language.yaml data.sources.pictures.arguments.path=my_pictures
output_dir: runs/vision_language

model:
  factory: captioning:captioner
  stages: 2
  arguments:
    vision_model: google/vit-base-patch16-224
    language_model: HuggingFaceTB/SmolLM2-135M
    # A picture becomes grid x grid embeddings.
    grid: 4
    # With false, only the projector is trained.
    train_language_model: true

data:
  sources:
    pictures:
      factory: captioning:captioned_images
      arguments:
        path: ???
        vision_model: ${model.arguments.vision_model}
        tokenizer: ${model.arguments.language_model}
        held_out: 0.1
  inputs: [pixel_values, input_ids]
  labels: labels
  pad: {input_ids: 0, labels: -100}
  loss_terms: ds_pipeline_data:causal_lm_terms

train:
  steps: 12
  global_batch_size: 4
  micro_batch_size: 2
  lr: 2e-4
  warmup_steps: 2
  decay: linear

eval:
  at_start: true
  sets:
    held_out:
      factory: ${data.sources.pictures.factory}
      arguments:
        path: ${data.sources.pictures.arguments.path}
        vision_model: ${data.sources.pictures.arguments.vision_model}
        tokenizer: ${data.sources.pictures.arguments.tokenizer}
        held_out: ${data.sources.pictures.arguments.held_out}
        part: held_out

checkpoint:
  every: 4
  keep: 2
