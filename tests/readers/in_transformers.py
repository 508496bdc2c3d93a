"""Loads Hugging Face exports with transformers and compressed-tensors, and measures what the gate measures.

python in_transformers.py ORIGINAL TEXT TOKENS EXPORT...

Prints each export's mean KL from the original, and its share of equal likeliest tokens.
"""

import importlib
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def unpacked_awq(folder, config):
    """transformers has AWQ kernels only for a GPU, so AutoAWQ unpacks the weights."""
    for package in ("awq", "awq.utils"):
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(Path(sys.prefix, "packers", *package.split(".")))]
    unpack = importlib.import_module("awq.utils.packing_utils").dequantize_gemm
    tensors, size = load_file(folder / "model.safetensors"), config.quantization_config["group_size"]
    for module in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
        codes, zeros, scales = (tensors.pop(module + field) for field in ("qweight", "qzeros", "scales"))
        tensors[module + "weight"] = unpack(codes, zeros, scales.float(), 4, size).T.contiguous()
    del config.quantization_config
    kind = type(AutoModelForCausalLM.from_config(config))
    return kind.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)


def load(folder):
    config = AutoConfig.from_pretrained(folder)
    if getattr(config, "quantization_config", {}).get("quant_method") == "awq":
        return unpacked_awq(folder, config)
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"], (folder, info)
    return model


@torch.no_grad()
def main(original, text, tokens, *exports):
    def logs(folder):
        ids = AutoTokenizer.from_pretrained(folder)(Path(text).read_text()).input_ids[: int(tokens)]
        return load(Path(folder))(torch.tensor([ids])).logits[0].double().log_softmax(-1)

    truth = logs(original)
    figures = [
        {
            "kl_mean": (truth.exp() * (truth - own)).sum(-1).mean().item(),
            "top1": (truth.argmax(-1) == own.argmax(-1)).double().mean().item(),
        }
        for own in map(logs, exports)
    ]
    print("\n" + json.dumps(figures))


main(*sys.argv[1:])
