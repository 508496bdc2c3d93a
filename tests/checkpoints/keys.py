"""Each family under many configs, with the logits that `from_pretrained` gives for each."""

import json
from pathlib import Path
from typing import Any

import torch
import vocabularies as words
from families import FAMILIES, GEMMA3, of
from tiny import Json, create, finish, write
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

IDS = [(37 * index + 11) % 300 for index in range(24)]
POSITIONS, STEP = [0, 23], 31
NAMES = (
    "llama3 mistral mixtral qwen2 qwen3 qwen3-moe granite granite-moe glm glm4 phi4 gemma2 gemma3 gpt2 bloom"
)
# Keys that leave the tensors' shapes alone. Every family gets all, and must ignore those of others.
CHANGES: list[Json] = [
    {"is_causal": False},
    {"hidden_act": "gelu"},
    {"hidden_act": "relu"},
    {"hidden_activation": "gelu_python"},
    {"activation_function": "gelu_accurate"},
    {"rms_norm_eps": 0.05},
    {"layer_norm_epsilon": 0.05},
    {"num_attention_heads": 2},
    {"tie_word_embeddings": True},
    {"text_config": {"rms_norm_eps": 0.05, "layer_norm_epsilon": 0.05}},
    {"norm_topk_prob": False},
    {"num_experts_per_tok": 3},
    {"query_pre_attn_scalar": 7},
    {"final_logit_softcapping": 0.5},
    {"attn_logit_softcapping": 0.5},
    {"use_bidirectional_attention": True},
    {"attention_multiplier": 0.5, "logits_scaling": 3.0},
    {"scale_attn_weights": False},
    {"scale_attn_by_inverse_layer_idx": True},
    {"apply_residual_connection_post_layernorm": True},
    {"slow_but_exact": True, "pretraining_tp": 2},
    {"per_layer_config": {"1": {"rms_norm_eps": 0.05}}},
]
# These are left out in turn, so that their defaults count.
DEFAULTED = (
    "attention_multiplier attn_logit_softcapping norm_topk_prob num_experts_per_tok query_pre_attn_scalar"
)
MIXED: Json = {
    "use_sliding_window": True,
    "sliding_window": 5,
    "layer_types": ["full_attention", "sliding_attention"],
}


def variant(folder: Path, config: Json, keys: list[str]) -> list[Json]:
    """Nothing, if `transformers` itself refuses the config."""
    write(folder / "config.json", config)
    try:
        model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([IDS]), use_cache=False).logits[0]
    except Exception:
        return []
    sample = logits[POSITIONS, ::STEP].tolist()
    return [
        {"keys": keys, "config": config, "ids": IDS, "positions": POSITIONS, "step": STEP, "logits": sample}
    ]


def save(case: Path, model: Any, encode: Any, configs: list[tuple[Json, list[str]]]) -> None:
    original = json.loads((case / "model/config.json").read_text())
    variants = [found for config, keys in configs for found in variant(case / "model", config, keys)]
    write(case / "model/config.json", original)
    finish(case, model, encode, tokens=24, variants=variants)


def make(root: Path) -> None:
    for name in NAMES.split():
        config, vocabulary, _ = FAMILIES[name]
        changes = CHANGES + [MIXED] * (name in ["mistral", "mixtral", "qwen2", "qwen3-moe"])
        configs = [({**config, **change}, list(change)) for change in changes]
        for key in set(DEFAULTED.split()) & set(config):
            configs.append(({other: value for other, value in config.items() if other != key}, [key]))
        folder = root / name / "model"
        save(root / name, create(folder, config), vocabulary(folder), configs)

    case, text = root / "gemma3-with-vision", of("gemma3_text", **GEMMA3)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "gemma3", "text_config": text, "vision_config": vision}
    changes = [{"rms_norm_eps": 0.05}, {"final_logit_softcapping": 0.5}, {"hidden_activation": "gelu"}]
    configs = [({**config, **change}, list(change)) for change in changes]
    configs += [({**config, "text_config": {**text, **change}}, list(change)) for change in changes]
    model = create(case / "model", config, AutoModelForImageTextToText)
    save(case, model, words.gemma(case / "model"), configs)
