"""Loads Hugging Face exports with transformers and compressed-tensors, and measures what the gate measures.

python in_transformers.py ORIGINAL TEXT TOKENS EXPORT...

Prints each export's mean KL from the original.
"""

import importlib
import json
import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

sys.path.append(str(Path(__file__).parents[1] / "checkpoints"))
packers = importlib.import_module("packers")


def by_autoawq(settings, qweight, qzeros, scales):
    unpack = packers.module("awq.utils.packing_utils", ["awq", "awq.utils"]).dequantize_gemm
    return unpack(qweight, qzeros, scales.float(), 4, settings["group_size"])


def by_gptqmodel(settings, qweight, qzeros, scales, g_idx):
    module, bits = torch.nn.Module(), settings["bits"]
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)[None]
    vars(module).update(
        qweight=qweight, qzeros=qzeros, scales=scales.float(), g_idx=g_idx, in_features=len(g_idx)
    )
    vars(module).update(
        bits=bits, maxq=2**bits - 1, pack_factor=32 // bits, dequant_dtype=torch.int16, planar=False
    )
    vars(module).update(wf_unsqueeze_zero=shifts[None], wf_unsqueeze_neg_one=shifts[..., None])
    module._init_wf_unsqueeze_buffers = module.qzero_format = lambda **_: None
    if settings.get("checkpoint_format") != "gptq_v2":
        packers.gptq_function("utils/model.py", "convert_gptq_v1_to_v2_format_module")(
            module, bits, torch.int32
        )
    unpack, scale = (
        packers.gptq_function("nn_modules/qlinear/__init__.py", name)
        for name in ("dequantize_weight", "_dequantize_from_codes")
    )
    unpack.__globals__["_torch_right_shift"] = torch.bitwise_right_shift
    module._dequantize_from_codes = partial(scale, module)
    return unpack(module)


def unpacked(folder, config, unpack):
    """transformers has kernels for these only on a GPU, so their packers unpack the weights."""
    tensors = load_file(folder / "model.safetensors")
    for module in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
        names = [module + field for field in ("qweight", "qzeros", "scales", "g_idx")]
        fields = [tensors.pop(name) for name in names if name in tensors]
        tensors[module + "weight"] = unpack(config.quantization_config, *fields).T.contiguous()
    del config.quantization_config
    kind = type(AutoModelForCausalLM.from_config(config))
    return kind.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)


def load(folder):
    config = AutoConfig.from_pretrained(folder)
    method = getattr(config, "quantization_config", {}).get("quant_method")
    if unpack := {"awq": by_autoawq, "gptq": by_gptqmodel}.get(method):
        return unpacked(folder, config, unpack)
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
