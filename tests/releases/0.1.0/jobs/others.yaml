extends: _base.yaml
name: small
quantization: {weights: float16, kv_cache: float16}
parallelism: {data: 2}
serve: {idle_unload: 10m}
---
extends: _base.yaml
name: export
target: {runtime: vllm, hardware: cuda, device: l4}
