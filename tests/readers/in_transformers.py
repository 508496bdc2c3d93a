"""Loads Hugging Face exports with transformers and compressed-tensors, and measures what the gate measures.

python in_transformers.py ORIGINAL TEXT TOKENS EXPORT...

Prints each export's mean KL from the original.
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
    def logs(folder, runs):
        ids = AutoTokenizer.from_pretrained(folder)(Path(text).read_text()).input_ids[: int(tokens)]
        model = load(Path(folder))
        start = model.get_input_embeddings()(torch.tensor([ids]))
        for run in range(runs):
            # Where activations are rounded, the last bit of the input moves the KL by about 4%.
            moved = start * (1 + 1e-6 * torch.randn_like(start)) if run else start
            yield model(inputs_embeds=moved).logits[0].double().log_softmax(-1)

    torch.manual_seed(0)
    truth = next(logs(original, 1))
    figures = [
        [(truth.exp() * (truth - own)).sum(-1).mean().item() for own in logs(folder, 6)] for folder in exports
    ]
    print("\n" + json.dumps([{"kl_mean": sum(runs) / len(runs)} for runs in figures]))


main(*sys.argv[1:])
