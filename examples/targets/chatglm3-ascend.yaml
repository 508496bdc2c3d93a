# yaml-language-server: $schema=../../schemas/job.schema.json
# ChatGLM3 in two stages, as a chat.
model: zai-org/chatglm3-6b
target:
  hardware: ascend
  device: ascend-910b-32gb
  options: {task: chat}
parallelism: {pipeline: 2}
serve: {flash_attention: true}
