# yaml-language-server: $schema=../../schemas/job.schema.json
# Mixtral in four bits, over the four GPUs of one instance.
model: mistralai/Mixtral-8x7B-Instruct-v0.1
target:
  runtime: vllm
  device: g5.12xlarge
  options: {packing: awq}
parallelism: {tensor: 4}
quantization: {weights: int4, method: awq}
