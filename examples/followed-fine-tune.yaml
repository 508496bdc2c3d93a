# Takes up each new commit of a model on the Hub, unless it does worse on our cases than the release.
model:
  hub: HuggingFaceTB/SmolLM2-135M-Instruct
  follow: 6h
validate:
  eval: {file: ./cases.jsonl, metric: contains, max_regression: 0}
serve:
  idle_unload: 30m
