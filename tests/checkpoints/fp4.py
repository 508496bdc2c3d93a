"""Checkpoints of four-bit floats. compressed-tensors unpacks the weights for the right answers."""

from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4 import unpack_fp4_from_uint8
from compressed_tensors.entrypoints.convert.converters import ModelOptNvfp4Converter
from compressed_tensors.quantization import dequantize, fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import (
    calculate_qparams,
    compute_dynamic_scales_and_zp,
    generate_gparam,
)
from quantized import LLAMA, MIXTRAL, Packer, pack
from safetensors.torch import load_file, save_file
from tiny import Json, finish, write

# Few values are rounded for these, so that hardly any lies where a last bit decides its level.
IDS = [11, 48, 85, 122]


def compressed(preset: str, form: str) -> tuple[Packer, Json]:
    scheme = preset_name_to_scheme(preset, ["Linear"])
    arguments: Any = scheme.weights

    def packer(weight: Any) -> tuple[Any, Json]:
        overall = generate_gparam(*weight.aminmax()) if preset.startswith("NVFP4") else None
        blocks = weight.unflatten(1, (-1, arguments.group_size))
        scale, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), arguments, overall)
        state = {"weight": weight, "weight_scale": scale}
        if overall is not None:
            state["weight_global_scale"] = overall
        tensors = BaseCompressor.get_value_from_registry(form).compress(state, scheme)
        return fake_quantize(weight, scale, None, arguments, global_scale=overall), tensors

    groups = {"group_0": scheme.model_dump(mode="json")}
    return packer, {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def modelopt(weight: Any) -> tuple[Any, Json]:
    """The tensors under ModelOpt's names, and what the converter for that form takes them to mean."""
    _, own = compressed("NVFP4", "nvfp4-pack-quantized")[0](weight)
    tensors = {
        "weight": own["weight_packed"],
        "weight_scale": own["weight_scale"],
        "weight_scale_2": 1 / own["weight_global_scale"][0],
    }
    read = converted(tensors)
    levels = unpack_fp4_from_uint8(read["weight_packed"], *weight.shape, dtype=torch.float32)
    arguments = preset_name_to_scheme("NVFP4", ["Linear"]).weights
    scale, overall = read["weight_scale"].float(), read["weight_global_scale"]
    return dequantize(levels, scale, args=arguments, global_scale=overall), tensors


def converted(fields: Json) -> Json:
    tensors = {f"module.{field}": tensor for field, tensor in fields.items()}
    tensors = ModelOptNvfp4Converter(targets=["module"]).process(tensors)
    return {name.removeprefix("module."): tensor for name, tensor in tensors.items()}


def round_inputs(case: Path, model: Any, preset: str, field: str | None) -> list[float]:
    """Stores a global scale for each matrix's input as `field`. Returns the logits with rounded inputs."""
    arguments = preset_name_to_scheme(preset, ["Linear"]).input_activations
    tensors = load_file(case / "model/model.safetensors")

    def rounded(name: str, module: Any, x: Any) -> Any:
        overall = None
        if field:
            # As after a calibration on more text, the scale leaves room for larger values.
            overall = generate_gparam(*(3 * x).aminmax())
            tensors[f"{name}.{field}"] = overall
        if overall is not None and field == "input_scale":
            tensors[f"{name}.{field}"] = 1 / overall[0]
            overall = converted({field: tensors[f"{name}.{field}"]})["input_global_scale"]
        scale, zero = compute_dynamic_scales_and_zp(x, arguments, module, overall)
        return fake_quantize(x, scale, zero, arguments, global_scale=overall)

    hooks = [
        module.register_forward_pre_hook(lambda module, inputs, name=name: rounded(name, module, inputs[0]))
        for name, module in model.named_modules()
        if name.endswith("_proj")
    ]
    with torch.no_grad():
        logits: list[float] = model(input_ids=torch.tensor([IDS])).logits.flatten().tolist()
    for hook in hooks:
        hook.remove()
    save_file(tensors, case / "model/model.safetensors")
    return logits


def make(root: Path) -> None:
    by_modelopt = (modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]})
    for name, packing, preset, field, stored in [
        ("ct-nvfp4", compressed("NVFP4", "nvfp4-pack-quantized"), "NVFP4", "input_global_scale", "q8_0"),
        ("modelopt-nvfp4", by_modelopt, "NVFP4", "input_scale", "q8_0"),
        ("ct-mxfp4", compressed("MXFP4", "mxfp4-pack-quantized"), "MXFP4", None, "mxfp4"),
    ]:
        model, encode = pack(root / name, LLAMA, *packing)
        rounded = {"ids": IDS, "logits": round_inputs(root / name, model, preset, field)}
        finish(root / name, model, encode, stored=stored, with_rounded_inputs=rounded)

    # Older exports of ModelOpt have their settings only in a file of their own.
    case = root / "modelopt-nvfp4-with-its-own-config"
    finish(case, *pack(case, LLAMA, *by_modelopt), stored="q8_0")
    write(case / "model/config.json", LLAMA)
    write(case / "model/hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}})

    case = root / "ct-nvfp4-weights-only"
    finish(case, *pack(case, MIXTRAL, *compressed("NVFP4A16", "nvfp4-pack-quantized")), stored="q8_0")
