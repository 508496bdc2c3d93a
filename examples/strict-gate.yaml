# yaml-language-server: $schema=../schemas/job.schema.json
# Released only if it stays close to the original on your own text, and answers your questions.
model: HuggingFaceTB/SmolLM2-360M-Instruct
validate:
  file: ./support-notes.txt
  max_kl: 0.01
  min_top1: 0.93
  prompts:
    - chat: What is the capital of France?
      contains: Paris
    - prompt: "One, two, three,"
      contains: four
      max_new_tokens: 8
