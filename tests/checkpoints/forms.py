"""Models whose weights, activations and KV cache are rounded by compressed-tensors' `fake_quantize`."""

from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from families import base
from tiny import Json, finish
from transformers.models.llama import modeling_llama

NUMBERS: Json = {"int4": (4, "int", 7), "int8": (8, "int", 127), "fp8": (8, "float", 448)}
IDS = [(37 * index + 11) % 300 for index in range(12)]
# The weights' numbers, span and symmetry; those of activations and cache, and if each token has a scale.
FORMS: Json = {
    "w4-group": (("int4", {"group": 32}, True), None, None),
    "w4-channel-zero-point": (("int4", "channel", False), None, None),
    "w8a8-per-token": (("int8", "channel", True), ("int8", True), None),
    "w8a8-static": (("int8", "tensor", True), ("int8", False), None),
    "fp8-per-token": (("fp8", "channel", True), ("fp8", True), None),
    "fp8-static-with-cache": (("fp8", "tensor", True), ("fp8", False), ("fp8", False)),
    "cache-int8": (("int8", "channel", True), None, ("int8", False)),
    "cache-int4": (("int8", "channel", True), None, ("int4", True)),
}


def rows(x: Any, numbers: str, peaks: Any) -> Any:
    """Each row with the scale that puts its peak on the largest number."""
    bits, kind, largest = NUMBERS[numbers]
    form = QuantizationArgs(num_bits=bits, type=kind, strategy="channel")
    peaks = peaks.expand(len(x), 1)
    return fake_quantize(x.clamp(-peaks, peaks), peaks / largest, None, form)


def weights(x: Any, numbers: str, span: Any, symmetric: bool) -> Any:
    groups = x.reshape(-1, {"channel": x.shape[1], "tensor": x.numel()}.get(str(span), 32))
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    bits, kind, _ = NUMBERS[numbers]
    form = QuantizationArgs(num_bits=bits, type=kind, strategy="channel", symmetric=symmetric)
    scale, zero = calculate_qparams(low, high, form)
    # ggml's kernels need a range without -128, and integers have scales of float16.
    scale = scale * 127.5 / 127 if numbers == "int8" else scale
    return fake_quantize(groups, scale if kind == "float" else scale.half().float(), zero, form).view_as(x)


def simulate(case: Path, form: Any, activations: Any, cache: Any) -> None:
    model, encode = base(case, "llama3")
    peaks: dict[Any, Any] = {}
    rounds = False

    def rounded(x: Any, key: Any, how: Any) -> Any:
        flat = x.reshape(len(IDS), -1)
        peak = peaks.setdefault(key, flat.abs().max())
        if not (rounds and how):
            return x
        return rows(flat, how[0], flat.abs().amax(1, keepdim=True) if how[1] else peak).view_as(x)

    def attention(module: Any, query: Any, *rest: Any, **more: Any) -> Any:
        by_token = [x.transpose(1, 2).contiguous() for x in rest[:2]]
        read = [rounded(x, (module, part), cache).transpose(1, 2) for part, x in enumerate(by_token)]
        return plain(module, query, *read, *rest[2:], **more)

    matrices = [module for module in model.model.layers.modules() if isinstance(module, torch.nn.Linear)]
    for matrix in matrices:
        matrix.register_forward_pre_hook(lambda module, inputs: rounded(inputs[0], module, activations))
    plain = modeling_llama.eager_attention_forward
    vars(modeling_llama)["eager_attention_forward"] = attention
    with torch.no_grad():
        model(input_ids=torch.tensor([IDS]))
        for matrix in matrices:
            matrix.weight.copy_(weights(matrix.weight, *form))
    rounds = True
    described = dict(zip(["numbers", "span", "symmetric"], form, strict=True))
    finish(case, model, encode, len(IDS), weights=described, activations=activations, kv_cache=cache)
    vars(modeling_llama)["eager_attention_forward"] = plain


def make(root: Path) -> None:
    for name, form in FORMS.items():
        simulate(root / name, *form)
