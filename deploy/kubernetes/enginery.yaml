# The daemon's config; docs/kubernetes.md has the keys of `pods`. Secrets go in the Secret `enginery`.

source: https://github.com/OWNER/REPO.git
store: s3://BUCKET/enginery
state: /state/enginery
listen: 0.0.0.0:8642
allow_host: [enginery, enginery.enginery, enginery.enginery.svc, enginery.enginery.svc.cluster.local]
log_format: json

executor: kubernetes
pods:
  default:
    image: registry.example.com/enginery:0.2.0
    # volumes: {/models: my-claim}
  cuda:
    image: registry.example.com/enginery:0.2.0-cuda
    tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  vllm/cuda:
    image: registry.example.com/enginery:0.2.0-vllm
    devices_per_node: 8
tools:
  vllm: {}
