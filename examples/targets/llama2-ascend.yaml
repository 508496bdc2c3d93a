# yaml-language-server: $schema=../../schemas/job.schema.json
# A Megatron checkpoint for eight Ascend devices, with the arguments of MindSpeed's inference script.
model: meta-llama/Llama-2-13b-chat-hf
target:
  hardware: ascend
  device: atlas-800t-a2
  options: {task: do_sample}
parallelism: {tensor: 8}
serve:
  defaults: {temperature: 0.7, top_p: 0.9, max_new_tokens: 256}
