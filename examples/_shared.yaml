# A base, not a job: its name starts with _.
model: HuggingFaceTB/SmolLM2-135M-Instruct
validate:
  prompts: [{chat: "What is the capital of France?", contains: Paris}]
