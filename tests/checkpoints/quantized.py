"""Checkpoints that are already quantized. The right answers are those of the rounded weights."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import packers
import torch
import vocabularies as words
from adapters import ALL, one, trained
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from families import EXPERTS, QWEN_MOE, of
from safetensors.torch import load_file, save_file
from tiny import Json, create, edit, finish, write
from transformers import AutoModelForCausalLM

# Takes a weight, and gives it rounded, and the tensors that stand for it.
Packer = Callable[[Any], tuple[Any, Json]]

WIDE: Json = {"hidden_size": 128, "intermediate_size": 192}
LLAMA = of("llama", **WIDE)
MIXTRAL = of("mixtral", **WIDE, **EXPERTS)


def rounded(weight: Any, bits: int, groups: Any, symmetric: bool) -> tuple[Any, Any, Any]:
    """The weight on its grid, and the scales and zero points by row and group."""
    top = 2**bits - 1
    parts = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([end(part, 1) for part in parts], 1) for end in (torch.amin, torch.amax))
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    levels = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return (levels - zeros[:, groups]) * scales[:, groups], scales, zeros


def linear(weight: Any) -> Any:
    module = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    module.weight.data = weight
    return module


def awq(weight: Any) -> tuple[Any, Json]:
    gemm = packers.module("awq.modules.linear.gemm", ["awq", "awq.modules", "awq.modules.linear"])
    weight, scales, zeros = rounded(weight, 4, torch.arange(weight.shape[1]) // 32, symmetric=False)
    module = gemm.WQLinear_GEMM.from_linear(linear(weight), 4, 32, scales=scales.T, zeros=zeros.T)
    return weight, module.state_dict()


def gptq(
    bits: int, size: int, sym: bool, desc_act: bool = False, version: str = "gptq"
) -> tuple[Packer, Json]:
    pack = packers.gptq_function("nn_modules/qlinear/__init__.py", "pack_original")
    to_first_format = packers.gptq_function("utils/model.py", "convert_gptq_v2_to_v1_format_module")

    def packer(weight: Any) -> tuple[Any, Json]:
        columns = torch.randperm(weight.shape[1]) if desc_act else torch.arange(weight.shape[1])
        groups = columns // (size if size > 0 else weight.shape[1])
        weight, scales, zeros = rounded(weight, bits, groups, sym)
        module = torch.nn.Module()
        module.__dict__.update(
            bits=bits, maxq=2**bits - 1, pack_factor=32 // bits, pack_dtype_bits=32, planar=False
        )
        module.__dict__.update(
            qzero_format=lambda format: None,
            pack_dtype=torch.int32,
            pack_np_dtype=numpy.int32,
            pack_np_math_dtype=numpy.uint32,
        )
        pack(module, linear(weight), scales, zeros, groups.int())
        if version == "gptq":
            to_first_format(module, module)
        # AutoGPTQ wrote a bias of zeros for every module.
        return weight, {**module.state_dict(), "bias": torch.zeros(len(weight), dtype=torch.float16)}

    config = {
        "bits": bits,
        "group_size": size,
        "sym": sym,
        "desc_act": desc_act,
        "checkpoint_format": version,
    }
    return packer, {"quant_method": "gptq", **config}


def compressed(form: str, **settings: Any) -> tuple[Packer, Json]:
    arguments = QuantizationArgs(**settings)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)

    def packer(weight: Any) -> tuple[Any, Json]:
        height, width = {
            "tensor": weight.shape,
            "channel": (1, weight.shape[1]),
            "group": (1, arguments.group_size),
        }.get(arguments.strategy, arguments.block_structure)
        blocks = weight.view(-1, height, weight.shape[1] // width, width)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
        scale = scale.half().float()
        if arguments.strategy == "tensor":
            scale, zero = scale.view(1), zero.view(1)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        tensors = BaseCompressor.get_value_from_registry(form).compress(state, scheme)
        return fake_quantize(weight, scale, zero, arguments), tensors

    groups = {"group_0": scheme.model_dump(mode="json")}
    return packer, {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def block_fp8() -> tuple[Packer, Json]:
    """As DeepSeek and Qwen3 ship it."""
    inner, _ = compressed("float-quantized", type="float", strategy="block", block_structure=[32, 64])

    def packer(weight: Any) -> tuple[Any, Json]:
        weight, tensors = inner(weight)
        return weight, {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"]}

    return packer, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 64]}


def is_linear(name: str, weight: Any) -> bool:
    return weight.dim() == 2 and ".layers." in name and not name.endswith(".gate.weight")


def packed(plain: Json, packer: Packer) -> Json:
    """The tensors with their linear layers packed. Those in `plain` become the rounded ones."""
    tensors = {}
    for name, weight in plain.items():
        module, _, last = name.rpartition(".")
        plain[name], fields = packer(weight) if is_linear(name, weight) else (weight, {last: weight})
        tensors.update({f"{module}.{field}": tensor.contiguous() for field, tensor in fields.items()})
    return tensors


def pack(case: Path, config: Json, packer: Packer, settings: Json) -> tuple[Any, words.Encode]:
    """Writes `original/` and `model/`. Returns the model with the rounded weights."""
    create(case / "original", config)
    encode = words.plain(case / "original")
    plain = load_file(case / "original/model.safetensors")
    tensors = packed(plain, packer)
    shutil.copytree(case / "original", case / "model")
    save_file(plain, case / "model/model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(case / "model", attn_implementation="eager")
    save_file(tensors, case / "model/model.safetensors")
    edit(case / "model/config.json", quantization_config=settings)
    return model, encode


def make(root: Path) -> None:
    by_awq = (
        awq,
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"},
    )
    int4: Json = {"num_bits": 4, "strategy": "group", "group_size": 64}
    # With the ggml type that each gets by default, and whether that holds its integers.
    cases = {
        "awq": (LLAMA, by_awq, "q4_1", True),
        "awq-mixtral": (MIXTRAL, by_awq, "q4_1", True),
        "awq-fused": (of("phi3", **WIDE), by_awq, "q4_1", True),
        "gptq-v1": (LLAMA, gptq(4, 64, sym=True), "q4_0", True),
        "gptq-v2": (LLAMA, gptq(4, 64, sym=True, version="gptq_v2"), "q4_0", True),
        "gptq-v1-asymmetric": (LLAMA, gptq(4, 32, sym=False), "q4_1", True),
        "gptq-desc-act": (LLAMA, gptq(4, 32, sym=True, desc_act=True), "q8_0", False),
        "gptq-8-bits": (LLAMA, gptq(8, -1, sym=True), "q8_0", True),
        "gptq-8-bits-asymmetric": (LLAMA, gptq(8, 64, sym=False, version="gptq_v2"), "f16", False),
        "gptq-qwen3-moe": (of("qwen3_moe", **WIDE, **QWEN_MOE), gptq(4, 32, sym=True), "q4_0", True),
        "ct-w4": (LLAMA, compressed("pack-quantized", **int4), "q4_0", True),
        "ct-w4-asymmetric": (MIXTRAL, compressed("pack-quantized", **int4, symmetric=False), "q4_1", True),
        "ct-w8-packed": (LLAMA, compressed("pack-quantized", strategy="channel"), "q8_0", True),
        "ct-w8": (LLAMA, compressed("int-quantized", strategy="channel"), "q8_0", True),
        "ct-fp8-tensor": (
            LLAMA,
            compressed("float-quantized", type="float", strategy="tensor"),
            "q8_0",
            False,
        ),
        "ct-fp8-channel": (
            MIXTRAL,
            compressed("float-quantized", type="float", strategy="channel"),
            "q8_0",
            False,
        ),
        "fp8-blocks": (LLAMA, block_fp8(), "q8_0", False),
    }
    for name, (config, (packer, settings), stored, is_kept) in cases.items():
        finish(root / name, *pack(root / name, config, packer, settings), stored=stored, kept=is_kept)

    case, (packer, settings) = root / "gptq-with-its-own-config", gptq(4, 64, sym=True)
    finish(case, *pack(case, LLAMA, packer, settings), stored="q4_0", kept=True)
    write(case / "model/config.json", LLAMA)
    write(case / "model/quantize_config.json", {"bits": 4, "group_size": 64, "sym": True, "desc_act": False})

    case = root / "awq-with-lora"
    model, encode = pack(case, LLAMA, *by_awq)
    model = trained(model, **ALL)
    model.save_pretrained(case / "adapter")
    finish(case, model, encode, spec=one("./adapter"), stored="q8_0", kept=False)
