# yaml-language-server: $schema=../../schemas/job.schema.json
# Weights, activations and the KV cache in int8, as a checkpoint for trtllm-build.
model: meta-llama/Llama-2-7b-chat-hf
target: {runtime: tensorrt-llm, sdk: "1.2", device: a100-40gb, batch_size: 8}
quantization:
  method: smoothquant
  alpha: 0.5
  activations: {per_token: true, per_channel: true}
  kv_cache: int8
