# yaml-language-server: $schema=../schemas/job.schema.json
# Every default: int8, four requests at a time, the built-in gate. The job is named after this file.
model: HuggingFaceTB/SmolLM2-360M-Instruct
