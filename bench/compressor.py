"""`gptq` and `awq` in plain groups beside llmcompressor's, in one run. Run: bench/run compressor [METHOD]"""

import os
import sys
import tempfile
from pathlib import Path

import texts
from compare import run, step_costs
from quality import MODELS, OWN_TEXT, TEXTS, Subject, Words, convert

MAX_SHARE = 0.5


def main() -> None:
    subject, kinds, met = Subject(MODELS["135M"][0]), texts.KINDS[:1], True
    script: Words = [os.environ["COMPRESSOR_PYTHON"], Path(__file__).with_name("compressor_peer.py")]
    print("| | Enginery | llmcompressor | ratio |\n|---|---|---|---|")
    for method in sys.argv[1:] or ["gptq", "awq"]:
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            keys = {"weights": "int4", "method": method, "group_size": 128, "lm_head": "float16"}
            ours = run(*subject.build({**keys, "calibration": OWN_TEXT}, work / "state"))
            # A worker resets its peak with each step, so the system's count has the last step's only.
            steps = step_costs(subject.work / "out").values()
            peak = ours.peak_bytes + max(step.peak_bytes for step in steps)
            theirs = run(*script, method, subject.checkpoint, TEXTS / "calibration.txt", work / "peer")
            convert(work / "peer", work / "peer.gguf")
            files = [subject.work / "out/model.gguf", work / "peer.gguf"]
            kls = [subject.measured(gguf, kinds)[kinds[0]] for gguf in files]
        for name, (a, b), limit in [
            ("KL", kls, 1.0),
            ("seconds", [ours.seconds, theirs.seconds], MAX_SHARE),
            ("peak GB", [peak / 1e9, theirs.peak_bytes / 1e9], MAX_SHARE),
        ]:
            print(f"| `{method}`, {name} | {a:.3g} | {b:.3g} | {a / b:.2f} |", flush=True)
            met &= a <= limit * b
    sys.exit(not met)


if __name__ == "__main__":
    main()
