extends: _base.yaml
quantization: int8
target: {hardware: cpu, batch_size: 2, sequence_length: 256}
validate:
  max_kl: 0.05
  min_top1: 0.9
  prompts: [{chat: Hi, contains: "!"}]
serve:
  aliases: [default]
  pinned: true
  defaults: {temperature: 0.1, top_k: 1, max_new_tokens: 16}
