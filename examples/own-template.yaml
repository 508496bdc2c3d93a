# yaml-language-server: $schema=../schemas/job.schema.json
# The model with a chat template of your own, which here supplies a system message.
model:
  hub: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: main
  chat_template: ./brief.jinja
serve:
  defaults: {temperature: 0, max_new_tokens: 128, stop: ["\n\n"]}
