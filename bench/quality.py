"""KL beside llama.cpp's calibrated types, by stock `llama-perplexity`. Run: bench/run quality [MODEL...]

No figure here depends on the machine's speed, so each is kept for the program that gave it, and a run
that was stopped goes on.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import texts
from compare import ENGINERY, PEER_BIN, ask, run, step_costs

# With the most that our KL may be of the peer's, on text like the calibration's.
MODELS = {
    "135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", 0.6),
    "360M": ("HuggingFaceTB/SmolLM2-360M-Instruct", 0.6),
    "1.7B": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 0.75),
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", 0.75),
}
OTHER_KINDS = 0.9
MAX_MEMORY = 4e9
TYPES = ["IQ4_NL", "Q4_K_M"]
CURVE = ["Q3_K_M", "IQ4_NL", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"]
TEXTS = Path(os.environ["PEER"]).with_name("texts")
OWN_TEXT = {"file": str(TEXTS / "calibration.txt"), "tokens": 8192}
# The peer's tool is the judge here.
SHORT_GATE = {"tokens": 16, "skip": ["conversion", "perplexity", "kl", "top1", "generation", "speed"]}

Figures = dict[str, Any]
Words = list[str | Path]


class Subject:
    """A model, with its files in a folder that is kept."""

    def __init__(self, model: str) -> None:
        self.model, self.work = model, TEXTS.with_name("quality") / model.split("/")[1]
        self.work.mkdir(parents=True, exist_ok=True)
        texts.write(TEXTS)
        self.checkpoint = Path(ask("fetch", model, "--state", self.work / "state")["jobs"][0]["folder"])
        self.original = self.made("f16.gguf", lambda out: convert(self.checkpoint, out))

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (self.work / name).exists():
            make(self.work / f"partial-{name}")
            (self.work / f"partial-{name}").rename(self.work / name)
        return self.work / name

    def kept(self, name: str, measure: Callable[[], Figures]) -> Figures:
        path = self.made(f"{name}.json", lambda out: out.write_text(json.dumps(measure())))
        return dict(json.loads(path.read_text()))

    def kl(self, gguf: Path, kind: str) -> float:
        tool: Words = [PEER_BIN / "llama-perplexity", "-c", "512", "--kl-divergence-base"]
        text: Words = ["-f", TEXTS / f"{kind}.txt", "--chunks", "8" if kind == texts.KINDS[0] else "4"]
        base = self.made(f"{kind}.kld", lambda out: run(*tool, out, "-m", self.original, *text))
        command = list(map(str, [*tool, base, "-m", gguf, "--kl-divergence"]))
        said = subprocess.run(command, check=True, capture_output=True, text=True)
        return float(re.findall(r"Mean +KLD: +([0-9.]+)", said.stdout + said.stderr)[0])

    def measured(self, gguf: Path, kinds: list[str] = texts.KINDS) -> Figures:
        figures = {"bytes": gguf.stat().st_size, **{kind: self.kl(gguf, kind) for kind in kinds}}
        gguf.unlink()
        return figures

    def theirs(self, name: str) -> Figures:
        def measure() -> Figures:
            tool: Words = [PEER_BIN / "llama-imatrix", "-m", self.original, "-f", TEXTS / "calibration.txt"]
            matrix = self.made(
                "imatrix.gguf", lambda out: run(*tool, "-c", 512, "--chunks", 16, "--no-ppl", "-o", out)
            )
            run(
                PEER_BIN / "llama-quantize",
                "--imatrix",
                matrix,
                self.original,
                self.work / "theirs.gguf",
                name,
            )
            return self.measured(self.work / "theirs.gguf")

        return self.kept(name, measure)

    def build(self, quantization: Figures, state: Path) -> Words:
        """The command that builds `out/model.gguf`."""
        spec = {"model": self.model, "quantization": quantization, "validate": SHORT_GATE}
        (self.work / "spec.yaml").write_text(json.dumps(spec))
        return [ENGINERY, "build", self.work / "spec.yaml", "--out", self.work / "out", "--state", state]

    def ours(self, quantization: Figures) -> Figures:
        def measure() -> Figures:
            run(*self.build(quantization, self.work / f"state-{program}"))
            steps = step_costs(self.work / "out")
            peaks = [cost.peak_bytes for name, cost in steps.items() if name in ("survey", "calibrate")]
            return {"memory": max(peaks, default=0), **self.measured(self.work / "out/model.gguf")}

        program = digest(Path(ENGINERY).read_bytes())
        return self.kept(f"{program}-{digest(json.dumps(quantization).encode())}", measure)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def convert(checkpoint: Path, out: Path) -> None:
    script = Path(os.environ["PEER"], "convert_hf_to_gguf.py")
    run(os.environ["PEER_PYTHON"], script, checkpoint, "--outtype", "f16", "--outfile", out)


def row(name: str, figures: Figures, peer: Figures | None = None) -> None:
    cells = [f"{figures[k]:.4f}" + (f" ({figures[k] / peer[k]:.2f})" if peer else "") for k in texts.KINDS]
    print(f"| {name} | {figures['bytes'] / 1e6:.1f} | {' | '.join(cells)} |", flush=True)


def targets(subject: Subject, target: float, one_size: bool) -> bool:
    met, smallest = True, min(subject.theirs(name)["bytes"] for name in TYPES)
    for name in TYPES:
        peer = subject.theirs(name)
        row(f"llama.cpp {name}", peer)
        auto = {"weights": "auto", "max_size": str(smallest if one_size else peer["bytes"])}
        for text, keys, first in [("same", {"calibration": OWN_TEXT}, target), ("built-in", {}, OTHER_KINDS)]:
            ours = subject.ours({**auto, **keys})
            row(f"`auto`, {text} text", ours, peer)
            limits = zip(texts.KINDS, [first, OTHER_KINDS, OTHER_KINDS], strict=True)
            met &= all(ours[kind] <= limit * peer[kind] for kind, limit in limits)
            met &= ours["bytes"] <= peer["bytes"] and ours["memory"] < MAX_MEMORY
    print(f"\nThe last calibration took {ours['memory'] / 1e9:.2f} GB.")
    return met


def methods(subject: Subject) -> None:
    peer = subject.theirs(TYPES[0])
    for method, keys in [
        ("rtn", {}),
        ("awq", {"calibration": OWN_TEXT}),
        ("gptq", {"calibration": OWN_TEXT}),
    ]:
        row(f"`iq4_nl`, `{method}`", subject.ours({"weights": "iq4_nl", "method": method, **keys}), peer)


def curve(subject: Subject, path: Path, types: list[str]) -> None:
    theirs = [subject.theirs(name) for name in types]
    ours = [
        subject.ours({"weights": "auto", "max_size": str(one["bytes"]), "calibration": OWN_TEXT})
        for one in theirs
    ]
    for name, peer, own in zip(types, theirs, ours, strict=True):
        row(f"llama.cpp {name}", peer)
        row("`auto`, same text", own, peer)
    lines = {"llama.cpp, calibrated": theirs, "Enginery, weights: auto": ours}
    plot = [os.environ["PEER_PYTHON"], Path(__file__).with_name("plot.py"), path, subject.model, *types]
    subprocess.run(list(map(str, plot)), input=json.dumps(lines), text=True, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; default: all")
    parser.add_argument("--one-size", action="store_true", help="put our smaller engine against both types")
    parser.add_argument("--methods", action="store_true", help="compare the methods on one type instead")
    parser.add_argument("--curve", type=Path, metavar="SVG", help="plot KL against size instead")
    parser.add_argument("--types", nargs="+", default=CURVE, help="llama.cpp's types in the plot")
    arguments, met = parser.parse_args(), True
    for model, target in (MODELS[name] for name in arguments.models or MODELS):
        subject = Subject(model)
        print(f"\n| {model} | MB | {' | '.join(texts.KINDS)} |\n{'|---' * 5}|")
        if arguments.curve:
            curve(subject, arguments.curve, arguments.types)
        elif arguments.methods:
            methods(subject)
        else:
            met &= targets(subject, target, arguments.one_size)
    sys.exit(not met)


if __name__ == "__main__":
    main()
