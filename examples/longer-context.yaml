# Keys of config.json, changed without a copy of the checkpoint. The reference gets them too.
model:
  hub: HuggingFaceTB/SmolLM2-135M-Instruct
  overrides:
    max_position_embeddings: 16384
    rope_scaling: {rope_type: yarn, factor: 2, original_max_position_embeddings: 8192}
target:
  batch_size: 1
  sequence_length: 16384
