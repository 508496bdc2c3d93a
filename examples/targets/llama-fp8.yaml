# yaml-language-server: $schema=../../schemas/job.schema.json
# FP8 for weights, activations and the KV cache, on as few GPUs as will hold them.
model: meta-llama/Llama-2-13b-chat-hf
target: {runtime: tensorrt-llm, sdk: "1.2", device: l4, batch_size: 8}
parallelism: auto
quantization: {weights: fp8, kv_cache: fp8}
