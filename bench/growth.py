"""How a build's memory grows with the layers, beside llama.cpp's converter. Run: bench/run growth"""

import json
import math
import os
import random
import shutil
import struct
import sys
import tempfile
from pathlib import Path

from compare import ENGINERY, ask, run, step_costs

# The layers of Llama 3 8B, with SmolLM2's tokenizer.
HIDDEN, WIDTH, KV_WIDTH, VOCABULARY, GROUP = 4096, 14336, 1024, 49152, 128
MODULES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV_WIDTH, HIDDEN),
    "self_attn.v_proj": (KV_WIDTH, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (WIDTH, HIDDEN),
    "mlp.up_proj": (WIDTH, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDTH),
}
# All that the build's processes may allocate. It does not count the engine's file, which is mapped.
CAP_BYTES = 1_500_000_000
MAX_GROWTH = 1.25
# Random weights know no English, and leave the likeliest token to chance.
VALIDATE = {"tokens": 512, "skip": ["perplexity", "kl", "top1", "generation", "speed"]}

Tensor = tuple[str, list[int], bytes]


def halves(values: list[float], dtype: str) -> bytes:
    return b"".join(struct.pack("<e", x) if dtype == "F16" else struct.pack("<f", x)[2:] for x in values)


def checkpoint(folder: Path, tokenizer: Path, layers: int, is_awq: bool) -> int:
    """Each tensor repeats a run of seeded values. Returns the size of the weights."""
    seeded = random.Random(0)
    weights = halves([seeded.gauss(0, 0.01) for _ in range(100_003)], "BF16")
    words, norm = seeded.randbytes(400_012), ("BF16", [HIDDEN], halves([1.0], "BF16"))
    tensors: dict[str, Tensor] = {
        "model.embed_tokens.weight": ("BF16", [VOCABULARY, HIDDEN], weights),
        "model.norm.weight": norm,
    }
    for layer in (f"model.layers.{index}" for index in range(layers)):
        tensors |= {f"{layer}.input_layernorm.weight": norm, f"{layer}.post_attention_layernorm.weight": norm}
        for module, (rows, columns) in MODULES.items():
            fields: dict[str, Tensor] = {"weight": ("BF16", [rows, columns], weights)}
            if is_awq:
                fields = {
                    "qweight": ("I32", [columns, rows // 8], words),
                    "qzeros": ("I32", [columns // GROUP, rows // 8], b"\x78\x87\x78\x87"),
                    "scales": ("F16", [columns // GROUP, rows], halves([0.002], "F16")),
                }
            tensors |= {f"{layer}.{module}.{field}": tensor for field, tensor in fields.items()}

    table, sizes = {}, [0]
    for name, (dtype, shape, _) in tensors.items():
        sizes.append(math.prod(shape) * (4 if dtype == "I32" else 2))
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": [sum(sizes[:-1]), sum(sizes)]}
    shutil.copytree(tokenizer, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(json.dumps(table))) + json.dumps(table).encode())
        for (_, _, pattern), size in zip(tensors.values(), sizes[1:], strict=True):
            file.write((pattern * (size // len(pattern) + 1))[:size])
    config = json.loads((folder / "config.json").read_text())
    config |= {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    config |= {"quantization_config": {"quant_method": "awq", "bits": 4}} if is_awq else {}
    (folder / "config.json").write_text(json.dumps(config))
    return sum(sizes)


def measure(layers: int, is_awq: bool) -> list[float]:
    """In bytes: the checkpoint, the engine, the peaks of compile and of reference, and the converter's."""
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        fetched = ask("fetch", "HuggingFaceTB/SmolLM2-135M-Instruct", "--state", work / "state")
        size = checkpoint(work / "model", Path(fetched["jobs"][0]["folder"]), layers, is_awq)
        (work / "spec.yaml").write_text(
            json.dumps({"model": "./model", "validate": VALIDATE, "target": {"batch_size": 1}})
        )
        run(
            "prlimit",
            f"--data={CAP_BYTES}",
            ENGINERY,
            "build",
            work / "spec.yaml",
            "--out",
            work / "out",
            "--state",
            work / "state",
        )
        report = json.loads((work / "out/report.json").read_text())
        peaks = {name: cost.peak_bytes for name, cost in step_costs(work / "out").items()}
        convert = Path(os.environ["PEER"], "convert_hf_to_gguf.py")
        # It does not read AWQ.
        peer = (
            math.nan
            if is_awq
            else run(
                os.environ["PEER_PYTHON"],
                convert,
                work / "model",
                "--outtype",
                "q8_0",
                "--outfile",
                work / "peer.gguf",
            ).peak_bytes
        )
        return [size, report["bytes"], peaks["compile"], peaks["reference"], peer]


def main() -> None:
    rows, growths = [], []
    for form in ["bfloat16", "AWQ"]:
        one, ten = (measure(layers, form == "AWQ") for layers in [1, 10])
        rows += [
            [form, layers, *(f"{size / 1e9:.2f}" for size in sizes)]
            for layers, sizes in [("1", one), ("10", ten)]
        ]
        rows.append(
            [form, "growth", *(f"{large / small:.2f}" for small, large in zip(one, ten, strict=True))]
        )
        growths.append(max(ten[2:4]) / max(one[2:4]))
    print(
        "| form | layers | checkpoint, GB | engine | compile | reference | llama.cpp's converter |\n"
        + "|---" * 7
        + "|"
    )
    for row in rows:
        print("|", " | ".join(row).replace("nan", ""), "|")
    sys.exit(max(growths) > MAX_GROWTH)


if __name__ == "__main__":
    main()
