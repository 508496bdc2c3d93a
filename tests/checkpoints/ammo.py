"""NVIDIA's `.npz` files, from ModelOpt's own calibration and export where they can run."""

import contextlib
import copy
import io
import sys
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import packers
import torch
import vocabularies as words
from files import rounded
from quantized import LLAMA, MIXTRAL
from safetensors.torch import load_file, save_file
from tiny import Json, create, finish
from transformers import AutoModelForCausalLM

MODULES = {
    **{f"{part}_proj": f"attention.qkv.{part}" for part in "qkv"},
    **{"o_proj": "attention.dense", "gate_proj": "mlp.fc", "up_proj": "mlp.gate", "down_proj": "mlp.proj"},
}


def modelopt(name: str) -> Any:
    """The last release that wrote `.npz`, without its hooks into libraries that have changed since."""
    for hook in ["modelopt.torch.quantization.plugins", "modelopt.torch.quantization.plugins.custom"]:
        sys.modules.setdefault(hook, MagicMock())
    sys.modules.setdefault("torch.onnx._globals", MagicMock(GLOBALS=MagicMock(in_onnx_export=False)))
    packers.module("modelopt", [])
    return packers.module(f"modelopt.torch.{name}", ["modelopt.torch"])


def calibrated(case: Path, recipe: str, ranks: int, **more: Any) -> None:
    model, encode = create(case / "model", LLAMA), words.plain(case / "model")
    (case / "model/model.safetensors").unlink()
    plain, quantization = copy.deepcopy(model), modelopt("quantization")
    settings = copy.deepcopy(getattr(quantization, recipe))
    if "AWQ" in recipe:
        settings["quant_cfg"]["*weight_quantizer"]["block_sizes"] = {-1: 32}
    # Static scales need much text, or they clip other text.
    windows = torch.randint(512, (64 if "SMOOTH" in recipe else 1, 256))
    quantization.quantize(model, settings, lambda model: model(windows))
    export = modelopt("export").torch_to_tensorrt_llm_checkpoint
    _, whole = next(export(model, "llama", torch.float16, 1, export_npz=True))
    for rank, (config, weights) in enumerate(export(model, "llama", torch.float16, ranks, export_npz=True)):
        modelopt("export.tensorrt_llm_utils").weights_to_npz(weights, config, case)
        next(case.glob("*.npz")).rename(case / f"model/llama_tp{ranks}_rank{rank}.npz")

    # The engine does not round activations, so the gate measures what that leaves out.
    text = torch.arange(256)[None]
    with torch.no_grad():
        with_rounding = model(text).logits.log_softmax(-1)
        quantization.disable_quantizer(model, "*input_quantizer")
        without = model(text).logits.log_softmax(-1)
    more["activations_kl"] = float((without.exp() * (without - with_rounding)).sum(-1).mean())

    # The export smooths and rounds anew, so the right answer takes its weights, if they are near.
    rounded(plain, torch.float16)
    for name, module in plain.named_modules():
        if theirs := MODULES.get(name.rpartition(".")[2]):
            fields = f"transformer.layers.{name.split('.')[2]}.{theirs}"
            weight = whole[f"{fields}.weight"].float()
            scales = whole[f"{fields}.weights_scaling_factor"].view(len(weight), -1)
            steps = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
            module.weight.data = (weight / steps).round() * steps * whole[f"{fields}.prequant_scaling_factor"]
            calibrated_weight = model.get_submodule(name)(torch.eye(weight.shape[1])).T
            assert (module.weight - calibrated_weight).norm() < 0.25 * calibrated_weight.norm(), name
    finish(case, plain, encode, **more)


def mixtral(case: Path) -> None:
    """The exporter does not know the experts of transformers 5, so they are stacked here in its way."""
    create(case / "model", MIXTRAL)
    encode, file = words.plain(case / "model"), case / "model/model.safetensors"
    plain = load_file(file)
    weights = {
        "transformer.vocab_embedding": plain["model.embed_tokens.weight"],
        "transformer.ln_f.weight": plain["model.norm.weight"],
        "lm_head.weight": plain["lm_head.weight"],
    }
    for layer in range(2):
        ours, theirs = f"model.layers.{layer}", f"transformer.layers.{layer}"
        copied = {
            "input_layernorm": "input_layernorm",
            "post_layernorm": "post_attention_layernorm",
            "mlp.router": "block_sparse_moe.gate",
            "attention.dense": "self_attn.o_proj",
            **{f"attention.qkv.{part}": f"self_attn.{part}_proj" for part in "qkv"},
        }
        weights.update(
            {f"{theirs}.{to}.weight": plain[f"{ours}.{name}.weight"] for to, name in copied.items()}
        )
        for module, parts in {"fc": ["w3", "w1"], "proj": ["w2"]}.items():
            names = [
                [f"{ours}.block_sparse_moe.experts.{expert}.{part}.weight" for part in parts]
                for expert in range(6)
            ]
            stacked = torch.stack([torch.cat([plain[name] for name in expert]) for expert in names])
            scales = stacked.unflatten(2, (-1, 32)).abs().amax(3) / 7
            inputs = 0.5 + torch.rand(6, stacked.shape[2])
            packed = modelopt("export").to_quantized_weight(stacked, scales, "int4_awq")
            fields: Json = {
                "weight": packed,
                "weights_scaling_factor": scales,
                "prequant_scaling_factor": inputs,
            }
            weights.update({f"{theirs}.mlp.{module}.{field}": tensor for field, tensor in fields.items()})
            steps = scales.repeat_interleave(32, 2)
            for expert, whole in zip(names, (stacked / steps).round() * steps * inputs[:, None], strict=True):
                plain.update(zip(expert, (part.clone() for part in whole.chunk(len(parts))), strict=True))
    save_file(plain, file)
    model = AutoModelForCausalLM.from_pretrained(case / "model", attn_implementation="eager")
    config = {
        "decoder": "llama",
        "quantization": {"quant_algo": "W4A16_AWQ"},
        "mapping": {"tp_size": 1, "pp_size": 1},
    }
    (case / "model/export").mkdir()
    modelopt("export.tensorrt_llm_utils").weights_to_npz(weights, config, case / "model/export")
    spec = {"model": {"file": "export/llama_tp1_rank1.npz"}}
    finish(case, model, encode, spec=spec, stored="q8_0", kept=False)


def make(root: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        calibrated(root / "int4-awq", "INT4_AWQ_CFG", 1, stored="q8_0", kept=False)
        calibrated(root / "int4-awq-2-ranks", "INT4_AWQ_CFG", 2, stored="q8_0", kept=False)
        calibrated(root / "int8-smoothquant", "INT8_SMOOTHQUANT_CFG", 1, stored="f16", kept=False)
        calibrated(root / "int8-smoothquant-2-ranks", "INT8_SMOOTHQUANT_CFG", 2, stored="f16", kept=False)
        mixtral(root / "int4-awq-mixtral")
