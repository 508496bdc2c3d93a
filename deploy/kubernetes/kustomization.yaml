apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: enginery
resources: [rbac.yaml, daemon.yaml]
images:
  - {name: enginery, newName: registry.example.com/enginery, newTag: 0.2.0}
# An edit of the config restarts the daemon.
configMapGenerator:
  - {name: enginery, files: [enginery.yaml]}
