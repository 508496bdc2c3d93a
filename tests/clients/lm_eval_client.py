"""lm-evaluation-harness on two local tasks, against SmolLM2. Arguments: PROGRAM URL CHECKPOINT."""

import json
import subprocess
import sys
from pathlib import Path

program, url, checkpoint = sys.argv[1:]
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
rows = [{"country": country, "capital": capital} for country, capital in CAPITALS.items()]
Path("capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))

common = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "capitals.jsonl"}},
    "test_split": "test",
    "doc_to_text": "The capital of {{country}} is",
    "doc_to_target": "{{capital}}",
}
# The harness scores the choices with `echo` and `logprobs`, on lists of token ids.
choose = {
    "task": "choose",
    "output_type": "multiple_choice",
    "doc_to_choice": list(CAPITALS.values()),
    "metric_list": [{"metric": "acc"}],
}
first_capital = [{"function": "regex", "regex_pattern": "(Paris|Rome|Tokyo)"}, {"function": "take_first"}]
write = {
    "task": "write",
    "output_type": "generate_until",
    "generation_kwargs": {"until": ["\n"], "max_gen_toks": 32},
    "filter_list": [{"name": "capital", "filter": first_capital}],
    "metric_list": [{"metric": "exact_match"}],
}
Path("tasks").mkdir()
for task in (choose, write):
    Path(f"tasks/{task['task']}.yaml").write_text(json.dumps(common | task))


def evaluate(model, settings, *arguments):
    command = [program, "run", "--model", model, "--model_args", f"model=tiny,{settings}", *arguments]
    subprocess.run([*command, "--include_path", "tasks", "--output_path", model], check=True)
    [report] = Path(model).rglob("results_*.json")
    return json.loads(report.read_text())["results"]


settings = f"base_url={url}/v1/completions,tokenizer={checkpoint}"
results = evaluate("local-completions", settings, "--tasks", "choose,write", "--batch_size", "4")
assert (results["choose"]["acc,none"], results["write"]["exact_match,capital"]) == (1, 1), results

settings = f"base_url={url}/v1/chat/completions"
results = evaluate("local-chat-completions", settings, "--tasks", "write", "--apply_chat_template")
assert results["write"]["exact_match,capital"] == 1, results
