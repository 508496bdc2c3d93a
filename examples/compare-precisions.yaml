# yaml-language-server: $schema=../schemas/job.schema.json
# Two engines of one model, built but not served. `enginery report` tells what each precision costs.
name: six-bits
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
quantization: int6
serve: false
---
name: four-bits
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
quantization: q4_0
serve: false
