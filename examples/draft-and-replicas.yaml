# Two replicas of a larger model. A small one of the same family guesses their next tokens.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
parallelism: {data: 2}
serve:
  draft: {hub: HuggingFaceTB/SmolLM2-135M-Instruct}
  prefix_cache: 2GiB
