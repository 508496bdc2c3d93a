# yaml-language-server: $schema=../schemas/job.schema.json
#
# The starter job. Edit it while the daemon runs, or add more files beside it; the schema has every key.
model: HuggingFaceTB/SmolLM2-135M-Instruct
quantization: int8
validate:
  prompts:
    - chat: What is the capital of France?
      contains: Paris
serve:
  aliases: [default]
  defaults: {temperature: 0.2, top_p: 0.9, max_new_tokens: 512}
