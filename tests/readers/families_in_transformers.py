"""Loads the exports of several models with transformers and compressed-tensors.

python families_in_transformers.py TEXT TOKENS FOLDER...

Each folder has `expected.json`, and under `exports` first an export in floats and then quantized ones. For
each, this prints how far the first export's logits are from the expected ones, and each export's mean KL from
the first.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

STACKED_TYPES = ["gemma4_text", "granitemoehybrid"]


def read_separate_experts(model_type):
    """vLLM wants quantized experts apart. transformers stacks such experts only for some families."""
    gate_up = WeightConverter(
        source_patterns=["experts.*.gate_proj.weight", "experts.*.up_proj.weight"],
        target_patterns="experts.gate_up_proj",
        operations=[MergeModulelist(dim=0), Concatenate(dim=1)],
    )
    down = WeightConverter(
        source_patterns="experts.*.down_proj.weight",
        target_patterns="experts.down_proj",
        operations=[MergeModulelist(dim=0)],
    )
    own = get_checkpoint_conversion_mapping(model_type) or []
    register_checkpoint_conversion_mapping(model_type, [*own, gate_up, down], overwrite=True)


def load(folder):
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not info["missing_keys"] and not info["unexpected_keys"], (folder, info)
    assert model.config.architectures[0].removesuffix("ForCausalLM") in type(model).__name__, folder
    # The export is made for vLLM, which gives the norms of latent attention the same epsilon as all others.
    for name, module in model.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = model.config.rms_norm_eps
    return model


@torch.no_grad()
def measure(folder, text, tokens):
    exports = sorted((folder / "exports").iterdir())
    models = [load(export) for export in exports]

    expected = json.loads((folder / "expected.json").read_text())
    logits = models[0](input_ids=torch.tensor([expected["ids"]])).logits[0]
    distance = (logits[expected["positions"], :: expected["step"]] - torch.tensor(expected["logits"])).abs()

    tokenizer = AutoTokenizer.from_pretrained(exports[0])
    ids = tokenizer(text).input_ids
    # The gate starts Gemma's texts with the BOS that a tuned model's tokenizer leaves to its template.
    if models[0].config.model_type.startswith("gemma") and ids[0] != tokenizer.bos_token_id:
        ids.insert(0, tokenizer.bos_token_id)
    ids = torch.tensor([ids[:tokens]])
    logs = [model(input_ids=ids).logits[0].double().log_softmax(-1) for model in models]
    kls = [(logs[0].exp() * (logs[0] - own)).sum(-1).mean().item() for own in logs]
    return {"distance": distance.max().item(), "kl": kls}


def main(text, tokens, *folders):
    for model_type in STACKED_TYPES:
        read_separate_experts(model_type)
    results = [measure(Path(folder), Path(text).read_text(), int(tokens)) for folder in folders]
    print("\n" + json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
