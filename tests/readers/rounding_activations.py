"""Gives a checkpoint of compressed-tensors rounded activations, and runs it in `transformers` on the CPU.

Arguments: a checkpoint, a folder for its variants, and a JSON list of token ids. The last line is JSON: for
each variant, the mean KL between its predictions and the checkpoint's. Its logits lie beside its weights, as
`logits.f32`.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

Json = dict[str, Any]

PER_TOKEN: Json = {"strategy": "token", "dynamic": True}
# The arguments for the matrices' inputs, their outputs and the KV cache, and a factor for static scales.
VARIANTS: dict[str, Json] = {
    "int8-per-token": {"input": PER_TOKEN},
    "int8-per-token-asymmetric": {"input": {**PER_TOKEN, "symmetric": False}},
    "int8-per-tensor": {"input": {"strategy": "tensor", "dynamic": True}},
    "fp8-groups": {"input": {"type": "float", "strategy": "group", "group_size": 32, "dynamic": True}},
    "int8-static": {"input": {}},
    "int8-static-asymmetric": {"input": {"symmetric": False}},
    "int8-outputs": {"output": {}},
    "fp8-cache": {"cache": {"type": "float"}},
    "int8-cache-per-head": {"cache": {"strategy": "attn_head"}},
    "clipped-inputs": {"input": {}, "factor": 0.3},
    "clipped-cache": {"cache": {"type": "float"}, "factor": 0.3},
    "coarse-inputs": {"input": {}, "factor": 100.0},
}


def load(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def observe(model: Any, ids: Any) -> tuple[Any, Json]:
    """The logits, and the activations under the names that their scales have, without `_scale`."""
    seen: Json = {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_hook(
                lambda _, inputs, output, name=name: seen.update(
                    {f"{name}.input": inputs[0], f"{name}.output": output}
                )
            )
    result = model(input_ids=ids, use_cache=True)
    for index, layer in enumerate(result.past_key_values.layers):
        seen[f"model.layers.{index}.self_attn.k"] = layer.keys
        seen[f"model.layers.{index}.self_attn.v"] = layer.values
    return result.logits[0], seen


def static_scales(name: str, values: Any, arguments: QuantizationArgs, factor: float) -> Json:
    if arguments.strategy == "attn_head":
        low, high = (end(values[0], (1, 2), keepdim=True) for end in (torch.amin, torch.amax))
    else:
        low, high = values.aminmax()
    scale, zero = calculate_qparams(low, high, arguments)
    tensors = {f"{name}_scale": scale * factor}
    if not arguments.symmetric:
        tensors[f"{name}_zero_point"] = zero
    return tensors


def write_variant(source: Path, folder: Path, variant: Json, seen: Json) -> None:
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(source / "model.safetensors")
    settings = config["quantization_config"]
    group = settings["config_groups"]["group_0"]
    # llm-compressor writes these too, and `transformers` needs them.
    settings.update(quantization_status="compressed", ignore=["lm_head"])
    group["format"] = settings["format"]
    for place, owner, key, endings in [
        ("input", group, "input_activations", (".input",)),
        ("output", group, "output_activations", (".output",)),
        ("cache", settings, "kv_cache_scheme", (".k", ".v")),
    ]:
        if place not in variant:
            continue
        arguments = QuantizationArgs(**variant[place])
        owner[key] = arguments.model_dump(mode="json")
        for name, values in seen.items():
            if name.endswith(endings) and not arguments.dynamic:
                tensors.update(static_scales(name, values, arguments, variant.get("factor", 1.0)))
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def main() -> None:
    source, root, ids = Path(sys.argv[1]), Path(sys.argv[2]), torch.tensor([json.loads(sys.argv[3])])
    write_variant(source, root / "plain", {}, {})
    plain, seen = observe(load(root / "plain"), ids)
    distances = {}
    for name, variant in VARIANTS.items():
        write_variant(source, root / name, variant, seen)
        logits = load(root / name)(input_ids=ids).logits[0]
        logits.numpy().tofile(root / name / "logits.f32")
        kl = logits.softmax(1) * (logits.log_softmax(1) - plain.log_softmax(1))
        distances[name] = kl.sum(1).mean().item()
    print(json.dumps(distances))


if __name__ == "__main__":
    with torch.no_grad():
        main()
