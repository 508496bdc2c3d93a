# yaml-language-server: $schema=../../schemas/job.schema.json
# Llama 2 on the two cores of one Inferentia2. The shapes are fixed when it is compiled.
model: meta-llama/Llama-2-7b-chat-hf
target:
  runtime: optimum-neuron
  device: inf2.xlarge
  sdk: ">=2.16"
  batch_size: 2
  sequence_length: 2048
parallelism: {tensor: 2}
quantization: float16
