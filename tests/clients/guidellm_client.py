"""guidellm measures a few requests of made-up text. Arguments: PROGRAM URL CHECKPOINT."""

import json
import subprocess
import sys
from pathlib import Path

program, url, checkpoint = sys.argv[1:]
options = {
    "--backend": f"kind=openai_http,target={url},model=tiny",
    "--tokenizer": f"kind=huggingface_auto,model={checkpoint}",
    "--data": "kind=synthetic_text,prompt_tokens=64,output_tokens=16",
    "--profile": "kind=concurrent,streams=2",
    "--constraint": "kind=max_requests,count=6",
    "--output": "kind=json,path=report.json",
}
subprocess.run([program, "run", *(word for option in options.items() for word in option)], check=True)

[benchmark] = json.loads(Path("report.json").read_text())["benchmarks"]
requests = benchmark["requests"]
assert (len(requests["successful"]), requests["errored"]) == (6, []), requests
for request in requests["successful"]:
    assert request["output_tokens"] == 16 and request["prompt_tokens"] > 64, request
    assert 0 < request["time_to_first_token_ms"] < 1000 * request["request_latency"], request
