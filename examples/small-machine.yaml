# yaml-language-server: $schema=../schemas/job.schema.json
# The least memory: four-bit weights, one request at a time, a short context and a narrow KV cache.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
quantization: {weights: int4, kv_cache: int8}
target: {batch_size: 1, sequence_length: 2048}
validate: {min_tokens_per_second: 5}
