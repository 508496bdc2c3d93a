"""A golden case for each family and each rotary scaling. A new family is one more entry."""

from pathlib import Path
from typing import Any

import torch
import vocabularies as words
from safetensors.torch import save_file
from tiny import LLAMA, SIZES, Json, create, finish, write
from transformers import AutoModelForImageTextToText

EXPERTS: Json = {"num_local_experts": 6, "num_experts_per_tok": 2}
GRANITE: Json = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
LLAMA3: Json = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN: Json = {"factor": 4.0, "original_max_position_embeddings": 128}
FACTORS: Json = {
    "short_factor": [1 + pair / 8 for pair in range(8)],
    "long_factor": [1.0 + pair for pair in range(8)],
}
PHI: Json = {"original_max_position_embeddings": 128, "rope_scaling": {"type": "longrope", **FACTORS}}
GEMMA: Json = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 40, "num_hidden_layers": 4}
GEMMA2: Json = {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
GEMMA3: Json = {
    **GEMMA,
    "sliding_window_pattern": 3,
    "rope_local_base_freq": 500.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
QWEN_MOE: Json = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
GPT2: Json = {
    "model_type": "gpt2",
    "vocab_size": 544,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 512,
}
# Six heads are no power of two, which ALiBi treats apart.
BLOOM: Json = {"model_type": "bloom", "vocab_size": 544, "hidden_size": 96, "n_layer": 2, "n_head": 6}
LONG: Json = {"spec": {"target": {"sequence_length": 512}}}


def of(model_type: str, **keys: Any) -> Json:
    return {**SIZES, "model_type": model_type, **keys}


# The config, the tokenizer, and any arguments of `finish`.
FAMILIES: dict[str, tuple[Json, Any, Json]] = {
    "llama2": (of("llama", num_key_value_heads=4), words.llama2, {}),
    "llama3": (of("llama", rope_theta=500000.0), words.plain, {}),
    "llama3.1": (of("llama", rope_scaling=LLAMA3), words.plain, {}),
    "llama3.2": (
        of("llama", rope_parameters={**LLAMA3, "rope_theta": 5e5}, tie_word_embeddings=True),
        words.plain,
        {},
    ),
    "mistral": (of("mistral", sliding_window=320), words.llama2, {}),
    "mistral-nemo": (of("mistral", sliding_window=None, head_dim=32), words.tekken, {}),
    "mixtral": (of("mixtral", **EXPERTS), words.llama2, {}),
    "qwen2": (of("qwen2", tie_word_embeddings=True), words.qwen, {}),
    "qwen3": (of("qwen3", head_dim=32), words.qwen, {}),
    "qwen3-moe": (of("qwen3_moe", head_dim=32, **QWEN_MOE), words.qwen, {}),
    "granite": (of("granite", attention_bias=True, mlp_bias=True, **GRANITE), words.gpt2, {}),
    "granite-moe": (of("granitemoe", **GRANITE, **EXPERTS), words.gpt2, {}),
    "glm": (of("glm", head_dim=16), words.plain, {}),
    "glm4": (of("glm4", head_dim=32), words.plain, {}),
    "phi3": (of("phi3", sliding_window=320), words.llama2, {}),
    "phi4": (of("phi3"), words.phi4, {}),
    "phi4-mini": (of("phi3", partial_rotary_factor=0.75, tie_word_embeddings=True), words.phi4_mini, {}),
    "gemma2": (of("gemma2", **GEMMA2), words.gemma, {}),
    "gemma3": (of("gemma3_text", **GEMMA3), words.gemma, {}),
    "gpt2": (GPT2, words.gpt2, {}),
    "bloom": (BLOOM, words.bloom, {}),
    "rope-linear": (of("qwen2", rope_parameters={"rope_type": "linear", "factor": 4.0}), words.qwen, {}),
    "rope-dynamic": (
        of("llama", rope_scaling={"type": "dynamic", "factor": 4.0}),
        words.plain,
        {"tokens": 511},
    ),
    "rope-yarn-old": (of("qwen2", rope_scaling={"type": "yarn", **YARN}), words.qwen, {}),
    "rope-yarn-new": (
        of("llama", rope_parameters={"rope_type": "yarn", "attention_factor": 1.3, **YARN}),
        words.plain,
        {},
    ),
    "rope-longrope-short": (of("phi3", **PHI), words.llama2, {"tokens": 128}),
    "rope-longrope-long": (of("phi3", **PHI), words.llama2, LONG),
    "rope-longrope-new": (
        of("llama", rope_parameters={"rope_type": "longrope", **YARN, **FACTORS}),
        words.plain,
        LONG,
    ),
}


def base(case: Path, family: str) -> tuple[Any, words.Encode]:
    config, vocabulary, _ = FAMILIES[family]
    return create(case / "model", config), vocabulary(case / "model")


def original_glm(case: Path, vocabulary: Any, ratio: int) -> None:
    """The makers' code is not in `transformers`. Its own GLM is the same model under other names."""
    model = create(case / "model", of("glm", head_dim=16, rope_theta=10000.0 * ratio, rms_norm_eps=1e-5))
    weights = model.state_dict()
    tensors = {
        "transformer.embedding.word_embeddings.weight": weights["model.embed_tokens.weight"],
        "transformer.encoder.final_layernorm.weight": weights["model.norm.weight"],
        "transformer.output_layer.weight": weights["lm_head.weight"],
        "transformer.rotary_pos_emb.inv_freq": torch.ones(4),
    }
    modules = {
        "input_layernorm.weight": ["input_layernorm.weight"],
        "post_attention_layernorm.weight": ["post_attention_layernorm.weight"],
        "self_attention.query_key_value.weight": [f"self_attn.{part}_proj.weight" for part in "qkv"],
        "self_attention.query_key_value.bias": [f"self_attn.{part}_proj.bias" for part in "qkv"],
        "self_attention.dense.weight": ["self_attn.o_proj.weight"],
        "mlp.dense_h_to_4h.weight": ["mlp.gate_up_proj.weight"],
        "mlp.dense_4h_to_h.weight": ["mlp.down_proj.weight"],
    }
    for layer in range(2):
        for name, parts in modules.items():
            joined = torch.cat([weights[f"model.layers.{layer}.{part}"] for part in parts])
            tensors[f"transformer.encoder.layers.{layer}.{name}"] = joined
    save_file(tensors, case / "model/model.safetensors")
    config = {
        "model_type": "chatglm",
        "padded_vocab_size": 544,
        "hidden_size": 64,
        "ffn_hidden_size": 96,
        "kv_channels": 16,
        "num_layers": 2,
        "num_attention_heads": 4,
        "multi_query_attention": True,
        "multi_query_group_num": 2,
        "add_qkv_bias": True,
        "layernorm_epsilon": 1e-5,
        "seq_length": 512,
        "rope_ratio": ratio,
    }
    write(case / "model/config.json", config)
    finish(case, model, vocabulary(case / "model"))


def make(root: Path) -> None:
    for name, (_, _, arguments) in FAMILIES.items():
        finish(root / name, *base(root / name, name), **arguments)
    original_glm(root / "chatglm3", words.chatglm3, 1)
    original_glm(root / "glm4-original", words.glm4, 500)

    case = root / "gemma3-as-saved"
    model, encode = base(case, "gemma3")
    model.save_pretrained(case / "model")
    finish(case, model, encode)

    case = root / "gemma3-with-vision"
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "gemma3", "text_config": of("gemma3_text", **GEMMA3), "vision_config": vision}
    finish(case, create(case / "model", config, AutoModelForImageTextToText), words.gemma(case / "model"))

    case = root / "overrides"
    overrides = {"rope_theta": 1e6, "rms_norm_eps": 0.01, "num_experts_per_tok": 3, "rope_scaling": LLAMA3}
    model = create(case / "model", of("mixtral", **{**EXPERTS, **overrides}))
    linear = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    write(
        case / "model/config.json", {**LLAMA, "model_type": "mixtral", **EXPERTS, "rope_parameters": linear}
    )
    finish(case, model, words.plain(case / "model"), spec={"model": {"overrides": overrides}})
