# For the daemon that runs with `--select env=staging`.
extends: ./_shared.yaml
labels: {env: staging}
serve: {pinned: true}
