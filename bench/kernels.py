"""How fast the runtime decodes with each type that `weights: auto` chooses from. Run: bench/run kernels"""

import json
import statistics
import tempfile
from pathlib import Path

from compare import ask
from growth import checkpoint

TYPES = ["q3_k", "iq4_xs", "q4_0", "q4_k", "iq4_nl", "q5_0", "q5_k", "q6_k", "q8_0", "f16"]
ROUNDS = 3
VALIDATE = {"tokens": 16, "skip": ["tokenizer", "conversion", "perplexity", "kl", "top1", "generation"]}


def main() -> None:
    speeds: dict[str, list[float]] = {name: [] for name in TYPES}
    bits = {}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        fetched = ask("fetch", "HuggingFaceTB/SmolLM2-135M-Instruct", "--state", work / "state")
        checkpoint(work / "model", Path(fetched["jobs"][0]["folder"]), 1, False)
        for turn in range(ROUNDS):
            for name in TYPES:
                # Another load is gated again.
                spec = {"model": "./model", "target": {"batch_size": 1, "sequence_length": 64 + turn}}
                spec |= {"quantization": {"weights": name, "lm_head": name}, "validate": VALIDATE}
                (work / "spec.yaml").write_text(json.dumps(spec))
                report = ask("build", work / "spec.yaml", "--out", work / "out", "--state", work / "state")
                speeds[name].append(report["tokens_per_second"])
                bits[name] = report["bits_per_weight"]
    rates = {name: statistics.median(speeds[name]) for name in TYPES}
    print("| type | bits a weight | tokens a second | ratio to q4_0 |\n|---|---|---|---|")
    for name, rate in rates.items():
        print(f"| `{name}` | {bits[name]} | {rate:.1f} | {rate / rates['q4_0']:.2f} |")


if __name__ == "__main__":
    main()
